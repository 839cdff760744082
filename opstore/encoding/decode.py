"""Decoding a block from its parts: the inverse of `encode_block`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from opstore.encoding.column_arrays import create_column_reader, delta_decode_groups
from opstore.encoding.columns import Part
from opstore.encoding.schema import SQUARES, check_lengths, check_row_count, validate_json
from opstore.encoding.time_codec import decode_timeline
from opstore.encoding.tree_codec import check_column_range, decode_tree, decode_zigzag
from opstore.errors import FormatError
from opstore.model.context import Context
from opstore.model.image import Image
from opstore.model.metadata import Event
from opstore.model.symbols import SymbolColumns
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import Ints, compute_run_starts, expand_ranges, mark_run_starts
from opstore.profile.block import SAMPLE_COLUMNS, Block, SampleRows, SymbolIndex
from opstore.profile.tree import Tree
from opstore.worker_pool import Task, WorkerPool

MIN_PARALLEL_NODE_COUNT = 50_000
FAR_STEP = 127
"""Offsets this far apart are rare, and stored apart so that the rest compress better."""


def decode_block(
    read_part: Callable[[str], Part],
    has_arcs: bool,
    events: list[Event],
    images: list[Image],
    contexts: list[Context],
    symbols: SymbolColumns,
) -> Block:
    """Return the read-only block whose parts `read_part` gives by name. Raises `FormatError`."""
    location_image, offsets = _decode_locations(read_part("locations"), images)
    symbol_steps = np.asarray(read_part("names").decode_numbers("location_step", len(offsets)))
    check_row_count("location_step", len(symbol_steps), len(offsets))
    symbol_ids = np.cumsum(decode_zigzag(symbol_steps.astype(np.int64)))
    check_column_range("location_step", symbol_ids, len(symbols.name), "symbols")
    tree, rows, arcs = _decode_stacks(read_part, has_arcs, len(events), len(contexts))
    check_column_range("targets", tree.location, len(offsets), "locations")
    squares = read_part("catalog").decode_json("squares")
    block = Block(
        events,
        validate_json(squares, (SQUARES,) * len(events), "squares"),
        images,
        contexts,
        location_image,
        offsets,
        tree,
        rows,
        arcs,
        SymbolIndex(symbols, symbol_ids.astype(np.int32)),
    )
    for array in (
        location_image,
        offsets,
        tree.parent,
        tree.location,
        block.symbols.symbol_id_by_location,
        *block.rows.get_columns().values(),
        *block.arcs.get_columns().values(),
    ):
        array.setflags(write=False)
    return block


def _decode_stacks(
    read_part: Callable[[str], Part], has_arcs: bool, event_count: int, context_count: int
) -> tuple[Tree, SampleRows, SampleRows]:
    """Return the tree, the rows and the arcs. A large tree is decoded on another thread."""
    tree_part = read_part("tree")
    tree_task = Task(partial(decode_tree, create_column_reader(tree_part)))
    id_space_sizes = {"events": event_count, "nodes": 1 << 31, "contexts": context_count}
    with closing(WorkerPool(1)) as pool:
        if tree_part.get_row_count("children") > MIN_PARALLEL_NODE_COUNT:
            pool.submit_task(tree_task)
        rows = _decode_sample_rows(read_part("facts"), id_space_sizes)
        arcs = _decode_sample_rows(read_part("arcs"), id_space_sizes) if has_arcs else SampleRows()
        tree = tree_task.get_result()
    for nodes in (rows.node, arcs.node):
        check_column_range("node", nodes, len(tree), "nodes")
    return tree, rows, arcs


def attach_timeline(block: Block, part: Part, stored_axis: TimeAxis, axis: TimeAxis) -> Block:
    """Return `block` with the timeline in `part`, in the intervals of `axis`."""
    timeline = decode_timeline(part, stored_axis, block.rows, len(block.contexts))
    return replace(block, rows=replace(block.rows, timeline=timeline.convert_axis(axis)))


def _decode_locations(part: Part, images: list[Image]) -> tuple[Ints, Ints]:
    """Return the image id and the offset of each location."""
    per_image, steps, far_steps = map(
        create_column_reader(part), ("per_image", "offset_step", "far_step")
    )
    check_row_count("per_image", len(per_image), len(images))
    check_column_range("per_image", per_image, len(steps) + 1)
    check_row_count("offset_step", len(steps), int(per_image.sum()))
    is_far = steps == FAR_STEP
    check_row_count("far_step", len(far_steps), int(np.count_nonzero(is_far)))
    steps[is_far] = far_steps
    offsets = delta_decode_groups(steps, per_image)
    check_column_range("offset_step", offsets, 1 << 63)
    for image, start, count in zip(images, compute_run_starts(per_image), per_image, strict=True):
        if image.kind == "records":
            indexes = offsets[start : start + count]
            check_column_range("offset_step", indexes, len(image.records), "records")
    return np.repeat(np.arange(len(images), dtype=np.int32), per_image), offsets


def order_by_row_count(row_counts: Ints) -> tuple[Ints, Ints, Ints]:
    """Order nodes by their `row_counts`, since similar nodes compress well together.

    Return the row indexes in that order, and the start and the length of each node's rows.
    """
    nodes = np.argsort(np.minimum(row_counts, 255).astype(np.uint8), kind="stable")
    return (
        expand_ranges(compute_run_starts(row_counts)[nodes], row_counts[nodes]),
        compute_run_starts(row_counts[nodes]),
        row_counts[nodes],
    )


def _decode_sample_rows(part: Part, id_space_sizes: dict[str, int]) -> SampleRows:
    read_column = create_column_reader(part)
    groups = {name: read_column(name) for name in ("event", "rows", "node_step", "first_context")}
    check_lengths(groups)
    event, row_counts, stored_samples = groups["event"], groups["rows"], read_column("samples")
    row_count = len(stored_samples)
    check_column_range("rows", row_counts, row_count + 1)
    check_row_count("samples", row_count, int(row_counts.sum()))
    context_steps = read_column("context_step")
    if not row_counts.all():
        raise FormatError("column `rows` has value 0, but a group has at least 1 row")
    check_row_count("context_step", len(context_steps), row_count - len(event))

    per_event = np.diff(np.flatnonzero(mark_run_starts(event)), append=len(event))
    node = delta_decode_groups(groups["node_step"], per_event)
    order, starts, lengths = order_by_row_count(row_counts)
    is_continuation = np.ones(row_count, bool)
    is_continuation[starts] = False
    steps, context, samples = (np.empty(row_count, np.int64) for _ in range(3))
    steps[starts], steps[is_continuation] = groups["first_context"], context_steps
    context[order], samples[order] = delta_decode_groups(steps, lengths), stored_samples
    period_steps = read_column("period_step")
    check_column_range("event", event, len(period_steps), "period steps")
    period = samples * np.repeat(period_steps[event], row_counts)
    corrected_rows, corrections = np.cumsum(read_column("rest_row_step")), read_column("rest")
    check_row_count("rest", len(corrections), len(corrected_rows))
    check_column_range("rest_row_step", corrected_rows, row_count)
    period[corrected_rows] += decode_zigzag(corrections)
    columns = {
        "event": np.repeat(event, row_counts),
        "node": np.repeat(node, row_counts),
        "context": context,
        "is_truncated": np.asarray(part.decode_numbers("cut")),
        "samples": samples,
        "period": period,
    }
    check_lengths(columns)
    # Values are checked before they are narrowed, which could wrap them into range.
    for name, values in columns.items():
        column = SAMPLE_COLUMNS[name]
        limit = id_space_sizes.get(column.id_space, column.limit)
        check_column_range(name, values, limit, column.id_space)
        columns[name] = values.astype(column.dtype, copy=False)
    rows = SampleRows(**columns, timeline=None)
    rows.check_count_sums()
    return rows
