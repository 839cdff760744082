"""Sample records as columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opstore.errors import FormatError
from opstore.perf import abi
from opstore.perf.abi import Attr, Flag, Read, Sample
from opstore.perf.attr_table import EventAttrTable
from opstore.perf.framing import Records
from opstore.profile.arrays import Addresses, GroupBy, Ints, Mask, compute_run_starts, expand_ranges

NOT_RECORDED = 0xFFFFFFFF
POSITION_COLUMNS = ("read_at", "callchain_at", "raw_at", "branches_at", "registers_at", "stack_at")


@dataclass
class Samples:
    """Samples with one layout. Each `*_at` column is a variable-size field's word position."""

    records: Records
    attr: Attr
    event: Ints
    time: Ints
    ip: Addresses
    mode: Ints
    pid: Ints
    tid: Ints
    period: Ints
    cpu: Ints | None = None
    cgroup: Addresses | None = None
    read_at: Ints | None = None
    callchain_at: Ints | None = None
    raw_at: Ints | None = None
    branches_at: Ints | None = None
    registers_at: Ints | None = None
    stack_at: Ints | None = None
    deferred: memoryview | None = None
    """Deferred user callchains as native words, each preceded by its length."""
    deferred_at: Ints | None = None
    """The position of each sample's chain in `deferred`."""
    duration: Ints | None = None
    """If set, each sample is a wait over [time, time + duration), in nanoseconds."""
    is_untimed: bool = False
    """Whether `time` only orders the samples, and is not when they occurred."""

    def __len__(self) -> int:
        return len(self.time)

    def filter_rows(self, rows: Mask | Ints) -> Samples:
        """Return the samples that the mask or index array `rows` selects."""
        arrays = {
            name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **{name: value[rows] for name, value in arrays.items()})  # type: ignore[arg-type]

    def compute_end_time(self) -> int:
        """Return the time of the last sample, or the last nanosecond within a wait."""
        if self.duration is None:
            return int(self.time.max())
        return int((self.time + np.maximum(self.duration - 1, 0)).max())

    def copy_records(self) -> Samples:
        """Return these samples, which have callchains, with a buffer of only their records."""
        assert self.callchain_at is not None
        records = self.records
        rows = np.searchsorted(records.starts, self.callchain_at, "right") - 1
        old_starts, sizes = records.starts[rows], records.sizes[rows].astype(np.int64)
        new_starts = compute_run_starts(sizes)
        data = records.words[expand_ranges(old_starts, sizes)].view(np.uint8).data
        positions = {
            name: column + (new_starts - old_starts)
            for name in POSITION_COLUMNS
            if (column := getattr(self, name)) is not None
        }
        return replace(self, records=Records(data, records.order, new_starts), **positions)


def decode_samples(
    records: Records, attr_table: EventAttrTable, first_row: int
) -> Iterator[Samples]:
    """Yield the samples in `records`, one batch for each layout.

    If records have no timestamps, a sample's time is its record index plus `first_row`.
    """
    rows = np.flatnonzero(records.types == abi.Record.SAMPLE.value)
    if not len(rows):
        return
    events = attr_table.read_record_events(
        records, records.starts[rows], attr_table.attrs[0].get_field_positions()
    )
    if events.min() < 0:
        row = first_row + rows[events.argmin()]
        raise FormatError(f"the sample in record {row} has an id that belongs to no event")
    events_by_layout: dict[tuple[int, ...], list[int]] = {}
    for event in np.flatnonzero(np.bincount(events)).tolist() if events.any() else [0]:
        key = (event in attr_table.off_cpu_events, *_get_layout_key(attr_table.attrs[event]))
        events_by_layout.setdefault(key, []).append(event)
    for layout_events in events_by_layout.values():
        selected = np.isin(events, layout_events) if len(events_by_layout) > 1 else slice(None)
        samples = _decode_layout(
            records, rows[selected], attr_table.attrs[layout_events[0]], events[selected]
        )
        _check_sign("period", samples.period)
        if layout_events[0] not in attr_table.off_cpu_events:  # Their totals have no real time.
            _check_sign("time", samples.time)
        if not attr_table.has_times:
            samples.time = rows[selected] + first_row
        yield samples


def _get_layout_key(attr: Attr) -> tuple[int, ...]:
    period = 0 if attr.sample_type & Sample.PERIOD else attr.period
    sizes = (attr.branch_sample_type, attr.regs_user, attr.regs_intr, attr.max_stack)
    return (attr.sample_type, attr.read_format, period, *sizes)


def _decode_layout(records: Records, rows: Ints, attr: Attr, events: Ints) -> Samples:
    starts, positions = records.starts[rows], attr.get_field_positions()

    def read_field(name: Sample, default: int = 0) -> Addresses:
        if name not in positions:
            return np.full(len(rows), default, np.uint64)
        values = records.words[positions[name] :].take(starts)
        return values.astype(np.uint64, copy=False)

    if (min_word_count := int(records.sizes[rows].min())) <= len(positions):
        raise _build_size_error(min_word_count, len(positions) + 1)
    pid = tid = np.broadcast_to(np.uint32(NOT_RECORDED), len(rows))
    if Sample.TID in positions:
        pid, tid = records.read_u32_pairs(starts + positions[Sample.TID])  # type: ignore[assignment]
    time = read_field(Sample.TIME).view(np.int64)
    period = read_field(Sample.PERIOD, attr.period).view(np.int64)
    mode = (records.misc[rows] & abi.MODE_MASK).astype(np.int8)
    samples = Samples(records, attr, events, time, read_field(Sample.IP), mode, pid, tid, period)
    if Sample.CPU in positions:
        samples.cpu = records.read_u32_pairs(starts + positions[Sample.CPU])[0]
    if attr.sample_type & ~sum(positions):
        field_ends = _locate_variable_fields(samples, starts + len(positions) + 1)
        expected_sizes, actual_sizes = field_ends - starts, records.sizes[rows]
        if len(invalid_rows := np.flatnonzero(expected_sizes > actual_sizes)):
            raise _build_size_error(
                int(actual_sizes[invalid_rows[0]]), int(expected_sizes[invalid_rows[0]])
            )
    return samples


def _check_sign(name: str, column: Ints) -> None:
    if (min_value := int(column.min())) < 0:
        raise FormatError(f"a sample has {name} {min_value + 2**64}, over the limit of 2^63")


def _build_size_error(actual_word_count: int, expected_word_count: int) -> FormatError:
    return FormatError(
        f"a sample is shorter than its fields: its size is {8 * actual_word_count} bytes, "
        f"and they need at least {8 * expected_word_count}"
    )


def _locate_variable_fields(samples: Samples, positions: Ints) -> Ints:
    """Store the positions of the variable-size fields in `samples`, and return their end."""
    attr, records, sample_type = samples.attr, samples.records, Sample(samples.attr.sample_type)

    def read_count(positions: Ints) -> Ints:
        return np.minimum(records.words.take(positions, mode="clip"), 1 << 16).astype(np.int64)

    if Sample.READ in sample_type:
        samples.read_at = positions
        time_word_count, entry_word_count = _get_read_format_sizes(attr)
        positions = (
            positions
            + time_word_count
            + (
                1 + read_count(positions) * entry_word_count
                if attr.read_format & Read.GROUP
                else entry_word_count
            )
        )
    if Sample.CALLCHAIN in sample_type:
        samples.callchain_at = positions
        positions = positions + 1 + read_count(positions)
    if Sample.RAW in sample_type:
        samples.raw_at = positions
        positions = positions + (records.read_u32_pairs(positions)[0].astype(np.int64) + 4 + 7) // 8
    if Sample.BRANCH_STACK in sample_type:
        samples.branches_at = positions
        entry_word_count = 3 + bool(attr.branch_sample_type & abi.BRANCH_COUNTERS)
        positions = (
            positions
            + 1
            + bool(attr.branch_sample_type & abi.BRANCH_HW_INDEX)
            + read_count(positions) * entry_word_count
        )
    if Sample.REGS_USER in sample_type:
        samples.registers_at = positions
        positions = positions + 1 + (read_count(positions) != 0) * attr.regs_user.bit_count()
    if Sample.STACK_USER in sample_type:
        samples.stack_at = positions
        size = read_count(positions) // 8
        positions = positions + 1 + size + (size != 0)
    if Sample.CGROUP in sample_type:
        positions = positions + (sample_type & (Sample.DATA_SRC | Sample.TRANSACTION)).bit_count()
        positions = positions + bool(sample_type & (Sample.WEIGHT | Sample.WEIGHT_STRUCT))
        if Sample.REGS_INTR in sample_type:
            positions = positions + 1 + (read_count(positions) != 0) * attr.regs_intr.bit_count()
        positions = positions + (Sample.PHYS_ADDR in sample_type) + 1
        samples.cgroup = records.words.take(positions - 1, mode="clip").astype(np.uint64)
    return positions


def _get_read_format_sizes(attr: Attr) -> tuple[int, int]:
    """Return the word counts of a read field's times, and of each of its counters."""
    time_word_count = (attr.read_format & (Read.TIME_ENABLED | Read.TIME_RUNNING)).bit_count()
    return time_word_count, 1 + (attr.read_format & (Read.ID | Read.LOST)).bit_count()


class CounterReadings:
    """Tracks counter values across samples, for leader sampling (`:S`)."""

    def __init__(self, attr_table: EventAttrTable) -> None:
        self._attr_table = attr_table
        self._previous_values: dict[tuple[int, int], int] = {}

    def expand_samples(self, samples: Samples) -> Samples:
        """Return a sample for each counter that increased, with the delta as its period."""
        attr, words, positions = samples.attr, samples.records.words, samples.read_at
        if positions is None or not attr.read_format & Read.ID:
            return samples
        time_word_count, entry_word_count = _get_read_format_sizes(attr)
        sample_rows, value_positions, id_positions = (
            np.arange(len(samples)),
            positions,
            positions + 1 + time_word_count,
        )
        if attr.read_format & Read.GROUP:
            counts = words[positions].astype(np.int64)
            sample_rows = np.repeat(sample_rows, counts)
            value_positions = (
                positions[sample_rows]
                + 1
                + time_word_count
                + entry_word_count * expand_ranges(np.zeros_like(counts), counts)
            )
            id_positions = value_positions + 1
        ids, values = words[id_positions].astype(np.uint64), words[value_positions].astype(np.int64)
        # An inherited counter is read for each thread.
        tids = samples.tid[sample_rows] * bool(attr.flags & Flag.INHERIT)
        groups = GroupBy(ids, tids)
        sorted_values = values[groups.order]
        previous_values = np.roll(sorted_values, 1)
        keys = list(
            zip(ids[groups.first_rows].tolist(), tids[groups.first_rows].tolist(), strict=True)
        )
        previous_values[groups.starts] = [self._previous_values.get(key, 0) for key in keys]
        self._previous_values.update(
            zip(
                keys,
                sorted_values[groups.starts + groups.get_group_sizes() - 1].tolist(),
                strict=True,
            )
        )
        values[groups.order] = np.where(
            sorted_values < previous_values, sorted_values, sorted_values - previous_values
        )
        events = self._attr_table.lookup_events(ids)
        increased_rows = np.flatnonzero((values > 0) & (events >= 0))
        return replace(
            samples.filter_rows(sample_rows[increased_rows]),
            event=events[increased_rows],
            period=values[increased_rows],
        )
