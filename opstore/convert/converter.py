"""Converts samples to a block, resolving each address by the mapping active at its time."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat

import numpy as np

from opstore.convert.address_space import AddressSpace, MappingIndex
from opstore.convert.tasks import Tasks
from opstore.convert.waits import STATE_LABELS, Waits
from opstore.model.context import NO_CONTEXT, NO_ID, Context
from opstore.model.image import ANON, ANON_IMAGE, UNKNOWN_IMAGE, Image, Mapping
from opstore.model.metadata import Event
from opstore.model.time_axis import TimeAxis
from opstore.perf import abi
from opstore.perf.callchains import Callchains, decode_callchains
from opstore.perf.samples import NOT_RECORDED, Samples
from opstore.profile.arrays import Addresses, Ints, compute_run_starts, group_repeated_rows
from opstore.profile.block import Block, SampleRows, Stacks, build_block
from opstore.profile.timeline import Timeline, build_timeline
lazy from opstore.binary.jitdump import get_jitdump_cache
lazy from opstore.convert.jit_resolver import MIN_WINDOW_BITS, JitResolver
lazy from opstore.perf.syscall import read_sysctl
lazy from opstore.table import take_values
lazy from opstore.unwind.link_register import has_link_register
lazy from opstore.unwind.unwinder import Unwinder

_KERNEL_SPACE, _NO_SPACE, _FIRST_PROCESS = 0, 1, 2


class SampleConverter:
    """Snapshots the state of `tasks`, so `convert_samples` may run on another thread."""

    def __init__(
        self,
        samples: Samples,
        tasks: Tasks,
        events: list[Event],
        input_id: str,
        unwinder: Unwinder,
        needs_contexts: bool = True,
        time_axis: TimeAxis | None = None,
    ) -> None:
        self._time_axis = time_axis
        self._unwinder = unwinder
        self._samples = samples
        self.times = samples.time
        self._events = events
        self._input_id = input_id
        self._host = tasks.host
        self._cgroups = tasks.cgroups
        self.images = tasks.mapped_images.images.copy()
        self._needs_contexts = needs_contexts
        if needs_contexts:
            self._comms, self._comm_ids = tasks.comms.lookup_at_time(samples.tid, samples.time)
        processes, process_ids = tasks.spaces.lookup_at_time(samples.pid, samples.time)
        self._space_ids = process_ids + _FIRST_PROCESS
        self._spaces = spaces = [tasks.kernel, AddressSpace(0), *processes]

        def append_spaces(optional_spaces: list[AddressSpace | None]) -> Ints:
            ids = np.full(len(optional_spaces), _NO_SPACE, np.int32)
            present_indexes = [index for index, space in enumerate(optional_spaces) if space]
            ids[present_indexes] = np.arange(len(spaces), len(spaces) + len(present_indexes))
            spaces.extend(space for space in optional_spaces if space)
            return ids

        primary_spaces = spaces.copy()
        self._jit: JitResolver | None = None
        if jit_code := {index: space.jit for index, space in enumerate(spaces) if space.jit}:
            self._jit = JitResolver(jit_code, self.images, self._host, unwinder.has_binary)
            unwinder.jitdumps = get_jitdump_cache(self._host)
        min_exec_time = int(samples.time.min()) - 10**9
        self._pre_exec_space_ids = append_spaces(
            [
                space.before_exec if space.start_time > min_exec_time else None
                for space in (primary_spaces if samples.callchain_at is not None else ())
            ]
        )
        self._mapping_index = MappingIndex(spaces)

    def convert_samples(self, per_sample: bool = False) -> Block:
        """Return the samples as an unsymbolized block.

        With `per_sample`, rows are not aggregated: a row's context id is its sample's index in
        `times`.
        """
        samples = self._samples
        is_truncated = np.zeros(len(samples), np.int8)
        if isinstance(samples, Waits) and samples.placeholder:
            offsets = np.zeros(len(samples), np.int64)
            stacks = Stacks(offsets + len(self.images), offsets)
            self.images.append(samples.placeholder)
        elif (callchains := decode_callchains(samples, self._read_max_stack())) is None:
            stacks = Stacks(
                *self._resolve_addresses(self._space_ids, samples.mode, samples.ip, samples.time)
            )
        else:
            if samples.stack_at is not None:
                arch = self._host.arch
                callchains = self._unwinder.unwind_samples(
                    samples, callchains, arch, self.images, self._resolve_user_addresses
                )
            elif samples.registers_at is not None and has_link_register(samples, self._host.arch):
                callchains = self._unwinder.recover_leaf_callers(
                    samples, callchains, self.images, self._resolve_user_addresses
                )
            stacks, is_truncated = (
                self._resolve_stacks(callchains),
                callchains.is_truncated.view(np.int8),
            )
        self._assign_anonymous_images(stacks)
        contexts, context_ids = self._build_contexts()
        if per_sample:
            contexts, context_ids = (
                take_values(contexts, context_ids.tolist()),
                np.arange(len(samples)),
            )
        ones = np.ones(len(samples), np.int64)
        rows = SampleRows(
            event=samples.event,
            node=ones,
            context=context_ids,
            is_truncated=is_truncated,
            samples=samples.count if isinstance(samples, Waits) else ones,
            period=samples.period,
            timeline=self._build_timeline(),
        )
        return build_block(self._events, self.images, contexts, stacks, rows)

    def _build_timeline(self) -> Timeline | None:
        samples = self._samples
        if not self._time_axis or samples.is_untimed:
            return None
        are_waits = samples.duration is not None
        timeline = build_timeline(self._time_axis, samples.time, samples.period, are_waits)
        if isinstance(samples, Waits):
            return replace(timeline, samples=timeline.samples * samples.count[timeline.row])
        return timeline

    def _read_max_stack(self) -> int | None:
        """Return the recording host's callchain depth limit, or None if it is unknown."""
        is_needed = self._samples.callchain_at is not None and self._host.is_this_host()
        return read_sysctl("perf_event_max_stack") if is_needed else None

    def _resolve_user_addresses(self, rows: Ints, addresses: Addresses) -> tuple[Ints, Ints]:
        space_ids, times = self._space_ids[rows], self._samples.time[rows]
        image, offset = self._mapping_index.resolve_addresses(space_ids, addresses, times)
        if self._jit:
            self._jit.resolve_addresses(space_ids, addresses, times, image, offset, may_defer=False)
        return image, offset

    def _resolve_stacks(self, callchains: Callchains) -> Stacks:
        samples = self._samples
        # Equal frames resolve equally in one address space, if no mapping was added in between.
        mapping_counts = np.sort(self._mapping_index.mappings["time"]).searchsorted(
            samples.time, "right"
        )
        if self._jit:
            min_time = int(samples.time.min())
            change_times = np.sort(self._jit.list_change_times(min_time))
            mapping_counts += change_times.searchsorted(samples.time, "right")
            mapping_counts += (samples.time >> MIN_WINDOW_BITS) - (min_time >> MIN_WINDOW_BITS)
        shared, callchains = callchains.drop_shared_frames([self._space_ids, mapping_counts])
        depths = callchains.depths
        space_ids, time = np.repeat(self._space_ids, depths), np.repeat(samples.time, depths)
        image, offset = self._resolve_addresses(
            space_ids, callchains.mode, callchains.address, time
        )
        if (self._pre_exec_space_ids != _NO_SPACE).any():
            # Until execve returns, the frame that called it is still in the old program.
            unresolved = np.flatnonzero(
                (image == UNKNOWN_IMAGE) & (callchains.mode == abi.MODE_USER)
            )
            unresolved = unresolved[callchains.mode[unresolved - 1] == abi.MODE_KERNEL]
            leaves = compute_run_starts(depths)
            unresolved = unresolved[
                leaves.take(np.searchsorted(leaves, unresolved), mode="clip") != unresolved
            ]
            pre_exec_space_ids = self._pre_exec_space_ids[space_ids[unresolved]]
            image[unresolved], offset[unresolved] = self._mapping_index.resolve_addresses(
                pre_exec_space_ids, callchains.address[unresolved], time[unresolved]
            )
        return Stacks(image, offset, depths, shared)

    def _resolve_addresses(
        self, space_ids: Ints, mode: Ints, address: Addresses, time: Ints
    ) -> tuple[Ints, Ints]:
        lookup_space_ids = np.where(mode == abi.MODE_USER, space_ids, mode != abi.MODE_KERNEL)
        image, offset = self._mapping_index.resolve_addresses(lookup_space_ids, address, time)
        if self._jit:
            self._jit.resolve_addresses(
                lookup_space_ids, address, time, image, offset, may_defer=True
            )
        return image, offset

    def _assign_anonymous_images(self, stacks: Stacks) -> None:
        """Give each process a separate anonymous image, since JIT symbols differ."""
        rows = np.flatnonzero(stacks.image == ANON_IMAGE)
        if not len(rows):
            return
        space_ids = (
            self._space_ids if stacks.depths is None else np.repeat(self._space_ids, stacks.depths)
        )
        used_space_ids, ids = np.unique(space_ids[rows], return_inverse=True)
        stacks.image[rows] = ids + len(self.images)
        for space in (self._spaces[index] for index in used_space_ids.tolist()):
            if space.anon is None:
                mapping = Mapping(
                    self._host.get_wall_time(space.start_time),
                    pid=space.pid,
                    predates_recording=not space.start_time,
                    ancestors=tuple(
                        (pid, start_time and self._host.get_wall_time(start_time))
                        for pid, start_time in space.ancestors
                    ),
                )
                key = f"{self._input_id} {space.pid} {space.start_time}"
                space.anon = Image(ANON, "anon", key, mapping=mapping)
            self.images.append(space.anon)

    def _build_contexts(self) -> tuple[list[Context], Ints]:
        samples = self._samples
        if not self._needs_contexts:
            return [NO_CONTEXT, Context(pid=0)], (samples.pid == 0).view(np.int8)
        states = samples.state if isinstance(samples, Waits) else None
        optional_columns = [
            column for column in (samples.cpu, samples.cgroup, states) if column is not None
        ]
        # The comm and address space ids also distinguish tids and pids.
        first_rows, context_ids = group_repeated_rows(
            self._comm_ids, self._space_ids, *optional_columns
        )

        def list_ids(column: Ints | None) -> list[int]:
            if column is None:
                return [NO_ID] * len(first_rows)
            values = column[first_rows].astype(np.int64)
            values[values == NOT_RECORDED] = NO_ID
            return list(values.tolist())

        pids, tids, cpus = map(list_ids, (samples.pid, samples.tid, samples.cpu))
        comms = [
            "" if tid == NO_ID else self._comms[comm_id]
            for comm_id, tid in zip(self._comm_ids[first_rows].tolist(), tids, strict=True)
        ]
        cgroups: Iterable[str] = repeat("")
        if samples.cgroup is not None:
            cgroups = map(
                self._cgroups.get, samples.cgroup[first_rows].tolist(), cgroups, strict=False
            )
        labels = repeat("") if states is None else take_values(STATE_LABELS, list_ids(states))
        rows = zip(comms, pids, tids, cpus, cgroups, labels, strict=False)
        return list(map(Context._make, rows)), context_ids
