"""Feeds live records to the converter that also reads perf.data files."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from opstore.convert.converter import SampleConverter
from opstore.convert.journal_frames import FileVersions
from opstore.convert.ring_events import RingEvents, split_ring_records
from opstore.convert.tasks import Tasks
from opstore.model.host import RecordingHost
from opstore.model.metadata import generate_id
from opstore.model.time_axis import TimeAxis
from opstore.perf.abi import Record
from opstore.perf.samples import Samples
from opstore.perf.sideband import MmapRecord, Sideband, SidebandGap
from opstore.recorder import procfs
from opstore.recorder.event_set import PerfEventSet
from opstore.recorder.mapped_files import MappedFileCache
from opstore.recorder.off_cpu import LiveSwitches, SwitchGap
from opstore.unwind.unwinder import Unwinder

# How long the state of exited tasks outlives a batch. Late samples and open waits need about 1 s.
_TASK_RETENTION_NS = 10 * 10**9


@dataclass
class RecordBatch:
    """Records from the rings, and timed sideband records that were read from /proc meanwhile."""

    data: bytearray = field(default_factory=bytearray)
    sideband: list[tuple[int, Sideband]] = field(default_factory=list)
    switch_gaps: list[SwitchGap] = field(default_factory=list)
    mappings: list[MmapRecord] = field(default_factory=list)
    """The user mappings in `data`."""
    file_versions: FileVersions = frozendict()
    """`MappedFileCache.file_versions` once `mappings` were opened."""
    complete_time: int = 0
    """Every earlier record is in this batch or a previous one."""
    ends_epoch: bool = False


class LiveConverter:
    """Orders the records of `event_set`, and tracks the tasks and mappings that they describe."""

    def __init__(
        self, event_set: PerfEventSet, on_mapping: Callable[[MmapRecord], None] | None = None
    ) -> None:
        self.event_set = event_set
        self.mapped_files = MappedFileCache(on_mapping)
        uname = os.uname()
        self.host = RecordingHost(
            uname.nodename, uname.release, monotonic_clock=True, arch=uname.machine
        )
        self._update_clock()
        self.host.first_time = self.host.last_time
        self.tasks = Tasks(self.host, self.mapped_files.list_open_paths)
        self.ordering = RingEvents(
            event_set.attr_table, self.tasks, self._add_file_version, event_set.options.no_idle
        )
        self.journaled_records: list[bytes] = []
        """The records that precede the next batch, and are not converted yet."""
        self._recording_id = generate_id()
        options = event_set.options
        self.switches = LiveSwitches(event_set) if options.off_cpu else None
        initial_records = [] if options.pids else list(procfs.synthesize_cgroup_records())
        initial_records += procfs.synthesize_kernel_records() if event_set.samples_kernel else ()
        for pid in () if options.starts_at_exec else options.pids or procfs.list_pids():
            initial_records += procfs.synthesize_process_records(pid)
        for record in initial_records:
            if isinstance(record, MmapRecord):
                self.mapped_files.open_mapping(record)
            self.ordering.queue_sideband(0, record)
        self.ordering.apply_until(0)

    def create_converters(
        self, batch: RecordBatch, unwinder: Unwinder, time_axis: TimeAxis | None = None
    ) -> Iterator[SampleConverter]:
        """Yield a converter for each layout of samples in `batch`, and for the waits that it ends."""
        events = self.event_set.events
        for samples in filter(len, self._iter_samples(batch)):
            yield SampleConverter(
                samples, self.tasks, events, self._recording_id, unwinder, time_axis=time_axis
            )

    def _iter_samples(self, batch: RecordBatch) -> Iterator[Samples]:
        self._update_clock()
        for record_time, record in batch.sideband:
            self.ordering.queue_sideband(record_time, record)
        records = split_ring_records(b"".join([*self.journaled_records, batch.data]))
        extract_stacks = self.switches.extract_stacks if self.switches else None
        yield from self.ordering.iter_samples(records, extract_stacks)
        self.journaled_records = []
        if self.switches:
            self.switches.feed_records(records, batch.switch_gaps)
            yield from self.switches.take_waits(batch.complete_time, batch.ends_epoch)
        self.tasks.discard_before(batch.complete_time - _TASK_RETENTION_NS)

    def read_sideband_gap(self) -> SidebandGap:
        """Reread the sampled processes after sideband records were lost. Any thread may call it."""
        end_time, snapshots = time.monotonic_ns(), []
        # A known process is no descendant of a target once its parent has exited.
        records = split_ring_records(b"".join(self.journaled_records))
        forked_pids, _ = records.read_u32_pairs(records.starts[records.types == Record.FORK] + 1)
        known_pids = [*forked_pids.tolist(), *self.tasks.spaces.list_keys()]
        for pid in self.event_set.list_sampled_pids().union(known_pids):
            snapshot = procfs.read_process_snapshot(pid)
            for index, mapping in enumerate(snapshot.mappings):
                self.mapped_files.open_mapping(mapping)
                snapshot.mappings[index] = self.mapped_files.add_file_version(
                    mapping, time.time_ns()
                )
            if snapshot.comms:
                snapshots.append(snapshot)
        return SidebandGap(end_time, snapshots)

    def set_read_back_count(self, lost_count: int) -> None:
        """Set the kernel's lost count, as read just before the last complete drain.

        A ring reports a loss only with its next record, which may come in a later epoch or never.
        """
        # Without an overflow, the count is only of skipped timer ticks.
        if self.event_set.may_have_overflowed():
            self.ordering.losses["lost_read_back"] = lost_count

    def get_counters(self) -> dict[str, int]:
        """Return the cumulative counts of lost and excluded samples, by stored counter name."""
        return self.ordering.get_counters()

    def _add_file_version(self, time: int, record: MmapRecord) -> MmapRecord:
        return self.mapped_files.add_file_version(record, self.host.get_wall_time(time))

    def _update_clock(self) -> None:
        self.host.last_time, self.host.ended_at = time.monotonic_ns(), time.time_ns()

    def close(self) -> None:
        self.mapped_files.close()
        self.ordering.close()
