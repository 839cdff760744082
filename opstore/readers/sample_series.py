"""The common form of the JSON formats: a table of stacks, and one thread's samples of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opstore.convert.presymbolized import PresymbolizedLocations
from opstore.errors import FormatError
from opstore.model.context import Context
from opstore.model.metadata import Event
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import Ints, compute_run_starts, intern_items
from opstore.profile.block import Block
from opstore.profile.timeline import build_timeline
from opstore.profile.tree import MAX_DEPTH, ROOT, intern_forest
from opstore.readers.base import Reader

WALL_EVENT = Event("wall", "nanoseconds")
"""Elapsed time, which includes any waits that the profiler sampled."""


@dataclass
class SampleSeries:
    """Samples of one event and context. `stack_ids` and the later columns have a row for each."""

    event: Event
    context: Context
    locations: Ints
    """The location ids of all stacks, leaf first and end to end."""
    depths: Ints
    stack_ids: Ints
    samples: Ints
    period: Ints
    times: Ints | None = None
    """When each row starts, in ns. It lasts for its period."""


def expand_forest(parents: Ints, locations: Ints, nodes: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the `locations`, `depths` and `stack_ids` of a series whose samples are at `nodes`.

    `parents` and `locations` have an element for each node of a forest, in any order.
    """
    # Pointer doubling. The extra element is at index `ROOT`.
    ancestors = np.append(parents, ROOT)
    levels = (ancestors != ROOT).astype(np.int64)
    for _ in range(MAX_DEPTH.bit_length()):
        levels, ancestors = levels + levels[ancestors], ancestors[ancestors]
    if (ancestors != ROOT).any():
        raise FormatError(f"its call tree has a cycle, or is deeper than {MAX_DEPTH} frames")
    tree, node_map = intern_forest(parents, locations, levels[:-1])
    distinct_nodes, stack_ids = np.unique(node_map[nodes], return_inverse=True)
    return *tree.expand_paths(distinct_nodes), stack_ids


class SeriesReader(Reader):
    """Builds one block from `iter_series`, which adds its locations to `presymbolized`."""

    def __init__(self, time_axis: TimeAxis | None) -> None:
        super().__init__()
        self.metadata = self.metadata._replace(calls="stacks")
        self.presymbolized = PresymbolizedLocations()
        self._time_axis = time_axis

    def iter_series(self) -> Iterator[SampleSeries]:
        """Yield the input's series."""
        raise NotImplementedError

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield a block of the series that have times, and one of those that have none."""
        all_series = [series for series in self.iter_series() if len(series.samples)]
        for has_times in (True, False):
            if group := [item for item in all_series if (item.times is not None) == has_times]:
                yield 0, self._build_block(group)

    def _build_block(self, group: Sequence[SampleSeries]) -> Block:
        def join_column(name: str) -> Ints:
            return np.concatenate([getattr(series, name) for series in group])

        row_counts = [len(series.samples) for series in group]
        first_stacks = compute_run_starts(np.array([len(series.depths) for series in group]))
        events, event_ids = intern_items(series.event for series in group)
        contexts, context_ids = intern_items(series.context for series in group)
        samples, period, timeline = join_column("samples"), join_column("period"), None
        if group[0].times is not None:
            times = join_column("times")
            start, end = int(times.min()), int((times + period).max())
            self.metadata = self.metadata._replace(duration=(end - start) / 1e9)
            if self._time_axis:
                axis = self._time_axis._replace(clock_start=start)
                timeline = build_timeline(axis, times, period, are_waits=True)
                timeline = replace(timeline, samples=timeline.samples * samples[timeline.row])
        return self.presymbolized.build_block(
            events,
            join_column("locations"),
            join_column("depths"),
            samples,
            period,
            np.repeat(event_ids, row_counts),
            contexts,
            np.repeat(context_ids, row_counts),
            timeline,
            join_column("stack_ids") + np.repeat(first_stacks, row_counts),
        )
