"""Flame graphs as columns of frames, pruned to what can be seen. For the SVG and the Diff view."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from opstore.profile.arrays import (
    GroupBy,
    Ints,
    Mask,
    append_value,
    compute_run_starts,
    mark_run_starts,
    sum_by_id,
)
from opstore.profile.block import Block
from opstore.profile.tree import ROOT, Tree, TreeBuilder, build_tree_from_stacks
from opstore.query.execution import QueryExecution
from opstore.reports.calltree import CallTree, Function, build_call_tree, merge_block_trees

type Costs = dict[str, Ints]
"""Columns with a value for each node. `period` gives the widths."""

PRUNED = -1
"""The function of a frame that stands for all of its parent's narrowest children."""

# Hue, saturation and lightness. Hues of one lightness would look alike to the colour-blind.
COLOURS = {
    "user": (32, 90, 68),
    "kernel": (205, 72, 70),
    "JIT": (163, 48, 52),
    "inlined": (52, 88, 84),
    "unknown": (220, 6, 74),
}
_KINDS = {
    **dict.fromkeys(("kernel", "module", "trampoline"), "kernel"),
    **dict.fromkeys(("jit", "anon"), "JIT"),
    "unknown": "unknown",
}


def classify_frame(function: Function) -> str:
    """Return the key of `COLOURS` for `function`."""
    return "inlined" if function.inlined else _KINDS.get(function.kind, "user")


def build_flame_tree(execution: QueryExecution, blocks: Iterable[Block] | None = None) -> CallTree:
    """Return the call tree, or where there are no stacks, each function beneath its image.

    `blocks` replaces the scan of the selection.
    """
    call_tree = (
        build_call_tree(execution) if blocks is None else merge_block_trees(execution, blocks)
    )
    if any(session.metadata.calls == "stacks" for session in execution.profile.sessions):
        return call_tree
    images: dict[Function, int] = {}
    image_ids = np.array(
        [
            images.setdefault(
                function._replace(
                    name=function.image.rpartition("/")[2], address=-1, inlined=False
                ),
                len(images),
            )
            for function in call_tree.functions
        ]
    )
    leaves = call_tree.tree.location
    frames = np.column_stack([leaves, image_ids[leaves] + len(call_tree.functions)]).ravel()
    tree, nodes = build_tree_from_stacks(frames, np.full(len(leaves), 2))
    sample_rows = replace(call_tree.rows, node=nodes[call_tree.rows.node])
    return replace(
        call_tree, functions=[*call_tree.functions, *images], tree=tree, rows=sample_rows
    )


def extract_subtree(tree: Tree, mask: Mask) -> tuple[Tree, Ints]:
    """Return the tree of the marked nodes, whose parents are marked too, and their old ids."""
    nodes = np.flatnonzero(mask)
    renumbered = np.full(len(tree) + 1, ROOT, np.int32)
    renumbered[nodes] = np.arange(len(nodes))
    bounds = np.unique(np.searchsorted(nodes, tree.bounds)).tolist()
    return Tree(renumbered[tree.parent[nodes]], tree.location[nodes], bounds), nodes


def layout_flame_graph(
    tree: Tree, self_costs: Costs, min_share: float, max_frames: int, inverted: bool = False
) -> Costs:
    """Return each frame's `parent`, `depth`, `function`, `start` and total costs, parents first.

    Frames under `min_share` of the total are pruned, and so are all but the `max_frames` widest.
    """
    min_period = max(int(self_costs["period"].sum() * min_share), 1)
    if inverted:
        tree, self_costs = _invert_tree(tree, self_costs, min_period)
    totals = {name: tree.sum_subtrees(column) for name, column in self_costs.items()}
    root_totals = {name: column.sum() for name, column in self_costs.items()}
    if len(widths := totals["period"][totals["period"] >= min_period]) > max_frames:
        min_period = int(np.partition(widths, -max_frames - 1)[-max_frames - 1]) + 1
    tree, nodes = extract_subtree(
        tree, (totals["period"] >= min_period) & (tree.location != PRUNED)
    )

    # The extra last element holds ROOT's costs.
    size = len(tree) + 1
    remainders = {
        name: append_value(total[nodes] - self_costs[name][nodes], int(root_totals[name]))
        - sum_by_id(tree.parent, total[nodes], size)
        for name, total in totals.items()
    }
    pruned_parents = np.flatnonzero(remainders["period"])
    frames: Costs = {
        "parent": np.append(
            tree.parent, np.where(pruned_parents == len(tree), ROOT, pruned_parents)
        ),
        "depth": np.append(
            tree.compute_depths() - 1, append_value(tree.compute_depths(), 0)[pruned_parents]
        ),
        "function": np.append(tree.location, np.full(len(pruned_parents), PRUNED)),
        **{
            name: np.append(totals[name][nodes], remainders[name][pruned_parents])
            for name in totals
        },
    }
    return frames | {"start": _compute_starts(frames, tree)}


def _compute_starts(frames: Costs, tree: Tree) -> Ints:
    """Lay siblings out from their parent's left edge: the widest first, the pruned last."""
    parent, period = frames["parent"], frames["period"]
    order = np.lexsort((-period, frames["function"] == PRUNED, parent))
    offsets = compute_run_starts(period[order])
    starts = np.zeros(len(parent) + 1, np.int64)
    starts[order] = offsets - np.maximum.accumulate(offsets * mark_run_starts(parent[order]))
    for level in (*tree.list_levels(), slice(len(tree), len(parent))):
        starts[level] += starts[parent[level]]
    return starts[:-1]


def _invert_tree(tree: Tree, self_costs: Costs, min_period: int) -> tuple[Tree, Costs]:
    """Start stacks at their leaves. Each is followed only while it is wide enough to be drawn."""
    leaves = np.flatnonzero(self_costs["period"])
    periods = self_costs["period"][leaves]
    nodes: Ints = leaves
    builder, ends = TreeBuilder(), np.full(len(leaves), ROOT, np.int32)
    active: Ints = np.arange(len(leaves))
    new_nodes: Ints = ends.copy()
    while len(active):
        functions = tree.location[nodes]
        groups = GroupBy(new_nodes - ROOT, functions)
        ids, is_wide = groups.get_group_ids(), groups.sum_values(periods) >= min_period
        # Locations are shifted by one while building, so that PRUNED is not negative.
        labels = np.where(is_wide, functions[groups.first_rows], PRUNED) - PRUNED
        new_nodes = builder.add_level(new_nodes[groups.first_rows], labels)[ids]
        ends[active], nodes = new_nodes, tree.parent[nodes]
        continuing = np.flatnonzero(is_wide[ids] & (nodes != ROOT))
        active, nodes, new_nodes, periods = (
            column[continuing] for column in (active, nodes, new_nodes, periods)
        )
    result = builder.build_tree()
    result = replace(result, location=result.location + PRUNED)
    return result, {
        name: sum_by_id(ends, column[leaves], len(result)) for name, column in self_costs.items()
    }
