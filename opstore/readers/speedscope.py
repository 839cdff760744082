"""Reads speedscope's JSON format: sampled and evented profiles over one table of frames."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from opstore.errors import FormatError
from opstore.model.context import NO_ID, Context
from opstore.model.frame import UNKNOWN
from opstore.model.metadata import Event
from opstore.model.runtime_names import (
    convert_url_to_path,
    format_javascript_name,
    format_python_name,
    is_script_path,
    split_script_name,
)
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import Ints
from opstore.profile.tree import ROOT
from opstore.readers.json_values import (
    check_lengths,
    convert_floats,
    convert_integers,
    get_column,
    get_member,
)
from opstore.readers.sample_series import WALL_EVENT, SampleSeries, SeriesReader, expand_forest
from opstore.readers.weights import Floats, convert_weights, round_values

_NANOSECONDS_BY_UNIT = {"nanoseconds": 1, "microseconds": 1e3, "milliseconds": 1e6, "seconds": 1e9}
_PY_SPY_THREAD = re.compile(r'(?:Process (\d{1,9}) )?Thread (?:(\d{1,9})|\w+) "(.*)"')

type _Rows = tuple[Ints, Ints, Ints, Floats, Floats]
"""`locations`, `depths` and `stack_ids` as in `SampleSeries`, then each row's start and weight."""


def _format_function_name(name: str, path: str, line: int, column: int) -> str:
    if split_script_name(name):
        return name
    if path.endswith((".py", ".pyw")) or path.startswith(("<frozen ", "<string>", "<stdin>")):
        return format_python_name(name, path)
    if line and (is_script_path(path) or path.startswith(("http://", "https://"))):
        # speedscope's name for a function that has none is `(anonymous FILE:LINE)`.
        return format_javascript_name(
            "" if name.startswith("(anonymous") else name, path, line, column
        )
    return name


class SpeedscopeReader(SeriesReader):
    """Reads a parsed speedscope file. Each of its profiles is a thread."""

    def __init__(self, document: dict[str, Any], time_axis: TimeAxis | None) -> None:
        super().__init__(time_axis)
        self._profiles: list[Any] = document["profiles"]
        self._frame_count = len(document["shared"]["frames"])
        is_own_export = get_member(document, "exporter", str, "").startswith("opstore")
        for frame in document["shared"]["frames"]:
            name, path = get_member(frame, "name", str), get_member(frame, "file", str, "")
            line, column = (max(get_member(frame, key, int, 0), 0) for key in ("line", "col"))
            if is_own_export:
                self.presymbolized.add_location(path or UNKNOWN, [(name, "", 0)])
            else:
                path = convert_url_to_path(path)
                name = _format_function_name(name, path, line, column)
                self.presymbolized.add_location(UNKNOWN, [(name, path, line)])

    def iter_series(self) -> Iterator[SampleSeries]:
        """Yield a series for each profile, and release its JSON objects."""
        profile_rows = [self._read_rows(profile) for profile in self._profiles]
        units = [get_member(profile, "unit", str) for profile in self._profiles]
        has_fractions = any(
            unit == "none" and (rows[-1] % 1).any()
            for unit, rows in zip(units, profile_rows, strict=True)
        )
        for profile, unit, rows in zip(self._profiles, units, profile_rows, strict=True):
            locations, depths, stack_ids, starts, weights = rows
            samples: Ints = np.ones(len(weights), np.int64)
            times = None
            if scale := _NANOSECONDS_BY_UNIT.get(unit):
                event, period = WALL_EVENT, round_values(weights * scale, "weights")
                times = round_values(starts * scale, "timestamps")
            elif unit == "bytes":
                event, period = Event("space", "bytes"), round_values(weights, "weights")
            elif unit == "none":
                event, samples, period = convert_weights(weights, has_fractions)
            else:
                raise FormatError(
                    f"a profile has the unit {unit!r:.40}, which speedscope does not define"
                )
            if details := get_member(profile, "opstore", dict, {}):
                event = Event(*(get_member(details, key, str) for key in Event._fields))
                samples = convert_integers(get_member(details, "counts", list), "counts")
                check_lengths(counts=samples, weights=weights)
                times = times if details.get("timed") else None
            context = self._parse_context(profile, details)
            yield SampleSeries(event, context, locations, depths, stack_ids, samples, period, times)

    def _parse_context(self, profile: dict[str, Any], details: dict[str, Any]) -> Context:
        if details:
            pid, tid = (max(get_member(details, key, int), NO_ID) for key in ("pid", "tid"))
            return Context(get_member(details, "comm", str), pid, tid)
        name = get_member(profile, "name", str, "")
        if match := _PY_SPY_THREAD.fullmatch(name):
            return Context(match[3], int(match[1] or NO_ID), int(match[2] or NO_ID))
        # A single profile is usually named after its file or command line.
        return Context(name if len(self._profiles) > 1 else "")

    def _read_rows(self, profile: Any) -> _Rows:
        match get_member(profile, "type", str):
            case "sampled":
                rows = self._read_samples(profile)
            case "evented":
                rows = self._read_events(get_member(profile, "events", list))
            case other:
                raise FormatError(f"a profile has the type {other!r:.40}, not sampled or evented")
        profile["samples"] = profile["weights"] = profile["events"] = None
        return rows

    def _check_frames(self, frames: Ints) -> Ints:
        if len(invalid_frames := frames[(frames < 0) | (frames >= self._frame_count)]):
            raise FormatError(f"it lacks the frame {invalid_frames[0]}")
        return frames.astype(np.int32)

    def _read_samples(self, profile: dict[str, Any]) -> _Rows:
        stacks = get_member(profile, "samples", list)
        weights = convert_floats(get_member(profile, "weights", list), "weights")
        check_lengths(samples=stacks, weights=weights)
        if weights.min(initial=0) < 0:
            raise FormatError(f"it has negative counts: a sample has the weight {weights.min()}")
        if set(map(type, stacks)) - {list}:
            raise FormatError("`samples` has a value that is not a list of frames")
        # Samples repeat a few stacks. Each maps to the index of its first occurrence.
        try:
            index_by_stack: dict[tuple[Any, ...], int] = {}
            row_indexes = range(len(stacks))
            first_rows = np.fromiter(
                map(index_by_stack.setdefault, map(tuple, stacks), row_indexes, strict=True),
                np.int64,
            )
        except TypeError as error:
            raise FormatError("`samples` has a frame that is not an integer") from error
        stack_ids = np.unique(first_rows, return_inverse=True)[1]
        depths = np.fromiter(map(len, index_by_stack), np.int64)
        frames = convert_integers(chain.from_iterable(map(reversed, index_by_stack)), "samples")
        starts = get_member(profile, "startValue", float, 0) + weights.cumsum() - weights
        # An empty stack is idle time.
        rows = np.flatnonzero(depths[stack_ids])
        return self._check_frames(frames), depths, stack_ids[rows], starts[rows], weights[rows]

    def _read_events(self, events: list[Any]) -> _Rows:
        """Return a row for each stretch between two events during which a frame is open."""
        types = np.fromiter(get_column(events, "type"), object, len(events))
        times = convert_floats(get_column(events, "at"), "at")
        frames = self._check_frames(convert_integers(get_column(events, "frame"), "frame"))
        is_open = types == "O"
        if not (is_open | (types == "C")).all():
            raise FormatError("an event has a `type` other than O or C")
        durations, depths = np.diff(times), np.where(is_open, 1, -1).cumsum()
        if len(reversed_rows := np.flatnonzero(durations < 0)):
            raise FormatError(f"event {reversed_rows[0] + 1} is earlier than the event before it")
        if depths.min(initial=0) < 0 or depths[-1:].any():
            raise FormatError("its events do not close each frame that they open")
        # The frame that is open at a depth is the last that was opened at that depth.
        indexes, open_events = np.arange(len(events)), np.flatnonzero(is_open)
        keys = depths[open_events] * len(events) + open_events
        order = np.argsort(keys)
        keys, node_frames = keys[order], frames[open_events[order]]

        def find_open_nodes(query_depths: Ints, query_indexes: Ints) -> Ints:
            nodes = np.searchsorted(keys, query_depths * len(events) + query_indexes, "right") - 1
            return np.where(query_depths > 0, nodes, ROOT)

        closed_nodes = find_open_nodes(depths[~is_open] + 1, indexes[~is_open])
        if len(mismatches := indexes[~is_open][node_frames[closed_nodes] != frames[~is_open]]):
            raise FormatError(f"event {mismatches[0]} closes a frame that is not the innermost")
        parents = find_open_nodes(depths[open_events[order]] - 1, open_events[order])
        rows = np.flatnonzero((durations > 0) & (depths[:-1] > 0))
        stacks = expand_forest(parents, node_frames, find_open_nodes(depths[rows], rows))
        return *stacks, times[rows], durations[rows]
