"""The comm of each thread and the address space of each process, versioned by time."""

import os
from collections.abc import Callable
from itertools import compress
lazy import re

import numpy as np

from opstore.convert.address_space import (
    MAPPING_SIZE,
    MIN_PRUNED_LOG_SIZE,
    AddressSpace,
    encode_mappings,
)
from opstore.convert.image_names import KERNEL_MAP
from opstore.convert.mapped_images import MappedImages
from opstore.convert.versioned_map import Objects, VersionedMap, find_previous_changes, is_member
from opstore.model.addresses import FileOffset, RuntimeAddress
from opstore.model.host import RecordingHost
from opstore.model.image import ANON, Image, JitdumpReference, Mapping
from opstore.perf.sideband import (
    KERNEL_PID,
    CgroupRecord,
    KsymbolRecord,
    MmapRecord,
    ProcessSnapshot,
    Sideband,
    SidebandGap,
)
from opstore.perf.sideband_table import (
    COMM,
    EXIT,
    FLAG,
    FORK,
    KIND,
    MAPPING,
    OBJECT,
    PARENT_PID,
    PARENT_TID,
    PID,
    SIZE,
    START,
    TEMPLATE,
    TID,
    TIME,
    SidebandTable,
    allocate_table,
)
from opstore.profile.arrays import Addresses, GroupBy, Ints, Mask, mark_run_starts
lazy from opstore.binary.elf import open_regular
lazy from opstore.binary.jitdump import MAX_TIME, Jitdump
lazy from opstore.convert.jit_code import (
    JitCode,
    estimate_clock_offset,
    get_creation_time,
    is_newer_than_recording,
)

_LAUNCHERS = ("perf-exec", "perf")
# A thread keeps running in the kernel briefly after its exit record.
_EXIT_GRACE_PERIOD_NS = 2_000_000_000
_MIN_CHANGES_BEFORE_PRUNING = 1000
_LOST_IMAGE = Image("[lost]", "unknown").with_source(
    error="a ring overflow lost the records of what was mapped: use a larger -m"
)


class Tasks:
    """The process state that sideband records describe."""

    def __init__(
        self, host: RecordingHost, find_jitdump: Callable[[MmapRecord], list[str]]
    ) -> None:
        self.host = host
        self.mapped_images = MappedImages(host)
        self.kernel = AddressSpace(KERNEL_PID)
        self.comms: VersionedMap[str] = VersionedMap(lambda tid: f":{tid}" if tid else "swapper")
        self.spaces: VersionedMap[AddressSpace] = VersionedMap(AddressSpace)
        self.cgroups: dict[int, str] = {}
        self.program = ""
        self._find_jitdump = find_jitdump
        self.measure_monotonic_offset: Callable[[], int] = lambda: 0
        """Returns the samples' clock minus CLOCK_MONOTONIC, or 0 if that is unknown."""
        self._thread_keys = [np.zeros(0, np.uint64)]
        self._exits = [allocate_table(0).fields]
        self._change_count = self._retained_count = 0
        self._lost_image_id: int | None = None
        self._gap_end_time = -1
        self._spaces_after_gap: dict[int, AddressSpace] = {}

    def get_lost_image_id(self) -> int:
        """Return the id of the image for addresses whose mapping may have been lost."""
        if self._lost_image_id is None:
            self._lost_image_id = self.mapped_images.add_image(_LOST_IMAGE)
        return self._lost_image_id

    def mark_known_threads(self, pids: Ints, tids: Ints) -> Mask:
        """Return whether a fork or comm record has shown each tid as a thread of its pid."""
        return is_member(_pack_thread_keys(pids, tids), np.concatenate(self._thread_keys))

    def apply_table(self, table: SidebandTable) -> None:
        """Apply the rows of `table`. Rows and calls must be in time order."""
        self._change_count += len(table)
        first_row = 0
        for row in np.flatnonzero(table.fields[:, KIND] == OBJECT).tolist():
            time, record = int(table.fields[row, TIME]), table.payloads[row]
            if isinstance(record, SidebandGap | ProcessSnapshot):  # These depend on earlier rows.
                self._apply_task_rows(table.filter_rows(slice(first_row, row)))
                first_row = row + 1
            self._apply_record(time, record)
        self._apply_task_rows(table.filter_rows(slice(first_row, None)))

    def _apply_task_rows(self, table: SidebandTable) -> None:
        """Apply the rows that are not of kind `OBJECT`."""
        if not len(table):
            return
        columns = table.fields.T
        kinds = columns[KIND]
        if (is_exit := kinds == EXIT).any():
            self._exits.append(table.fields[is_exit])
        is_comm, is_fork, has_flag = kinds == COMM, kinds == FORK, columns[FLAG] != 0
        if len(rows := np.flatnonzero(is_comm | is_fork)):
            self._thread_keys.append(_pack_thread_keys(columns[PID][rows], columns[TID][rows]))
        is_fork &= ~has_flag
        if len(rows := np.flatnonzero(is_comm | is_fork)):
            self._update_comms(table.filter_rows(rows))
        is_new_space = (is_comm & has_flag) | (is_fork & (columns[PID] != columns[PARENT_PID]))
        if len(rows := np.flatnonzero(is_new_space | (kinds == MAPPING))):
            self._update_spaces(table.filter_rows(rows))

    def _update_comms(self, table: SidebandTable) -> None:
        """Apply `COMM` and `FORK` rows. Chains of forks are resolved by pointer jumping."""
        columns, names = table.fields.T, table.payloads
        tids, rows = columns[TID], np.arange(len(table))
        fork_rows = np.flatnonzero(columns[KIND] == FORK)
        parent_tids = columns[PARENT_TID][fork_rows]
        parent_rows = find_previous_changes(tids, rows, parent_tids, fork_rows)
        is_root = parent_rows < 0
        names[fork_rows[is_root]] = self.comms.get_latest_values(parent_tids[is_root])
        source_rows = rows.copy()
        source_rows[fork_rows[~is_root]] = parent_rows[~is_root]
        while ((next_rows := source_rows.take(source_rows)) != source_rows).any():
            source_rows = next_rows
        names[fork_rows] = [
            f":{tid}" if name.startswith(":") else name
            for tid, name in zip(
                tids[fork_rows].tolist(), names[source_rows[fork_rows]], strict=True
            )
        ]
        if not self.program:
            rows = np.flatnonzero((columns[KIND] == COMM) & (columns[FLAG] != 0))
            old_names = _get_previous_values(
                self.comms, tids, np.arange(len(tids)), names, tids[rows], rows
            )
            programs = compress(names[rows], map(_LAUNCHERS.__contains__, old_names))
            self.program = next(filter(None, programs), "")
        self.comms.set_values(tids, columns[TIME], names)

    def _update_spaces(self, table: SidebandTable) -> None:
        """Apply `MAPPING` rows, and the `FORK` and `COMM` rows that start an address space.

        The log entries of all mappings are encoded at once, and the space that each row reads is
        found by a sort. What remains is one append for each fork, and for each run of mappings in
        one process.
        """
        columns = table.fields.T
        is_mapping = columns[KIND] == MAPPING
        entries, needs_check = b"", np.zeros(len(table), bool)
        if is_mapping.any():
            mappings = table.filter_rows(np.flatnonzero(is_mapping))
            entries = self._encode_mappings(mappings)
            needs_check[is_mapping] = _mark_jitdumps(mappings)
            needs_check |= is_mapping & (columns[TIME] <= self._gap_end_time)
        rows = np.flatnonzero(~is_mapping | needs_check | mark_run_starts(is_mapping, columns[PID]))
        ends = np.add.reduceat(is_mapping * MAPPING_SIZE, rows).cumsum()
        times, kinds, pids, _, parent_pids, *_ = table.fields.take(rows, axis=0).T
        new_rows, new_spaces = np.flatnonzero(kinds != MAPPING), np.empty(len(rows), object)
        new_pids, new_times = pids[new_rows], times[new_rows]
        created_spaces = _create_spaces(new_pids, new_times)
        new_spaces[new_rows] = created_spaces
        read_pids = np.where(kinds == FORK, parent_pids, pids)
        spaces = _get_previous_values(
            self.spaces, new_pids, new_rows, created_spaces, read_pids, np.arange(len(rows))
        )
        start = 0
        for kind, space, new_space, end, checked_row in zip(
            kinds.tolist(),
            spaces.tolist(),
            new_spaces.tolist(),
            ends.tolist(),
            np.where(needs_check[rows], rows, -1).tolist(),
            strict=True,
        ):
            if kind == MAPPING:
                if checked_row >= 0:
                    space.log += entries[start : start + MAPPING_SIZE]
                    start += MAPPING_SIZE
                    time = int(columns[TIME][checked_row])
                    self._check_last_mapping(time, space, table.payloads[checked_row])
                space.log += entries[start:end]
                start = end
            elif kind == FORK:
                new_space.ancestors = ((space.pid, space.start_time), *space.ancestors[:7])
                new_space.log += space.log
                new_space.pruned_size = len(space.log)
                if space.jit:
                    new_space.jit = space.jit.fork(new_space.start_time)
            else:
                new_space.before_exec, space.before_exec = space, None
        if len(new_rows):
            self.spaces.set_values(new_pids, new_times, created_spaces)

    def _encode_mappings(self, mappings: SidebandTable) -> bytes:
        image_ids, offsets = self.mapped_images.register_user_mappings(mappings)
        starts, sizes = mappings.fields.view(np.uint64).T[START : SIZE + 1]
        return encode_mappings(mappings.fields[:, TIME], starts, sizes, offsets, image_ids)

    def _check_last_mapping(self, time: int, space: AddressSpace, record: MmapRecord) -> None:
        """Handle a mapping that is within a sideband gap, or is a jitdump."""
        if time <= self._gap_end_time:  # The exec that ends this mapping may be lost as well.
            mapping = space.copy_mappings()[-1:]
            if not self._get_space_after_gap(space.pid).are_confirmed(mapping)[0]:
                mapping["bias"], mapping["image"] = -mapping["start"], self.get_lost_image_id()
                space.log += mapping.tobytes()
        if _is_jitdump(record.path):
            self._open_jitdump(time, space, record)

    def _apply_record(self, time: int, record: Sideband) -> None:
        match record:
            case MmapRecord():
                self._apply_kernel_mmap(time, record)
            case CgroupRecord():
                self.cgroups[record.id] = record.path
            case KsymbolRecord():
                self._apply_ksymbol(time, record)
            case SidebandGap():
                self._apply_gap(time, record)
            case ProcessSnapshot(mappings=[_, *_]):  # Its comms and mappings are the next rows.
                pids = np.array([record.pid])
                [previous_space] = self.spaces.get_latest_values(pids)
                spaces = _create_spaces(pids, np.array([previous_space.start_time]))
                spaces[0].jit = previous_space.jit
                self.spaces.set_values(pids, np.array([time]), spaces)

    def _apply_gap(self, time: int, gap: SidebandGap) -> None:
        """From `time`, keep only the mappings and comms that the snapshots after `gap` confirm."""
        self._gap_end_time, self._spaces_after_gap = gap.end_time, {}
        for snapshot in gap.snapshots:
            space = self._spaces_after_gap[snapshot.pid] = AddressSpace(snapshot.pid)
            for mapping in snapshot.mappings:
                image_id, offset = self.mapped_images.register_user_mapping(mapping, snapshot.time)
                start = RuntimeAddress(mapping.start)
                space.add_mapping(snapshot.time, start, mapping.size, offset, image_id)
        pids = np.fromiter({*self.spaces.list_keys(), *self._spaces_after_gap}, np.int64)
        spaces = [
            space.keep_confirmed(self._get_space_after_gap(space.pid), self.get_lost_image_id())
            for space in self.spaces.get_latest_values(pids)
        ]
        self.spaces.set_values(pids, np.full(len(pids), time), np.array(spaces, object))
        names = {comm.tid: comm.name for snapshot in gap.snapshots for comm in snapshot.comms}
        exited_tids = np.concatenate(self._exits)[:, TID].tolist()
        tids = np.fromiter(set(self.comms.list_keys()) - {0, *exited_tids}, np.int64)
        new_names = np.array([names.get(tid) for tid in tids.tolist()], object)
        tids = tids[new_names != self.comms.get_latest_values(tids)]
        new_names = np.array([f":{tid}" for tid in tids.tolist()], object)
        self.comms.set_values(tids, np.full(len(tids), time), new_names)

    def _get_space_after_gap(self, pid: int) -> AddressSpace:
        return self._spaces_after_gap.get(pid) or AddressSpace(pid)

    def _apply_ksymbol(self, time: int, record: KsymbolRecord) -> None:
        image = Image(f"[{record.name.partition('_')[0]}]", "trampoline", record.name)
        image = image.with_mapping(text_symbol=record.name)
        self.kernel.add_mapping(
            time,
            RuntimeAddress(record.start),
            record.size,
            FileOffset(0),
            self.mapped_images.add_image(image),
        )

    def _apply_kernel_mmap(self, time: int, record: MmapRecord) -> None:
        image_id, offset = self.mapped_images.register_kernel_mapping(record, time)
        is_unbounded = record.path.startswith(KERNEL_MAP) and not (record.start or record.size)
        size = 2**64 if is_unbounded else record.size
        self.kernel.add_mapping(time, RuntimeAddress(record.start), size, offset, image_id)

    def _open_jitdump(self, time: int, space: AddressSpace, record: MmapRecord) -> None:
        for path in self._find_jitdump(record._replace(pid=space.pid)):
            if (descriptor := open_regular(path)) is None:
                continue
            dump = Jitdump(descriptor)
            if space.jit and space.jit.dump.is_same_file(dump):
                return
            dump.read_new_records()
            if is_newer_than_recording(dump, self.host):
                continue
            start_time = time or self.host.first_time
            mapped_at = get_creation_time(dump) or self.host.get_wall_time(time)
            reference = JitdumpReference(
                f"{os.path.basename(record.path)} {dump.created} {space.pid} {start_time}",
                record.path if path.startswith("/proc/") else path,
                dump.created % MAX_TIME,
                estimate_clock_offset(dump, time, self.host, self.measure_monotonic_offset),
                MAX_TIME,
            )
            mapping = Mapping(mapped_at, path=reference.path, jitdumps=(reference,))
            image_id = self.mapped_images.add_image(
                Image(ANON, "jit", reference.key, mapping=mapping)
            )
            space.jit = JitCode(dump, reference, image_id, space.pid, start_time, space.jit)
            return

    def discard_before(self, time: int) -> None:
        """Drop state that no sample from `time` on needs, if enough changes have accrued."""
        # The current size grows with the changes, so they might never exceed a multiple of it.
        if self._change_count >= max(_MIN_CHANGES_BEFORE_PRUNING, self._retained_count):
            self.prune_state(time)

    def has_gap_after(self, time: int) -> bool:
        """Return whether a sideband gap ended at or after `time`."""
        return self._gap_end_time >= time

    def prune_state(self, time: int) -> None:
        """Drop state that no sample from `time` on needs."""
        self._change_count = 0
        exits = np.concatenate(self._exits)
        is_due = exits[:, TIME] < time - _EXIT_GRACE_PERIOD_NS
        self._exits, exits = [exits[~is_due]], exits[is_due]
        is_tid_reused = self.comms.get_latest_times(exits[:, TID]) > exits[:, TIME]
        exit_times, _, pids, tids, *_ = exits[~is_tid_reused].T
        self.comms.discard_before(time, tids)
        self._retained_count = len(self.comms)
        thread_keys = np.sort(np.concatenate(self._thread_keys))
        thread_keys = thread_keys[mark_run_starts(thread_keys)]
        thread_keys = thread_keys[~is_member(thread_keys, _pack_thread_keys(pids, tids))]
        self._thread_keys = [thread_keys]
        has_ended = ~is_member(pids, (thread_keys >> 32).astype(np.int64))
        rows = np.flatnonzero(has_ended & (self.spaces.get_latest_times(pids) > exit_times))
        start_times = [space.start_time for space in self.spaces.get_latest_values(pids[rows])]
        has_ended[rows] = exit_times[rows] >= start_times  # Otherwise the pid was reused.
        self.spaces.discard_before(time, pids[has_ended])
        for space in self.spaces.get_latest_values(np.array(self.spaces.list_keys(), np.int64)):
            if len(space.log) > MIN_PRUNED_LOG_SIZE:
                space.discard_before(time)


def _pack_thread_keys(pids: Ints, tids: Ints) -> Addresses:
    return pids.astype(np.uint64) << 32 | tids.astype(np.uint64)


def _create_spaces(pids: Ints, start_times: Ints) -> Objects:
    spaces = map(AddressSpace, pids.tolist(), start_times.tolist(), strict=True)
    return np.fromiter(spaces, object, len(pids))


def _get_previous_values[Value](
    versions: VersionedMap[Value],
    change_keys: Ints,
    change_rows: Ints,
    change_values: Objects,
    keys: Ints,
    rows: Ints,
) -> Objects:
    """Return each key's value before its row, given changes that are not yet in `versions`."""
    changes = find_previous_changes(change_keys, change_rows, keys, rows)
    is_changed, values = changes >= 0, np.empty(len(keys), object)
    values[is_changed] = change_values[changes[is_changed]]
    values[~is_changed] = versions.get_latest_values(keys[~is_changed])
    return values


def _mark_jitdumps(mappings: SidebandTable) -> Mask:
    templates = GroupBy(mappings.fields[:, TEMPLATE])
    paths = [template.path for template in mappings.payloads[templates.first_rows]]
    return np.array([_is_jitdump(path) for path in paths]).take(templates.get_group_ids())


def _is_jitdump(path: str) -> bool:
    return ".dump" in path and re.search(r"/jit-\d+\.dump( \(deleted\))?$", path) is not None
