"""The counts of sample rows by time interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opstore.model.time_axis import NO_INTERVAL, TimeAxis, merge_time_axes
from opstore.profile.arrays import (
    GroupBy,
    Ints,
    Mask,
    compute_run_starts,
    expand_ranges,
    mark_run_starts,
    narrow_dtype,
    sum_runs,
)


@dataclass(frozen=True)
class Timeline:
    """Entries that divide the counts of sample rows among the intervals of `axis`.

    It is kept beside the rows, so that they stay few and other reports need not read it. Each row has
    at least one entry. Counts with no known time are in `NO_INTERVAL`.
    """

    axis: TimeAxis
    row: Ints
    interval: Ints
    samples: Ints
    period: Ints

    def __len__(self) -> int:
        return len(self.row)

    def get_counts(self) -> dict[str, Ints]:
        """Return the count columns, under their names in `SampleRows`."""
        return {"samples": self.samples, "period": self.period}

    def map_columns(self, transform: Callable[[Ints], Ints]) -> Timeline:
        """Return the timeline with `transform` applied to every column."""
        columns = (self.row, self.interval, self.samples, self.period)
        return Timeline(self.axis, *map(transform, columns))

    def filter_entries(self, mask: Mask) -> Timeline:
        """Return the entries that `mask` selects."""
        indexes = np.flatnonzero(mask)
        return self.map_columns(lambda column: column.take(indexes))

    def convert_axis(self, axis: TimeAxis) -> Timeline:
        """Return the entries in the intervals of `axis`, unmerged."""
        is_aligned = axis.get_offset(self.axis) == 0 and axis.resolution == self.axis.resolution
        if is_aligned and axis.length >= self.axis.length:
            return replace(self, axis=axis)
        new_intervals = self.axis.map_intervals(axis)
        # The extra element is at index `NO_INTERVAL`.
        interval = np.array([*new_intervals, NO_INTERVAL], np.int32).take(self.interval)
        return replace(self, axis=axis, interval=interval)

    def merge_rows(self, row_keys: Ints) -> tuple[Timeline, Ints, dict[str, Ints]]:
        """Merge the rows that have equal `row_keys`, with one sort for both rows and entries.

        Return distinct entries, sorted by row and interval, and for each new row an old row and
        its counts.
        """
        entries = GroupBy(row_keys.take(self.row), np.add(self.interval, 1, dtype=np.int32))
        counts = {
            name: narrow_dtype(entries.sum_values(c)) for name, c in self.get_counts().items()
        }
        row, interval = self.row.take(entries.first_rows), self.interval.take(entries.first_rows)
        merged = Timeline(self.axis, row, interval, **counts)
        del entries
        return merged.sum_rows(row_keys.take(merged.row))

    def sum_rows(self, entry_keys: Ints) -> tuple[Timeline, Ints, dict[str, Ints]]:
        """Make a row of each run of equal `entry_keys`. The result is as for `merge_rows`."""
        is_row_start = mark_run_starts(entry_keys)
        row_starts = np.flatnonzero(is_row_start)
        new_rows = is_row_start.cumsum(dtype=np.int32)
        new_rows -= 1
        counts = {name: sum_runs(column, row_starts) for name, column in self.get_counts().items()}
        timeline = replace(self, row=new_rows).map_columns(narrow_dtype)
        return timeline, self.row.take(row_starts), counts


def build_timeline(axis: TimeAxis, times: Ints, period: Ints, are_waits: bool = False) -> Timeline:
    """Return the timeline of rows of one sample each, at `times` on the recording's clock.

    With `are_waits`, a row lasts `period` nanoseconds from its time. Each interval that it overlaps
    gets its part of the period, and the first gets the sample.
    """
    offsets = times - axis.clock_start
    last_offsets = offsets + np.maximum(period - 1, 0) if are_waits else offsets
    axis = axis.extend_length(int(last_offsets.max(initial=0)) + 1)
    # Rings are drained in turn, so a sample may be slightly older than the first that was read.
    first_interval = (np.maximum(offsets, 0) // axis.resolution).astype(np.int32)
    rows = np.arange(len(times), dtype=np.int32)
    if not are_waits:
        return Timeline(axis, rows, first_interval, np.ones(len(rows), np.int8), period)
    entry_counts = np.maximum(last_offsets, 0) // axis.resolution - first_interval + 1
    interval = expand_ranges(first_interval, entry_counts)
    rows, first_entries = np.repeat(rows, entry_counts), compute_run_starts(entry_counts)
    starts = interval * axis.resolution
    ends = np.minimum(starts + axis.resolution, (offsets + period)[rows])
    starts[first_entries] = offsets
    samples = np.zeros(len(rows), np.int8)
    samples[first_entries] = 1
    return Timeline(axis, rows, interval.astype(np.int32), samples, ends - starts)


def concatenate_timelines(
    timelines: Sequence[Timeline | None], count_columns: Sequence[dict[str, Ints]]
) -> Timeline | None:
    """Return the timeline of concatenated parts, which have `timelines` and `count_columns`."""
    if not (axis := merge_time_axes(part.axis for part in timelines if part is not None)):
        return None
    parts, first_row = [], 0
    for timeline, counts in zip(timelines, count_columns, strict=True):
        row_count = len(counts["samples"])
        if timeline is None:
            untimed = np.full(row_count, NO_INTERVAL, np.int8)
            timeline = Timeline(axis, np.arange(row_count), untimed, **counts)
        rows = np.add(timeline.row, first_row, dtype=np.int32)
        parts.append(replace(timeline, row=rows).convert_axis(axis))
        first_row += row_count
    names = ("row", "interval", "samples", "period")
    return Timeline(axis, *(np.concatenate([getattr(p, name) for p in parts]) for name in names))
