"""Pruning and projecting blocks, and remapping the frames of their stacks."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from opstore.model.context import CONTEXT_FIELDS, NO_CONTEXT, Context
from opstore.profile.arrays import Ints, Mask, append_value, expand_ranges, intern_items
from opstore.profile.block import Block, SampleRows, SymbolIndex
from opstore.profile.tree import ROOT, Tree, build_flat_tree, intern_forest
from opstore.table import take_values, transpose_rows


def _compact_ids(id_count: int, *ids: Ints) -> tuple[Ints, Ints]:
    """Return the ids that are in use, and the new id of each old one. ROOT stays ROOT."""
    is_used = np.zeros(id_count, bool)
    for column in ids:
        is_used[column] = True
    return np.flatnonzero(is_used), np.append(
        np.cumsum(is_used, dtype=np.int32) - 1, np.int32(ROOT)
    )


def prune_block(block: Block) -> Block:
    """Drop the nodes, locations, symbols, images and contexts that no row refers to."""
    tree, rows, arcs, symbol_index = block.tree, block.rows, block.arcs, block.symbols
    is_referenced = np.zeros(len(tree), bool)
    is_referenced[rows.node] = is_referenced[arcs.node] = True
    for level in reversed(tree.list_levels()[1:]):
        is_referenced[tree.parent[level][is_referenced[level]]] = True
    nodes, node_ids = _compact_ids(len(tree), np.flatnonzero(is_referenced))
    locations, location_ids = _compact_ids(len(block.location_offset), tree.location[nodes])
    symbols, symbol_ids = _compact_ids(
        len(symbol_index.columns.name), symbol_index.symbol_id_by_location[locations]
    )
    images, image_ids = _compact_ids(len(block.images), block.location_image[locations])
    contexts, context_ids = _compact_ids(len(block.contexts), rows.context, arcs.context)
    table = symbol_index.columns.take_rows(symbols.tolist())
    table = table._replace(image=take_values(image_ids.tolist(), table.image))
    bounds = sorted(set(np.searchsorted(nodes, tree.bounds).tolist()))
    return replace(
        block,
        images=take_values(block.images, images.tolist()),
        contexts=take_values(block.contexts, contexts.tolist()),
        location_image=image_ids[block.location_image[locations]],
        location_offset=block.location_offset[locations],
        tree=Tree(node_ids[tree.parent[nodes]], location_ids[tree.location[nodes]], bounds),
        rows=rows.renumber_ids(nodes=node_ids, contexts=context_ids),
        arcs=arcs.renumber_ids(nodes=node_ids, contexts=context_ids),
        symbol_index=SymbolIndex(table, symbol_ids[symbol_index.symbol_id_by_location[locations]]),
    )


def project_contexts(block: Block, fields: Collection[str]) -> Block:
    """Reset the context fields that are not in `fields`. Duplicate rows are not merged."""
    columns = transpose_rows(CONTEXT_FIELDS, block.contexts)
    for name, default in zip(CONTEXT_FIELDS, NO_CONTEXT, strict=True):
        if name not in fields:
            columns[name] = [default] * len(block.contexts)
    contexts, ids = intern_items(zip(*columns.values(), strict=True))
    rows, arcs = (rows.renumber_ids(contexts=ids) for rows in (block.rows, block.arcs))
    return replace(block, contexts=list(map(Context._make, contexts)), rows=rows, arcs=arcs)


def drop_stacks(block: Block) -> Block:
    """Reduce each stack to its leaf location. Duplicate rows are not merged."""
    rows = replace(block.rows, node=block.get_leaf_locations())
    return replace(
        block, tree=build_flat_tree(len(block.location_offset)), rows=rows, arcs=SampleRows()
    )


def remap_frames(tree: Tree, lengths: Ints, labels: Ints) -> tuple[Tree, Ints]:
    """Replace each location by a run of labels, outermost first; by none, to hide it.

    Return the tree of labels, and the node that ends each old node's path, which may be ROOT.
    """
    counts = lengths[tree.location]
    label = labels[expand_ranges((np.cumsum(lengths) - lengths)[tree.location], counts)]
    ends = np.cumsum(counts, dtype=np.int64)
    # The last of the new frames in each old node's path, and how long that path is.
    last_frame = append_value(np.where(counts > 0, ends - 1, ROOT), ROOT)
    depth = append_value(counts, 0).astype(np.int64)
    for level in tree.list_levels()[1:]:
        last_frame[level] = np.maximum(last_frame[level], last_frame[tree.parent[level]])
        depth[level] += depth[tree.parent[level]]
    parent = np.arange(-1, len(label) - 1)
    is_visible: Mask = counts > 0
    parent[(ends - counts)[is_visible]] = last_frame[tree.parent[is_visible]]
    new_tree, new_ids = intern_forest(parent, label, expand_ranges(depth[:-1] - counts, counts))
    return new_tree, new_ids[last_frame[:-1]]
