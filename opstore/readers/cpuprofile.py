"""Reads V8's CPU profiles: a `.cpuprofile`, or those inside a Chrome trace."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opstore.errors import FormatError
from opstore.model.context import NO_CONTEXT, NO_ID, Context
from opstore.model.frame import UNKNOWN, Frame
from opstore.model.runtime_names import ANONYMOUS, convert_url_to_path, format_javascript_name
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import GroupBy, Ints, compute_run_starts, expand_ranges, sum_by_id
from opstore.profile.tree import ROOT
from opstore.readers.json_values import (
    check_lengths,
    convert_floats,
    convert_integers,
    get_column,
    get_member,
)
from opstore.readers.sample_series import WALL_EVENT, SampleSeries, SeriesReader, expand_forest
from opstore.readers.text import ComputingDict
from opstore.readers.weights import round_values

# 2^32 over the golden ratio: its multiples are evenly distributed modulo 2^32.
_SHUFFLE_MULTIPLIER = 0x9E3779B9


def list_trace_profiles(events: list[Any]) -> list[dict[str, Any]]:
    """Join the `ProfileChunk` events of a Chrome trace into a `.cpuprofile` object for each thread."""
    profiles: dict[tuple[int, str], dict[str, Any]] = {}
    thread_names: dict[tuple[int, int], str] = {}
    names = ("Profile", "ProfileChunk", "thread_name")
    events = [event for event in events if get_member(event, "name", str, "") in names]
    for event in sorted(events, key=lambda event: get_member(event, "ts", float, 0)):
        pid, tid = (get_member(event, key, int, NO_ID) for key in ("pid", "tid"))
        arguments = get_member(event, "args", dict, {})
        if event["name"] == "thread_name":
            thread_names[pid, tid] = get_member(arguments, "name", str, "")
            continue
        profile = profiles.setdefault(
            (pid, str(event.get("id"))), {"nodes": [], "samples": [], "timeDeltas": [], "lines": []}
        )
        data = get_member(arguments, "data", dict, {})
        if event["name"] == "Profile":
            # Chunks are written by the profiler's own thread, so only this event has the tid.
            profile |= {"startTime": data.get("startTime"), "thread": (pid, tid)}
        chunk = get_member(data, "cpuProfile", dict, {})
        samples = get_member(chunk, "samples", list, [])
        profile["nodes"] += get_member(chunk, "nodes", list, [])
        profile["samples"] += samples
        profile["timeDeltas"] += get_member(data, "timeDeltas", list, [])
        profile["lines"] += get_member(data, "lines", list, [0] * len(samples))
    if not profiles:
        raise FormatError(
            "it is JSON, but neither a profile nor a Chrome trace with JavaScript samples"
        )
    for profile in profiles.values():
        pid, tid = profile.get("thread", (NO_ID, NO_ID))
        profile["context"] = Context(
            thread_names.get((pid, tid), ""), max(pid, NO_ID), max(tid, NO_ID)
        )
    return list(profiles.values())


def _parse_call_frame(node: Any) -> tuple[str, str]:
    """Return the name and source file of the function of `node`."""
    frame = get_member(node, "callFrame", dict)
    function, url = (get_member(frame, key, str, "") for key in ("functionName", "url"))
    line, column = (get_member(frame, key, int, -1) + 1 for key in ("lineNumber", "columnNumber"))
    if line <= 0:  # A builtin, or a state such as `(garbage collector)`.
        return function or ANONYMOUS, ""
    return format_javascript_name(function, url, line, column), convert_url_to_path(url)


def _find_node_indexes(referenced_ids: Ints, node_ids: Ints) -> Ints:
    order = np.argsort(node_ids)
    indexes = order[np.searchsorted(node_ids[order], referenced_ids).clip(max=len(order) - 1)]
    if len(missing_ids := referenced_ids[node_ids[indexes] != referenced_ids]):
        raise FormatError(f"it lacks the node {missing_ids[0]}")
    return indexes


def _find_parents(nodes: list[Any], node_ids: Ints) -> Ints:
    """Return the index of each node's parent. A trace gives `parent`, and a file `children`."""
    child_ids, parent_ids = [], []
    for node in nodes:
        children = get_member(node, "children", list, [])
        child_ids += children
        parent_ids += [node["id"]] * len(children)
        if "parent" in node:
            child_ids.append(node["id"])
            parent_ids.append(node["parent"])
    parents = np.full(len(nodes), ROOT)
    parents[_find_node_indexes(convert_integers(child_ids, "children"), node_ids)] = (
        _find_node_indexes(convert_integers(parent_ids, "parent"), node_ids)
    )
    return parents


def _distribute_position_ticks(nodes: list[Any], sample_nodes: Ints) -> Ints:
    """Return a line for each sample, or 0, such that each node has its `positionTicks`.

    The file does not say which sample had which line, so each line is spread evenly over time.
    """
    entries = [get_member(node, "positionTicks", list, []) for node in nodes]
    entry_nodes = np.repeat(np.arange(len(nodes)), list(map(len, entries)))
    flat_entries = [entry for node_entries in entries for entry in node_entries]
    lines, ticks = (
        convert_integers(get_column(flat_entries, key), key) for key in ("line", "ticks")
    )
    sample_counts = np.bincount(sample_nodes, minlength=len(nodes))
    ticks = ticks.clip(0, len(sample_nodes))
    first_ticks = compute_run_starts(sum_by_id(entry_nodes, ticks, len(nodes)))
    offsets = compute_run_starts(ticks) - first_ticks[entry_nodes]
    ticks = np.clip(sample_counts[entry_nodes] - offsets, 0, ticks)
    shuffle_keys = np.arange(len(sample_nodes), dtype=np.uint32) * np.uint32(_SHUFFLE_MULTIPLIER)
    order = GroupBy(sample_nodes, shuffle_keys >> 16).order
    positions = expand_ranges(compute_run_starts(sample_counts)[entry_nodes] + offsets, ticks)
    sample_lines = np.zeros(len(sample_nodes), np.int64)
    sample_lines[order[positions]] = np.repeat(lines, ticks)
    return sample_lines


def _compute_durations(times: Ints) -> Ints:
    """A sample lasts until the next in time, as in DevTools. The last gets the median duration."""
    order = np.argsort(times, kind="stable")
    gaps = np.diff(times[order])
    durations = np.empty_like(times)
    durations[order] = np.append(gaps, int(np.median(gaps)) if len(gaps) else 1)
    return durations


class CpuProfileReader(SeriesReader):
    """Reads `.cpuprofile` objects, each of one thread."""

    def __init__(self, profiles: list[dict[str, Any]], time_axis: TimeAxis | None) -> None:
        super().__init__(time_axis)
        self._profiles = profiles
        self._location_by_frame = ComputingDict[Frame, int](
            lambda frame: self.presymbolized.add_location(UNKNOWN, [frame])
        )

    def iter_series(self) -> Iterator[SampleSeries]:
        """Yield a series for each profile that has samples, and release its JSON objects."""
        while self._profiles:
            profile = self._profiles.pop(0)
            if get_member(profile, "samples", list, []):
                yield self._convert_profile(profile)
            profile.clear()

    def _convert_profile(self, profile: dict[str, Any]) -> SampleSeries:
        if not (nodes := profile["nodes"]):
            raise FormatError("a profile has samples, but no `nodes`")
        functions = list(map(_parse_call_frame, nodes))
        node_ids = convert_integers(get_column(nodes, "id"), "id")
        sample_nodes = _find_node_indexes(convert_integers(profile["samples"], "samples"), node_ids)
        deltas = convert_floats(get_member(profile, "timeDeltas", list), "timeDeltas")
        check_lengths(samples=sample_nodes, timeDeltas=deltas)
        start_time = get_member(profile, "startTime", float)
        times = round_values((start_time + deltas.cumsum()) * 1000, "timestamps")
        if "lines" in profile:
            lines = convert_integers(get_member(profile, "lines", list), "lines")
            check_lengths(samples=sample_nodes, lines=lines)
        else:
            lines = _distribute_position_ticks(nodes, sample_nodes)
        parents = _find_parents(nodes, node_ids)
        # `(root)` is no frame. The extra element is at index `ROOT`.
        is_root = np.array([*(function == ("(root)", "") for function in functions), True])
        parents[is_root[parents]] = ROOT
        # Each sampled line becomes a sibling of its node, whose own line is unknown.
        leaves = GroupBy(sample_nodes, lines := lines.clip(0, 2**31 - 1))
        leaf_nodes, leaf_lines = sample_nodes[leaves.first_rows], lines[leaves.first_rows]
        frames = [(*function, 0) for function in functions] + [
            (*functions[node], line)
            for node, line in zip(leaf_nodes.tolist(), leaf_lines.tolist(), strict=True)
        ]
        stacks = expand_forest(
            np.concatenate([parents, parents[leaf_nodes]]),
            np.array([self._location_by_frame[frame] for frame in frames]),
            len(nodes) + leaves.get_group_ids(),
        )
        context = profile.get("context")
        return SampleSeries(
            WALL_EVENT,
            context if isinstance(context, Context) else NO_CONTEXT,
            *stacks,
            np.ones(len(times), np.int64),
            _compute_durations(times),
            times,
        )
