"""Buffers samples until every earlier mmap and fork record has been applied."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
lazy import tempfile
lazy from typing import IO

import numpy as np

from opstore.convert.losses import LossTimeline, LostExecDetector, count_skipped_ticks
from opstore.convert.tasks import Tasks
from opstore.errors import FormatError
from opstore.perf.abi import Record, Sample
from opstore.perf.attr_table import EventAttrTable
from opstore.perf.buffers import read_at
from opstore.perf.framing import Records, split_records
from opstore.perf.samples import CounterReadings, Samples, decode_samples
from opstore.perf.sideband import LossRecord, MmapRecord, ProcessSnapshot, Sideband
from opstore.perf.sideband_table import (
    KIND,
    OBJECT,
    TIME,
    SidebandDecoder,
    SidebandTable,
    allocate_table,
    is_sideband,
    merge_tables,
)
lazy from opstore.convert.deferred_callchains import DeferredCallchains
lazy from opstore.convert.off_cpu_owners import resolve_owners
lazy from opstore.perf.off_cpu_samples import decode_off_cpu_samples

MAX_PENDING_BYTES = 16 << 20


class PendingBatch:
    """The samples of one chunk, with their time range and the round count on arrival."""

    __slots__ = ("first_row", "max_time", "min_time", "order", "rounds", "samples", "size")

    def __init__(
        self, samples: list[Samples], records: Records, first_row: int, rounds: int
    ) -> None:
        self.samples: list[Samples] | Callable[[], memoryview] = samples
        """The samples or, beyond `MAX_PENDING_BYTES`, a function that rereads their records."""
        self.size, self.order = len(records.data), records.order
        self.first_row, self.rounds = first_row, rounds
        self.min_time = min(int(layout_samples.time.min()) for layout_samples in samples)
        self.max_time = max(int(layout_samples.time.max()) for layout_samples in samples)


class OrderedEvents:
    """Orders samples after the sideband records that precede them in time.

    Each CPU has a ring buffer, and perf writes them out in turn, so a sample can precede its mmap
    record in the file. A round is one pass over all rings; two rounds after a sample was written,
    every older record has been written too. A batch of samples therefore stays pending for two
    rounds. Then the queued sideband records up to its maximum time are sorted and applied to
    `tasks`, and the batch is released. Samples are never sorted, because `tasks` is versioned by
    time. Beyond `MAX_PENDING_BYTES`, a batch is dropped from memory and later reread from the input
    or a spill file.
    """

    def __init__(
        self,
        attr_table: EventAttrTable,
        tasks: Tasks,
        transform_mapping: Callable[[int, MmapRecord], MmapRecord] | None = None,
        detects_lost_execs: bool = True,
    ) -> None:
        self._transform_mapping = transform_mapping
        self._decoder = SidebandDecoder(interns_mappings=transform_mapping is None)
        self.attr_table = attr_table
        self.tasks = tasks
        self.rounds = 0
        self.take_waits: Callable[[int], Iterable[Samples]] | None = None
        """Called after each batch, with a time up to which every sample has been released."""
        self._released_time = 0
        self._loss_timeline = LossTimeline()
        self.losses = self._loss_timeline.totals
        self._lost_exec_detector = LostExecDetector(tasks) if detects_lost_execs else None
        self._counter_readings = CounterReadings(attr_table)
        self._deferred_callchains: DeferredCallchains | None = None
        self._sideband = allocate_table(0)
        self._unsorted_tables: list[SidebandTable] = []
        self._unsorted_objects: list[tuple[int, Sideband]] = []
        self._pending_batches: deque[PendingBatch] = deque()
        self._pending_bytes = 0
        self._spill_file: IO[bytes] | None = None
        self._record_count = 0

    def feed_records(self, records: Records) -> None:
        """Queue `records`. `rounds` must already include the rounds that end among them."""
        rows = np.flatnonzero(records.types != Record.SAMPLE.value)
        record_types = records.types[rows]
        is_unknown_kernel_type = (record_types > Record.LAST_FROM_KERNEL) & (
            record_types < Record.HEADER_ATTR
        )
        self.losses["unknown_records"] += int(
            (is_unknown_kernel_type | (record_types > Record.LAST_FROM_PERF)).sum()
        )
        if not self.attr_table.attrs and (
            len(rows) < len(records.types) or (record_types < 64).any()
        ):
            raise FormatError(f"it has a record of type {records.types.min()} but no events")
        self._queue_sideband(records, rows[is_sideband(record_types)])
        if not self._deferred_callchains and any(
            attr.sample_type & Sample.CALLCHAIN.value for attr in self.attr_table.attrs
        ):
            self._deferred_callchains = DeferredCallchains(self.attr_table)
        if self._deferred_callchains:
            self._deferred_callchains.feed_records(records, self._record_count, self.rounds)
        if samples := self._decode_samples(records, self._record_count):
            self._loss_timeline.skipped_tick_count += sum(
                count_skipped_ticks(layout_samples, self.attr_table.attrs)
                for layout_samples in samples
            )
            batch = PendingBatch(samples, records, self._record_count, self.rounds)
            self._enqueue_batch(batch, records)
        self._record_count += len(records.types)

    def queue_sideband(self, time: int, record: Sideband) -> None:
        """Count `record` if it is a loss, or else queue it to be applied at `time`."""
        if (prepared_record := self._prepare_record(time, record)) is not None:
            self._unsorted_objects.append((time, prepared_record))
        if isinstance(record, ProcessSnapshot):
            self._unsorted_objects += [(time, comm) for comm in record.comms]
            self._unsorted_objects += [(time, mapping) for mapping in record.mappings]

    def get_loss_counters(self, until_time: int | None = None) -> dict[str, int]:
        """Return the cumulative `lost`, `throttled` and `unknown_records` up to `until_time`."""
        return self._loss_timeline.get_counters(until_time)

    def get_earliest_pending_time(self) -> int | None:
        """Return the minimum time of the pending samples, or None if none."""
        times = [batch.min_time for batch in self._pending_batches]
        if self._deferred_callchains:
            times += self._deferred_callchains.list_unmatched_times()
        return min(times, default=None)

    def flush_samples(self, finished: bool = False) -> Iterator[Samples]:
        """Yield the batches that are ready (all, if `finished`), updating `tasks` first."""
        deferred_callchains = self._deferred_callchains
        if deferred_callchains:
            yield from deferred_callchains.retry_unmatched(self.rounds, finished)
        while self._pending_batches and (
            finished or self.rounds - self._pending_batches[0].rounds >= 2
        ):
            batch = self._pending_batches[0]
            if not self.attr_table.off_cpu_events:  # Their totals refer to any earlier time.
                self.tasks.discard_before(self.get_earliest_pending_time() or 0)
            self.apply_until(batch.max_time)
            for samples in self._load_samples(batch):
                if int(samples.event[0]) in self.attr_table.off_cpu_events:
                    yield resolve_owners(samples, self.tasks)
                    continue
                if self._lost_exec_detector:
                    self._lost_exec_detector.check_samples(samples)
                if not len(samples := self._counter_readings.expand_samples(samples)):
                    continue
                if deferred_callchains:
                    yield from deferred_callchains.join_samples(samples, self.rounds, finished)
                else:
                    yield samples
            self._pending_batches.popleft()
            if self.take_waits:
                self._released_time = max(self._released_time, batch.max_time)
                pending_time = self.get_earliest_pending_time() or self._released_time + 1
                yield from self.take_waits(min(self._released_time, pending_time - 1))
        if deferred_callchains:
            times = (batch.min_time for batch in self._pending_batches)
            deferred_callchains.discard_before(
                min(times, default=self.tasks.host.last_time), self.rounds
            )
        self._loss_timeline.is_complete = finished

    def apply_until(self, time: int) -> None:
        """Apply the queued sideband records up to and including `time`, in time order."""
        self._queue_objects()
        if self._unsorted_tables:
            self._sideband = merge_tables([self._sideband, *self._unsorted_tables])
            self._unsorted_tables = []
        if due_count := bisect_right(self._sideband.fields[:, TIME], time):
            self.tasks.apply_table(self._sideband.filter_rows(slice(due_count)))
            self._sideband = self._sideband.filter_rows(slice(due_count, None))

    def close(self) -> None:
        """Close the spill files, if any."""
        if self._deferred_callchains:
            self._deferred_callchains.close()
        if self._spill_file:
            self._spill_file.close()

    def _queue_sideband(self, records: Records, rows: np.ndarray) -> None:
        if not len(rows):
            return
        has_times = self.attr_table.has_times
        times = (
            self.attr_table.read_trailer_times(records, rows)
            if has_times
            else rows + self._record_count
        )
        table = self._decoder.decode_records(records, rows, times)
        object_rows = np.flatnonzero(table.fields[:, KIND] == OBJECT)
        for row, time in zip(object_rows.tolist(), times[object_rows].tolist(), strict=True):
            self._decoder.set_row(table, row, self._prepare_record(time, table.payloads[row]))
        self._queue_objects()
        self._unsorted_tables.append(table)

    def _prepare_record(self, time: int, record: Sideband | None) -> Sideband | None:
        """Return the record to apply at `time`, or count `record` as a loss and return None."""
        if isinstance(record, LossRecord):
            self._loss_timeline.add_loss(time, record)
            if self._lost_exec_detector and record.counter == "lost_in_ring":
                self._lost_exec_detector.overflow_times.append(time)
            return None
        if self._transform_mapping and isinstance(record, MmapRecord):
            return self._transform_mapping(time, record)
        return record

    def _queue_objects(self) -> None:
        if self._unsorted_objects:
            self._unsorted_tables.append(self._decoder.build_table(self._unsorted_objects))
            self._unsorted_objects = []

    def _enqueue_batch(self, batch: PendingBatch, records: Records) -> None:
        host = self.tasks.host
        assert not callable(batch.samples)
        end_times = [each.compute_end_time() for each in batch.samples if not each.is_untimed]
        if self.attr_table.has_times and end_times:
            host.first_time = min(host.first_time or batch.min_time, batch.min_time)
            host.last_time = max(host.last_time, *end_times)
        self._pending_batches.append(batch)
        if self._pending_bytes + batch.size <= MAX_PENDING_BYTES or len(self._pending_batches) <= 2:
            self._pending_bytes += batch.size
            return
        # Large rings make long rounds. Old files and --threads directories have none.
        batch.samples = records.reread or self._spill_records(records.data)

    def _spill_records(self, data: memoryview) -> Callable[[], memoryview]:
        self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115
        start = self._spill_file.tell()
        self._spill_file.write(data)
        self._spill_file.flush()
        return partial(read_at, self._spill_file, start, len(data))

    def _load_samples(self, batch: PendingBatch) -> list[Samples]:
        if not callable(batch.samples):
            self._pending_bytes -= batch.size
            return batch.samples
        records, consumed_size = split_records(batch.samples(), batch.order)
        if consumed_size != batch.size:
            raise FormatError(
                f"it changed while it was being read: {batch.size} bytes of records are now {consumed_size}"
            )
        return self._decode_samples(records, batch.first_row)

    def _decode_samples(self, records: Records, first_row: int) -> list[Samples]:
        batches = decode_samples(records, self.attr_table, first_row)
        if self.attr_table.off_cpu_events:
            batches = decode_off_cpu_samples(batches, self.attr_table)
        return list(batches)
