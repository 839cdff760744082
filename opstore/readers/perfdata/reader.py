"""Reads a perf.data: a file, a pipe, or the directory that `perf record --threads` writes."""

import struct
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from opstore.convert.converter import SampleConverter
from opstore.convert.ordering import OrderedEvents
from opstore.convert.tasks import Tasks
from opstore.convert.waits import clip_waits, split_waits
from opstore.errors import FormatError, OpstoreError
from opstore.model.metadata import OFF_CPU_EVENT, SessionMetadata, generate_id
from opstore.model.time_axis import TimeAxis
from opstore.perf.abi import Record
from opstore.perf.buffers import ReadAt, ReadInto, read_at
from opstore.perf.callchains import has_stacks
from opstore.perf.framing import Records
from opstore.perf.samples import Samples
from opstore.perf.sideband import MmapRecord
from opstore.profile.block import Block
from opstore.readers.base import Reader, ReadOptions
from opstore.readers.input import Input
from opstore.readers.perfdata.header import BYTE_ORDERS, DIR_FORMAT, PIPE_HEADER_SIZE, PerfHeader
from opstore.readers.perfdata.stream import CHUNK_BYTES, InvalidRecordError, RecordStream
from opstore.unwind.unwinder import Unwinder
from opstore.worker_pool import Task, WorkerPool
lazy from opstore.readers.perfdata.switch_reader import SwitchReader
lazy from opstore.symbolize.recording_clock import measure_monotonic_offset
lazy from opstore.unwind.rule_table import ImageFileOpener

MAX_EPOCHS = 100_000
_TRUNCATED_MESSAGE = "the recording is cut short"
_MAX_CONCURRENT_BATCHES = 2
_THREAD_RECORDS = (Record.COMM, Record.SAMPLE, Record.SWITCH, Record.SWITCH_CPU_WIDE)


class PerfReader(Reader):
    """Decodes and orders perf records, and converts batches of samples on worker threads."""

    supports_time_options = True
    chunk_bytes = CHUNK_BYTES

    def __init__(self, source: Input, options: ReadOptions) -> None:
        super().__init__()
        self.open_image_files: ImageFileOpener = lambda _: (None, None)
        """Set by the caller that symbolizes the blocks: unwinding needs the executed binaries."""
        self._source = source
        self._options = options
        self._header = PerfHeader(BYTE_ORDERS[source.prefix[:8]])
        self.host = self._header.host
        self.host.ended_at = source.modified_at
        self._tasks = Tasks(self.host, self._list_jitdump_paths)
        self._tasks.measure_monotonic_offset = lambda: measure_monotonic_offset(self.host)
        self._ordered_events = OrderedEvents(self._header.attr_table, self._tasks)
        self._time_range_by_epoch: dict[int, tuple[int, int]] = {}
        self._losses_by_epoch: dict[int, Counter[str]] = {}
        self._start_time: int | None = None
        self._switch_reader: SwitchReader | None = None
        self._unpaired_event: int | None = None
        """The event that samples context switches, if their durations were not recorded."""
        self._unpaired_counts: Counter[int] = Counter()
        self._has_checked_switches = False

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield the epoch index and block of each batch of samples, in input order."""
        pending_blocks: deque[tuple[int, Task[Block]]] = deque()
        unwinder = Unwinder(self.open_image_files)
        unused_details = self._options.unused_details
        with closing(WorkerPool(_MAX_CONCURRENT_BATCHES)) as pool, closing(self._ordered_events):
            for epoch, samples in self._split_by_epoch():
                if "stacks" in unused_details:
                    samples = replace(samples, callchain_at=None, stack_at=None, branches_at=None)
                elif has_stacks(samples):
                    self.metadata = self.metadata._replace(calls="stacks")
                converter = SampleConverter(
                    samples,
                    self._tasks,
                    self._header.list_events() + [OFF_CPU_EVENT] * bool(self._switch_reader),
                    self.metadata.id,
                    unwinder,
                    needs_contexts="contexts" not in unused_details,
                    time_axis=self._create_time_axis(epoch),
                )
                pool.submit_task(task := Task(converter.convert_samples))
                pending_blocks.append((epoch, task))
                # Unwinding is serialized, and its batches are large.
                while len(pending_blocks) > (
                    _MAX_CONCURRENT_BATCHES if samples.stack_at is None else 1
                ):
                    epoch, task = pending_blocks.popleft()
                    yield epoch, task.get_result()
            while pending_blocks:
                epoch, task = pending_blocks.popleft()
                yield epoch, task.get_result()
        if (
            not self._time_range_by_epoch
            and self._options.time_range
            and self._start_time is not None
        ):
            first_time, last_time = self.host.first_time / 1e9, self.host.last_time / 1e9
            raise OpstoreError(
                f"no samples lie within --time: {self._source.name} runs from {first_time:.6f} to "
                f"{last_time:.6f}, or from 0 to {last_time - first_time:.6f} counted from its start"
            )
        self._attribute_losses(max(self._time_range_by_epoch, default=0))

    def get_time_span(self, epoch: int) -> tuple[int, int] | None:
        """Return the timestamps of the first and last sample of `epoch`, if samples have any."""
        return self._time_range_by_epoch.get(epoch) if self._header.attr_table.has_times else None

    def get_clock_offset(self) -> int | None:
        """Return wall-clock time less the samples' clock in ns, or None if it is unknown."""
        wall_time = self.host.get_wall_time(self.host.last_time)
        return wall_time - self.host.last_time if self.host.ended_at else None

    def _create_time_axis(self, epoch: int) -> TimeAxis | None:
        axis = self._options.create_time_axis()
        if not (axis and self._header.attr_table.has_times and self._start_time is not None):
            return None
        clock_start = max(self._compute_time_bounds(self._start_time)[0], self._start_time)
        if self._options.epoch_seconds:
            clock_start += epoch * max(round(self._options.epoch_seconds * 1e9), 1)
            return axis._replace(clock_start=clock_start, series=self.metadata.id)
        axis = axis._replace(clock_start=clock_start)
        # A header that has the last time lets the first batches use the final resolution.
        return (
            axis
            if self._options.time_range
            else axis.extend_length(self.host.last_time - clock_start)
        )

    def build_metadata(self, epoch: int) -> SessionMetadata:
        """Return the host, time range and loss counters of `epoch`, with a new id."""
        first_time, last_time = self.get_time_span(epoch) or (0, 0)
        return self.metadata._replace(
            id=generate_id(),
            host=self.host.hostname,
            kernel=self.host.kernel,
            arch=self.host.arch,
            cpu=self._header.cpu,
            program=self._tasks.program,
            started=round(self.host.get_wall_time(first_time) / 1e9, 3),
            ended=round(self.host.get_wall_time(last_time) / 1e9, 3),
            duration=round((last_time - first_time) / 1e9, 6),
            incomplete=self.metadata.incomplete
            if epoch == max(self._time_range_by_epoch, default=0)
            else "",
            counters=frozendict(
                self._losses_by_epoch.get(epoch, Counter())
                + Counter(unpaired_switches=self._unpaired_counts[epoch])
            ),
        )

    def _list_jitdump_paths(self, record: MmapRecord) -> list[str]:
        search_paths = self._options.search_paths
        return (
            search_paths.list_rooted_paths(record.path)
            if search_paths.root or self.host.is_this_host()
            else []
        )

    def _split_by_epoch(self) -> Iterator[tuple[int, Samples]]:
        options = self._options
        for samples in self._iter_ordered_samples():
            if samples.is_untimed:
                if self._accept_untimed_samples():
                    yield 0, samples
                continue
            if self._start_time is None:
                self._start_time = self.host.first_time
                if (
                    options.time_range or options.epoch_seconds
                ) and not self._header.attr_table.has_times:
                    raise OpstoreError(f"{self._source.name} has no times to select or split by")
            begin_time, end_time = self._compute_time_bounds(self._start_time)
            if options.time_range and samples.duration is not None:
                samples = clip_waits(samples, begin_time, end_time)
            elif options.time_range:
                samples = samples.filter_rows(
                    (samples.time >= begin_time) & (samples.time < end_time)
                )
            epoch_batches = [(0, samples)] if len(samples) else []
            if options.epoch_seconds and len(samples):
                start_time = max(begin_time, self._start_time)
                epoch_batches = _divide_into_epochs(samples, start_time, options.epoch_seconds)
            for epoch, batch in epoch_batches:
                first_time, last_time = self._time_range_by_epoch.get(epoch, (2**63, 0))
                self._time_range_by_epoch[epoch] = (
                    min(first_time, int(batch.time.min())),
                    max(last_time, batch.compute_end_time()),
                )
                self._attribute_losses(epoch, int(batch.time.max()))
                if self._unpaired_event is not None:
                    counts = self._unpaired_counts
                    counts[epoch] += int((batch.event == self._unpaired_event).sum())
                yield epoch, batch

    def _accept_untimed_samples(self) -> bool:
        """Return whether to keep perf's off-CPU totals, which belong to no range of time."""
        if self._options.time_range:
            self.metadata = self.metadata._replace(
                incomplete=self.metadata.incomplete
                or "--time left out perf's off-CPU totals, which have no timestamps"
            )
            return False
        if self._options.epoch_seconds:
            raise OpstoreError(
                f"{self._source.name} has off-CPU totals without timestamps, which belong to no "
                "epoch. Import it without --epoch-every."
            )
        return True

    def _compute_time_bounds(self, start_time: int) -> tuple[int, int]:
        bounds = [
            None if seconds is None else round(seconds * 1e9)
            for seconds in (self._options.time_range or (None, None))[:2]
        ]
        time_offset = (
            start_time if all(bound is None or bound < start_time for bound in bounds) else 0
        )
        begin_time, end_time = (
            None if bound is None else min(bound + time_offset, 2**63 - 1) for bound in bounds
        )
        return begin_time or 0, 2**63 - 1 if end_time is None else end_time

    def _attribute_losses(self, epoch: int, until_time: int | None = None) -> None:
        """Add the losses read since the previous call to the counters of `epoch`."""
        if any(self._ordered_events.losses.values()):
            delta = Counter(self._ordered_events.get_loss_counters(until_time)) - sum(
                self._losses_by_epoch.values(), Counter()
            )
            if delta:
                self._losses_by_epoch.setdefault(epoch, Counter()).update(delta)

    def _iter_ordered_samples(self) -> Iterator[Samples]:
        for records in self._iter_records():
            if not self._source.modified_at:
                self.host.ended_at = time.time_ns()
            self._ordered_events.feed_records(records)
            self._feed_switch_reader(records)
            self.host.update_boot_offset()
            yield from self._flush_samples(finished=False)
        yield from self._flush_samples(finished=True)
        if self._switch_reader:
            self._ordered_events.apply_until(self.host.last_time)
            yield from self._switch_reader.take_remaining_waits()

    def _flush_samples(self, finished: bool) -> Iterator[Samples]:
        for samples in self._ordered_events.flush_samples(finished):
            if self._switch_reader and samples.duration is None:
                self._switch_reader.feed_samples(samples)
            yield samples

    def _feed_switch_reader(self, records: Records) -> None:
        header = self._header
        # The records that describe the events and the targets precede the first comm or sample.
        if not self._has_checked_switches and np.isin(records.types, _THREAD_RECORDS).any():
            self._has_checked_switches = True
            if (event := header.find_switch_event()) is None or header.attr_table.off_cpu_events:
                return
            if header.has_every_switch(event):
                self._switch_reader = SwitchReader(header, event)
                self._ordered_events.take_waits = self._switch_reader.take_waits
            elif header.attr_table.attrs[event].period == 1:
                self._unpaired_event = event
        if self._switch_reader:
            self._switch_reader.feed_records(records)

    def _iter_records(self) -> Iterator[Records]:
        source = self._source
        if len(source.prefix) < PIPE_HEADER_SIZE:
            raise FormatError(
                f"its header is truncated: {len(source.prefix)} of at least {PIPE_HEADER_SIZE} bytes"
            )
        if struct.unpack_from(f"{self._header.order}8xQ", source.prefix)[0] == PIPE_HEADER_SIZE:
            source.read(PIPE_HEADER_SIZE)
            yield from self._read_section(source.read_into, allow_truncation=True)
            return
        file, size = source.ensure_seekable()
        data_offset, data_size = self._header.read_file_header(file, size)
        is_complete = 0 < data_size <= size - data_offset
        if not is_complete:
            self.metadata = self.metadata._replace(
                incomplete=_TRUNCATED_MESSAGE if data_size else "perf record did not finish"
            )
        if not self.host.hostname and source.is_owner_trusted:
            # Perf writes the hostname last. Inodes and build-ids still have to match.
            self.host.hostname = source.local_hostname
        end = data_offset + data_size if is_complete else size
        file.seek(data_offset)
        is_threaded = DIR_FORMAT in self._header.features
        yield from self._read_section(
            lambda buffer: source.read_into(buffer[: end - file.tell()]),
            not is_complete,
            not is_threaded,
            lambda start, size: read_at(file, data_offset + start, size),
        )
        for shard in source.iter_shards() if is_threaded else ():
            yield from self._read_section(shard, not is_complete, has_rounds=False)

    def _read_section(
        self,
        read_into: ReadInto,
        allow_truncation: bool,
        has_rounds: bool = True,
        reread: ReadAt | None = None,
    ) -> Iterator[Records]:
        def count_rounds(count: int) -> None:
            self._ordered_events.rounds += count * has_rounds

        stream = RecordStream(read_into, self._header, count_rounds, self.chunk_bytes, reread)
        try:
            yield from stream
        except InvalidRecordError as error:
            # Console text, or zeros left by a crash, end the data. Other bytes are corruption.
            text = error.remainder.replace(b"\0", b"").decode(errors="replace")
            if not allow_truncation or not "".join(text.split()).isprintable():
                raise
            stream.ends_cleanly = False
        if not stream.ends_cleanly:
            if not allow_truncation:
                raise FormatError("its last record runs past the end of its data")
            self.metadata = self.metadata._replace(
                incomplete=self.metadata.incomplete or _TRUNCATED_MESSAGE
            )
        self._ordered_events.losses["unknown_records"] += stream.unknown_records


def _divide_into_epochs(
    samples: Samples, start_time: int, epoch_seconds: float
) -> list[tuple[int, Samples]]:
    """Return each epoch's index and samples. A wait is divided among the epochs that it spans."""
    epoch_duration = max(round(epoch_seconds * 1e9), 1)
    if (
        epoch_count := (samples.compute_end_time() - start_time) // epoch_duration + 1
    ) > MAX_EPOCHS:
        raise OpstoreError(
            f"--epoch-every {epoch_seconds:g}s makes at least {epoch_count} epochs, "
            f"over the limit of {MAX_EPOCHS}"
        )
    if samples.duration is not None:
        samples = split_waits(samples, start_time, epoch_duration)
    epochs = np.maximum(samples.time - start_time, 0) // epoch_duration
    return [(index, samples.filter_rows(epochs == index)) for index in np.unique(epochs).tolist()]
