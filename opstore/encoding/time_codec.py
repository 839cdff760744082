"""The stored form of a timeline, and of its summaries. docs/format.md specifies the columns."""

from operator import itemgetter

import numpy as np

from opstore.encoding.column_arrays import (
    compute_period_steps,
    create_column_reader,
    delta_encode_groups,
)
from opstore.encoding.columns import MAX_ROWS, Part, encode_part
from opstore.encoding.schema import check_row_count
from opstore.encoding.tree_codec import check_column_range, decode_zigzag, encode_zigzag
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import Ints, mark_run_starts, sum_by_id, sum_by_key
from opstore.profile.block import SAMPLE_COUNT_COLUMNS, Block, SampleRows
from opstore.profile.timeline import Timeline

_BATCH_ENTRIES = 1 << 15
_MIN_SORTED_ROW_COUNT = 1024
"""Below this, sorting saves fewer bytes than the column that describes the order takes."""
_MIN_ROWS_PER_RANKED_SYMBOL = 4
_MAX_SORT_KEY = 15


def encode_axis_part(axis: TimeAxis) -> bytes:
    """Return the part that dates a segment's intervals. A writer may replace it afterwards."""
    return encode_part(values={"axis": axis._asdict()})


def encode_timeline(rows: SampleRows, timeline: Timeline, context_count: int) -> bytes:
    """Return the part `times`. The entries of `timeline` are sorted by row and interval."""
    is_first = mark_run_starts(timeline.row)
    first_entries = np.flatnonzero(is_first)
    # Most threads are short-lived, so a row's first interval is near that of its context.
    first_intervals = np.add(timeline.interval.take(first_entries), 1, dtype=np.int32)
    context_starts = np.full(context_count, timeline.axis.interval_count, np.int32)
    np.minimum.at(context_starts, rows.context, first_intervals)
    first_intervals -= context_starts.take(rows.context)
    row_columns: dict[str, Ints] = {
        "entries": np.diff(first_entries, append=len(timeline)),
        "first_interval": first_intervals,
    }
    if len(rows) >= _MIN_SORTED_ROW_COUNT:
        context_spans = np.zeros(context_count, np.int32)
        np.maximum.at(context_spans, rows.context, first_intervals)
        np.minimum(context_spans, _MAX_SORT_KEY, out=context_spans)
        order = _order_by_span_and_samples(rows, context_spans)
        row_columns = {f"sorted_{name}": column.take(order) for name, column in row_columns.items()}
        row_columns["context_span"] = context_spans
        del order

    inner_entries = np.flatnonzero(~is_first[1:])
    samples = timeline.samples.take(inner_entries)
    period_steps = compute_period_steps(rows.event, rows.samples, rows.period)
    expected_period = samples * _take_steps(period_steps, rows, timeline.row.take(inner_entries))
    interval_steps = timeline.interval[1:].take(inner_entries).astype(np.int32)
    interval_steps -= timeline.interval.take(inner_entries)
    return encode_part(
        {
            **row_columns,
            "context_start": context_starts,
            "interval_step": interval_steps,
            "samples": samples,
            "period_step": period_steps,
            "period_rest": encode_zigzag(timeline.period.take(inner_entries) - expected_period),
        }
    )


def _order_by_span_and_samples(rows: SampleRows, context_spans: Ints) -> Ints:
    """Order rows by the two values that bound their number of entries and their first interval.

    zstd then fits its entropy tables to each class of rows, and constant classes take no space.
    """
    keys = (context_spans * (_MAX_SORT_KEY + 1)).astype(np.uint8).take(rows.context)
    keys += np.minimum(rows.samples, _MAX_SORT_KEY).astype(np.uint8)
    return np.argsort(keys, kind="stable")


def _take_steps(period_steps: Ints, rows: SampleRows, indexes: Ints) -> Ints:
    return period_steps if len(period_steps) == 1 else period_steps[rows.event.take(indexes)]


def decode_timeline(part: Part, axis: TimeAxis, rows: SampleRows, context_count: int) -> Timeline:
    """Return the timeline of `rows` from the columns of `times`. Raises `FormatError`."""
    read_column = create_column_reader(part)

    def read_sized_column(name: str, row_count: int) -> Ints:
        check_row_count(name, len(column := read_column(name)), row_count)
        return column

    entry_counts: Ints
    first_intervals: Ints
    if "context_span" in part:
        context_spans = read_sized_column("context_span", context_count)
        check_column_range("context_span", context_spans, _MAX_SORT_KEY + 1)
        order = _order_by_span_and_samples(rows, context_spans)
        entry_counts, first_intervals = (np.empty(len(rows), np.int64) for _ in range(2))
        entry_counts[order] = read_sized_column("sorted_entries", len(rows))
        first_intervals[order] = read_sized_column("sorted_first_interval", len(rows))
        del order
    else:
        entry_counts = read_sized_column("entries", len(rows))
        first_intervals = read_sized_column("first_interval", len(rows))
    check_column_range("entries", entry_counts - 1, MAX_ROWS)
    interval_steps = read_sized_column("interval_step", int(entry_counts.sum()) - len(rows))
    last_entries = entry_counts.cumsum() - 1
    row = np.repeat(np.arange(len(rows), dtype=np.int32), entry_counts)
    inner_entries = np.flatnonzero(row[1:] == row[:-1])
    inner_rows = row.take(inner_entries)

    def sum_inner_entries(values: Ints) -> Ints:
        return sum_by_id(inner_rows, values, len(rows))

    first_intervals += read_sized_column("context_start", context_count).take(rows.context)
    # Each row steps from the last interval of the one before, so one running sum decodes all.
    first_intervals[1:] -= (first_intervals + sum_inner_entries(interval_steps))[:-1]
    interval = np.empty(len(row), np.int64)
    interval[1:][inner_entries] = interval_steps
    interval[last_entries - entry_counts + 1] = first_intervals
    np.cumsum(interval, out=interval)
    check_column_range("interval_step", interval, axis.interval_count + 1, "intervals")

    samples = read_sized_column("samples", len(inner_entries))
    period_steps = read_column("period_step")
    check_column_range("event", rows.event, len(period_steps), "period steps")
    period = samples * _take_steps(period_steps, rows, inner_rows)
    period += decode_zigzag(read_sized_column("period_rest", len(samples)))
    counts = {}
    for name, inner_counts in (("samples", samples), ("period", period)):
        counts[name] = column = np.empty(len(row), np.int64)
        column[inner_entries] = inner_counts
        # A row's last entry has what the others leave of the row's total.
        column[last_entries] = getattr(rows, name) - sum_inner_entries(inner_counts)
        check_column_range(name, column, 1 << 63)
    return Timeline(axis, row, np.subtract(interval, 1, dtype=np.int32, casting="unsafe"), **counts)


def encode_time_summary(block: Block, timeline: Timeline, kind: str) -> bytes:
    """Return the part with the counts by interval of each context and image, or of each symbol."""
    rows, locations = block.rows, block.get_leaf_locations()
    if kind == "symbols":
        keys = block.symbols.symbol_id_by_location.take(locations)
    else:
        keys = rows.context * np.int64(len(block.images)) + block.location_image.take(locations)
    # Neighbouring entries have few distinct keys, and a batch of them stays in the CPU's cache.
    parts = []
    for start in range(0, max(len(timeline), 1), _BATCH_ENTRIES):
        batch = timeline.map_columns(itemgetter(slice(start, start + _BATCH_ENTRIES)))
        batch_keys = {
            "event": rows.event.take(batch.row),
            "interval": np.add(batch.interval, 1, dtype=np.int32),
            "key": keys.take(batch.row),
        }
        parts.append(sum_by_key(batch_keys, batch.get_counts()))
    key_columns, counts = (
        {name: np.concatenate([part[name] for part in parts]) for name in names}
        for names in (("event", "interval", "key"), SAMPLE_COUNT_COLUMNS)
    )
    ranked_keys, symbol_count = None, len(block.symbols.columns.name)
    min_row_count = max(_MIN_SORTED_ROW_COUNT, symbol_count * _MIN_ROWS_PER_RANKED_SYMBOL)
    if kind == "symbols" and len(key_columns["key"]) >= min_row_count:
        ranked_keys = _rank_keys(sum_by_id(key_columns["key"], counts["samples"], symbol_count))
        key_columns["key"] = np.argsort(ranked_keys).astype(np.int32).take(key_columns["key"])
    return _encode_time_summary(ranked_keys, **sum_by_key(key_columns, counts))


def _rank_keys(samples_by_key: Ints) -> Ints:
    """Return the keys, most sampled first, so that those of one interval have nearby ranks.

    Counts are compared by their logarithm to base 4, which leaves long ascending runs of keys.
    """
    return np.argsort(-(np.frexp(samples_by_key)[1] // 2), kind="stable")


def _encode_time_summary(
    ranked_keys: Ints | None, event: Ints, interval: Ints, key: Ints, samples: Ints, period: Ints
) -> bytes:
    """With `ranked_keys`, `key` holds indexes into it."""
    steps = delta_encode_groups(key, event, interval)
    if ranked_keys is None:
        key_columns = {"key_step": steps}
    else:
        key_gaps = np.diff(ranked_keys, prepend=0) % len(ranked_keys)
        key_columns = {"rank_step": steps, "ranked_key_step": key_gaps}
    group_starts = np.flatnonzero(mark_run_starts(event, interval))
    period_steps = compute_period_steps(event, samples, period)
    return encode_part(
        {
            "event": event[group_starts],
            "interval": interval[group_starts],
            "rows": np.diff(group_starts, append=len(event)),
            **key_columns,
            "samples": samples,
            "period_step": period_steps,
            "period_rest": encode_zigzag(period - samples * period_steps[event]),
        }
    )
