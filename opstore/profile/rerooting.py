"""Trees whose stacks start elsewhere: at selected functions, or at the sampled one."""

import numpy as np

from opstore.profile.arrays import GroupBy, Ints, Mask, append_value
from opstore.profile.tree import ROOT, Tree, TreeBuilder, intern_forest


def reroot_tree(tree: Tree, is_root: Mask) -> tuple[Tree, Ints]:
    """Start each path at its outermost node in `is_root`. Return each node's new id, or ROOT."""
    levels = np.where(is_root, 0, -1)
    for level in tree.list_levels()[1:]:
        parent_levels = levels.take(tree.parent[level])
        levels[level] = np.where(parent_levels >= 0, parent_levels + 1, levels[level])
    kept = np.flatnonzero(levels >= 0)
    frame_ids = np.full(len(tree) + 1, ROOT, np.int32)
    frame_ids[kept] = np.arange(len(kept))
    new_tree, nodes = intern_forest(frame_ids[tree.parent[kept]], tree.location[kept], levels[kept])
    return new_tree, nodes[frame_ids[:-1]]


def find_innermost_marked(tree: Tree, is_marked: Mask) -> Ints:
    """Return, for each node, the nearest of itself and its ancestors that is marked, or ROOT."""
    nearest = append_value(np.where(is_marked, np.arange(len(tree)), ROOT), ROOT)
    for level in tree.list_levels()[1:]:
        nearest[level] = np.maximum(nearest[level], nearest.take(tree.parent[level]))
    return nearest[:-1]


def invert_tree(tree: Tree, costs: list[Ints], min_cost: float) -> tuple[Tree, list[Ints]]:
    """Return the tree of callers of the nodes that have `costs`, and its nodes' inclusive costs.

    An inverted tree shares few frames, so it can be ten times as large as `tree`. Nodes with less
    than `min_cost` in the last column are therefore never built.
    """
    nodes: Ints = np.flatnonzero(np.any(costs, axis=0))
    costs = [column.take(nodes) for column in costs]
    builder = TreeBuilder()
    parents: Ints = np.full(len(nodes), ROOT, np.int32)
    totals: list[list[Ints]] = [[column[:0]] for column in costs]
    while len(nodes):
        locations = tree.location.take(nodes)
        groups = GroupBy(parents - ROOT, locations)
        sums = [groups.sum_values(column) for column in costs]
        if not (is_kept := sums[-1] >= min_cost).any():
            break
        for parts, column in zip(totals, sums, strict=True):
            parts.append(column[is_kept])
        first_rows, sizes = groups.first_rows[is_kept], groups.get_group_sizes()
        parents = builder.add_level(parents[first_rows], locations[first_rows])
        rows = groups.order[is_kept.repeat(sizes)]
        nodes = tree.parent.take(nodes.take(rows))
        has_caller = nodes != ROOT
        nodes, parents = nodes[has_caller], parents.repeat(sizes[is_kept])[has_caller]
        costs = [column.take(rows[has_caller]) for column in costs]
    return builder.build_tree(), [np.concatenate(parts) for parts in totals]


def count_inverted_nodes(tree: Tree, nodes: Ints) -> int:
    """Return the number of nodes in the whole tree of callers of the distinct `nodes`."""
    depths, node_count = tree.compute_depths(), 0
    paths: Ints = np.zeros(len(nodes), np.int32)
    while len(nodes):
        groups = GroupBy(paths, tree.location.take(nodes))
        nodes = nodes.take(groups.order)
        # A stack that shares its path with no other one adds a node for each remaining frame.
        is_alone = groups.is_start & np.append(groups.is_start[1:], True)
        node_count += len(groups) + int((depths.take(nodes.compress(is_alone)) - 1).sum())
        nodes = tree.parent.take(nodes)
        is_active = ~is_alone & (nodes != ROOT)
        nodes, paths = nodes.compress(is_active), groups.get_sorted_ids().compress(is_active)
    return node_count
