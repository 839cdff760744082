"""speedscope's JSON: a sampled profile for each session, event and thread, in time order."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from opstore.export.events import list_sampled_events, require_samples
from opstore.export.parts import iter_stack_batches
from opstore.model.context import NO_ID, Context
from opstore.model.metadata import Event
from opstore.model.time_axis import NO_INTERVAL
from opstore.profile.arrays import GroupBy, Ints, compute_run_starts
from opstore.profile.block import Block
from opstore.profile.tree import merge_trees
from opstore.query.scan import scan_blocks
from opstore.store.files import open_output_file
from opstore.table import escape_control_characters
from opstore.version import __version__
lazy from opstore.query.execution import QueryExecution

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_UNITS = ("nanoseconds", "bytes")
_STACKS_PER_WRITE = 1 << 14

type _FrameTable = dict[tuple[str, str], int]
"""The index of each function name and image."""


@dataclass
class _Entries:
    """The entries of one thread. Each has the JSON text of its stack, and its interval's start."""

    stacks: NDArray[np.object_]
    times: Ints
    samples: Ints
    weights: Ints


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write the selection to `path`. Within a session, the busiest thread is first."""
    list_sampled_events(execution)
    frames: _FrameTable = {}
    has_several_sessions, separator = len(execution.profile.sessions) > 1, b""
    blocks = scan_blocks(execution, expand=True, fields=("comm", "pid", "tid"), times=True)
    with open_output_file(path, force) as file:
        header = {"$schema": _SCHEMA, "exporter": f"opstore@{__version__}"}
        file.write(json.dumps(header).encode()[:-1] + b',"profiles":[')
        for session, session_blocks in groupby(blocks, lambda pair: pair[0]):
            threads: dict[tuple[Event, Context], list[_Entries]] = defaultdict(list)
            for _, block in session_blocks:
                for key, entries in _iter_thread_entries(block, frames):
                    threads[key].append(entries)
            totals = {
                key: sum(int(part.weights.sum()) for part in parts)
                for key, parts in threads.items()
            }
            for event, context in sorted(threads, key=lambda key: (key[0].name, -totals[key])):
                name = _format_thread_name(context, event, session.name * has_several_sessions)
                file.write(separator)
                file.writelines(_encode_profile(name, event, context, threads[event, context]))
                separator = b",\n"
        require_samples(separator)
        table = [{"name": name, "file": image} for name, image in frames]
        file.write(b'],"shared":%b}\n' % json.dumps({"frames": table}).encode())


def _format_thread_name(context: Context, event: Event, session_name: str) -> str:
    thread_id = context.pid if context.tid == NO_ID else context.tid
    thread = context.comm if thread_id == NO_ID else f"{context.comm} {thread_id}".strip()
    return escape_control_characters(", ".join(filter(None, (thread, event.name, session_name))))


def _encode_stacks(block: Block, frames: _FrameTable) -> tuple[NDArray[np.object_], Ints]:
    """Return each node's frame indexes as text, outermost first, and its depth-first position."""
    symbols = block.symbols.columns
    image_names = [escape_control_characters(image.name) for image in block.images]
    tokens = [
        b"%d,"
        % frames.setdefault((escape_control_characters(name), image_names[image]), len(frames))
        for name, image in zip(symbols.name, symbols.image, strict=True)
    ]
    token_sizes = np.array(list(map(len, tokens)))
    padded_tokens = np.array(tokens)
    texts = np.empty(len(block.tree), object)
    rows = block.rows.filter_rows(np.unique(block.rows.node, return_index=True)[1])
    for batch, locations, depths in iter_stack_batches(block, rows):
        symbol_ids = block.symbols.symbol_id_by_location[locations[::-1]]
        text = padded_tokens[symbol_ids].tobytes().replace(b"\0", b"")
        offsets = np.append(0, token_sizes[symbol_ids].cumsum())
        first_frames = compute_run_starts(depths[::-1])
        starts, ends = offsets[first_frames], offsets[first_frames + depths[::-1]] - 1
        slices = map(slice, starts.tolist(), ends.tolist(), strict=True)
        texts[batch.node[::-1]] = np.fromiter(map(text.__getitem__, slices), object)
    return texts, block.tree.compute_preorder()[0]


def _iter_thread_entries(
    block: Block, frames: _FrameTable
) -> Iterator[tuple[tuple[Event, Context], _Entries]]:
    if not len(block.rows):
        return
    block = _merge_function_nodes(block)
    texts, positions = _encode_stacks(block, frames)
    rows, intervals = block.rows.split_by_interval()
    resolution = 0 if block.rows.timeline is None else block.rows.timeline.axis.resolution
    times = np.where(intervals == NO_INTERVAL, NO_INTERVAL, intervals.astype(np.int64) * resolution)
    # Within an interval the order is unknown. Depth-first order joins the frames that stacks share.
    order = GroupBy(positions[rows.node]).order
    threads = GroupBy(rows.event[order], rows.context[order])
    for indexes in np.split(order[threads.order], threads.starts[1:]):
        key = block.events[rows.event[indexes[0]]], block.contexts[rows.context[indexes[0]]]
        counts = (column[indexes].astype(np.int64) for column in (rows.samples, rows.period))
        yield key, _Entries(texts[rows.node[indexes]], times[indexes], *counts)


def _merge_function_nodes(block: Block) -> Block:
    """Return the block with one node for each path of functions, whatever their addresses."""
    symbol_ids = block.symbols.symbol_id_by_location
    _, first_locations, ids = np.unique(symbol_ids, return_index=True, return_inverse=True)
    tree, (node_map,) = merge_trees([block.tree], [first_locations[ids].astype(np.int32)])
    return replace(
        block, tree=tree, rows=block.rows.renumber_ids(nodes=node_map).merge_duplicate_rows()
    )


def _encode_profile(
    name: str, event: Event, context: Context, parts: list[_Entries]
) -> Iterator[bytes]:
    times = np.concatenate([part.times for part in parts])
    # As an unsigned number, `NO_INTERVAL` sorts last.
    order = np.argsort(times.astype(np.uint64), kind="stable")
    stacks, samples, weights = (
        np.concatenate([getattr(part, column) for part in parts])[order]
        for column in ("stacks", "samples", "weights")
    )
    is_timed = event.unit == "nanoseconds" and bool(times.min() != NO_INTERVAL)
    if event.unit == "nanoseconds":
        # An empty stack is idle time, which keeps each entry at its time and the threads aligned.
        idle_totals = np.maximum.accumulate((times[order] - compute_run_starts(weights)).clip(0))
        gaps = np.diff(idle_totals, prepend=0)
        gap_rows = np.flatnonzero(gaps)
        stacks = np.insert(stacks, gap_rows, b"")
        weights = np.insert(weights, gap_rows, gaps[gap_rows])
    details = {
        "name": event.name,
        "unit": event.unit,
        "comm": context.comm,
        "pid": context.pid,
        "tid": context.tid,
    }
    header = {
        "type": "sampled",
        "name": name,
        "unit": event.unit if event.unit in _UNITS else "none",
        "startValue": 0,
        "endValue": int(weights.sum()),
        "weights": weights.tolist(),
        # speedscope ignores this, which lets `opstore import` restore the counts.
        "opstore": details | {"timed": is_timed, "counts": samples.tolist()},
    }
    yield json.dumps(header, separators=(",", ":")).encode()[:-1] + b',"samples":['
    for start in range(0, len(stacks), _STACKS_PER_WRITE):
        batch = stacks[start : start + _STACKS_PER_WRITE].tolist()
        yield b"%b[%b]" % (b"," * bool(start), b"],[".join(batch))
    yield b"]}"
