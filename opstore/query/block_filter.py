"""Filtering the sample rows of a block, and the frames of their stacks."""

from collections import Counter
from dataclasses import replace

import numpy as np

from opstore.model.image import HIDDEN, Image
from opstore.model.symbols import SymbolColumns
from opstore.profile.arrays import Ints, Mask, append_value, compute_run_starts
from opstore.profile.block import Block, SymbolIndex
from opstore.profile.transform import prune_block, remap_frames
from opstore.profile.tree import ROOT
from opstore.table import transpose_rows
lazy from opstore.query.execution import QueryExecution
lazy from opstore.query.native_frames import mark_native_locations
lazy from opstore.store.session import Session


def filter_by_image(block: Block, names: frozenset[str] | None) -> Block:
    """Return `block` with only the rows sampled in the images `names`; None selects all."""
    if names is None:
        return block
    images = np.array([image.name in names for image in block.images], bool)
    mask = images[block.location_image][block.tree.location]
    sample_rows, arcs = (rows.filter_rows(mask[rows.node]) for rows in (block.rows, block.arcs))
    return replace(block, rows=sample_rows, arcs=arcs)


def filter_by_symbol(block: Block, symbols: set[str]) -> Block:
    """Return `block` with only the rows sampled in `symbols`."""
    mask = np.array([name in symbols for name in block.symbols.columns.name], bool)
    return replace(
        block,
        rows=block.rows.filter_rows(
            mask[block.symbols.symbol_id_by_location][block.get_leaf_locations()]
        ),
    )


def list_inline_chains(
    execution: QueryExecution, session: Session, block: Block
) -> tuple[list[list[str]], Ints]:
    """Return the functions inlined at each location, outermost first, and their count."""
    chains: list[list[str]] = []
    for image, span in zip(block.images, block.get_image_spans(), strict=True):
        frames = execution.get_debug_info(session, image).lookup_offset_frames(
            block.location_offset[span], inlined=True
        )
        chains += [
            [frame[0] for frame in chain[-2::-1]] if len(chain) > 1 else [] for chain in frames
        ]
    return chains, np.array([len(chain) for chain in chains], np.int64)


def expand_inlined_frames(block: Block, chains: list[list[str]], depths: Ints) -> Block:
    """Return `block` with a frame for each inlined call, and one location per function."""
    table = block.symbols.columns
    rows = list(zip(table.image, table.name, table.address, table.size, strict=True))
    # An inlined copy is the same function as the out-of-line one, if its name is unique.
    name_counts = Counter(row[:2] for row in rows)
    outer_functions = [(*row[:2], 0, 0) if name_counts[row[:2]] == 1 else row for row in rows]
    images = np.repeat(block.location_image, depths).tolist()
    inlined = list(zip(images, (name for chain in chains for name in chain), strict=True))
    functions = sorted({*outer_functions, *((*key, 0, 0) for key in set(inlined))})
    function_ids = {function: index for index, function in enumerate(functions)}

    labels = np.empty(len(depths) + len(inlined), np.int32)
    is_outer = np.zeros(len(labels), bool)
    is_outer[compute_run_starts(depths + 1)] = True
    labels[is_outer] = np.array([function_ids[row] for row in outer_functions], np.int32)[
        block.symbols.symbol_id_by_location
    ]
    labels[~is_outer] = [function_ids[*key, 0, 0] for key in inlined]
    is_only_inlined = set(functions) - set(outer_functions)
    symbols = SymbolColumns(
        **transpose_rows(("image", "name", "address", "size"), functions),
        inlined=[function in is_only_inlined for function in functions],
    )
    ids = np.arange(len(functions), dtype=np.int32)
    block = replace(
        block,
        location_image=np.array(symbols.image, np.int32),
        location_offset=ids.astype(np.int64),
        symbol_index=SymbolIndex(symbols, ids),
    )
    return _replace_frames(block, depths + 1, labels)


def _replace_frames(block: Block, lengths: Ints, labels: Ints) -> Block:
    tree, nodes = remap_frames(block.tree, lengths, labels)
    arcs = replace(block.arcs, node=nodes[block.arcs.node])
    return replace(
        block, tree=tree, rows=replace(block.rows, node=nodes[block.rows.node]), arcs=arcs
    )


def mark_locations(block: Block, names: set[str], chains: list[list[str]] | None = None) -> Mask:
    """Mark the locations whose symbol, image or inlined function has one of the names."""
    symbols = np.array([name in names for name in block.symbols.columns.name], bool)
    images = np.array([image.name in names for image in block.images], bool)
    marked: Mask = symbols[block.symbols.symbol_id_by_location] | images[block.location_image]
    if chains is not None:
        marked |= np.array([not names.isdisjoint(chain) for chain in chains], bool)
    return marked


def mark_rows_through(block: Block, marked: Mask) -> Mask:
    """Mark the sample rows whose stacks contain a `marked` location."""
    return block.tree.mark_descendants(marked[block.tree.location])[block.rows.node]


def hide_frames(block: Block, hidden: Mask) -> Block:
    """Remove `hidden` locations from stacks. Their self cost moves to the caller or [hidden]."""
    visible = np.flatnonzero(~hidden)
    block = _replace_frames(block, (~hidden).astype(np.int64), visible)
    if not (is_empty_stack := block.rows.node == ROOT).any():
        return block
    tree, symbol_index, roots = block.tree, block.symbols, block.tree.bounds[1:2] or [0]
    symbol = SymbolColumns([len(block.images)], [0], [0], [HIDDEN], [False])
    tree = replace(
        tree,
        parent=np.insert(tree.parent + (tree.parent >= roots[0]), roots[0], ROOT),
        location=np.insert(tree.location, roots[0], len(hidden)),
        bounds=[0, *(bound + 1 for bound in tree.bounds[1:] or [0])],
    )
    nodes = np.where(is_empty_stack, roots[0], block.rows.node + (block.rows.node >= roots[0]))
    return replace(
        block,
        images=[*block.images, Image(HIDDEN, "unknown")],
        location_image=append_value(block.location_image, len(block.images)),
        location_offset=append_value(block.location_offset, 0),
        tree=tree,
        rows=replace(block.rows, node=nodes),
        symbol_index=SymbolIndex(
            symbol_index.columns.concatenate_rows(symbol),
            append_value(symbol_index.symbol_id_by_location, len(symbol_index.columns.name)),
        ),
    )


def filter_stacks(execution: QueryExecution, session: Session, block: Block, expand: bool) -> Block:
    """Apply --focus and --ignore, then --inline if `expand`, then --hide and --hide-native."""
    stack_filter = execution.profile.stack_filter
    needs_chains = stack_filter.inline and (expand or stack_filter.focus or stack_filter.ignore)
    if needs_chains:
        block = prune_block(block)
    chains, depths = (
        list_inline_chains(execution, session, block)
        if needs_chains
        else (None, np.empty(0, np.int64))
    )
    symbol_names = {
        *block.symbols.columns.name,
        *(name for chain in chains or () for name in chain),
    }
    matches = execution.match_frames(symbol_names)
    focus, ignore, hide = (
        {name for pattern in patterns for name in matches[pattern]}
        for patterns in (stack_filter.focus, stack_filter.ignore, stack_filter.hide)
    )
    if stack_filter.focus:
        block = replace(
            block,
            rows=block.rows.filter_rows(
                mark_rows_through(block, mark_locations(block, focus, chains))
            ),
        )
    if ignore:
        block = replace(
            block,
            rows=block.rows.filter_rows(
                ~mark_rows_through(block, mark_locations(block, ignore, chains))
            ),
        )
    if expand and chains is not None:
        block = expand_inlined_frames(block, chains, depths)
    if stack_filter.focus or stack_filter.ignore:
        block = prune_block(block)
    if not (hide or stack_filter.hide_native):
        return block
    hidden = mark_locations(block, hide)
    if stack_filter.hide_native:
        is_native, has_runtime_frames = mark_native_locations(block)
        execution.diagnostics.has_runtime_frames |= has_runtime_frames
        hidden |= is_native
    return hide_frames(block, hidden)
