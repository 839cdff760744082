"""Stacks as paths in a tree of locations, built and walked a level at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from opstore.errors import FormatError
from opstore.profile.arrays import (
    GroupBy,
    Ints,
    Mask,
    compute_run_starts,
    mark_run_starts,
    sum_by_id,
)
lazy from opstore.profile.shared_frames import SharedFrames

ROOT = -1
MAX_DEPTH = 16384
_MIN_CHAIN_LEVELS = 4


@dataclass(frozen=True)
class Tree:
    """Nodes sorted by depth, parent and location. A sample with no stack is a path of one node."""

    parent: Ints
    location: Ints
    bounds: list[int]
    """Where each level starts, and then the number of nodes."""

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def depth(self) -> int:
        """The number of levels."""
        return len(self.bounds) - 1

    def list_levels(self) -> list[slice]:
        """Return the node range of each level, roots first."""
        return [slice(start, end) for start, end in pairwise(self.bounds)]

    def sum_subtrees(self, values: Ints) -> Ints:
        """Return, for each node, the sum of `values` over it and its descendants."""
        sums = values.astype(np.int64)
        for parent_level, level in reversed(list(pairwise(self.list_levels()))):
            parents = self.parent[level] - parent_level.start
            sums[parent_level] += sum_by_id(
                parents, sums[level], parent_level.stop - parent_level.start
            )
        return sums

    def mark_descendants(self, marked: Mask) -> Mask:
        """Mark the nodes that are marked or lie beneath a marked one."""
        marked = marked.copy()
        for level in self.list_levels()[1:]:
            marked[level] |= marked[self.parent[level]]
        return marked

    def compute_preorder(self) -> tuple[Ints, Ints]:
        """Return each node's depth-first position, and the size of its subtree."""
        sizes = self.sum_subtrees(np.ones(len(self), np.int64))
        position = np.empty(len(self), np.int64)
        for depth, level in enumerate(self.list_levels()):
            level_positions = compute_run_starts(sizes[level])
            if depth:
                parent_level = slice(self.bounds[depth - 1], level.start)
                parent_offsets = (
                    position[parent_level] + 1 - compute_run_starts(sizes[parent_level] - 1)
                )
                level_positions += parent_offsets[self.parent[level] - parent_level.start]
            position[level] = level_positions
        return position, sizes

    def compute_depths(self) -> Ints:
        """Return the number of frames in each node's path."""
        return np.repeat(np.arange(1, self.depth + 1, dtype=np.int32), np.diff(self.bounds))

    def expand_paths(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Return the locations of the nodes' stacks, leaf first and end to end, and their depths."""
        depths = self.compute_depths()[nodes]
        frames = np.empty(int(depths.sum()), np.int32)
        frame_indexes = compute_run_starts(depths)
        while len(nodes):
            frames[frame_indexes] = self.location[nodes]
            nodes = self.parent[nodes]
            is_active = nodes != ROOT
            nodes, frame_indexes = nodes[is_active], frame_indexes[is_active] + 1
        return frames, depths


class TreeBuilder:
    """Builds a `Tree` one level at a time, roots first."""

    def __init__(self) -> None:
        self._parents: list[Ints] = [np.empty(0, np.int32)]
        self._locations: list[Ints] = [np.empty(0, np.int32)]
        self._bounds = [0]

    def add_level(self, parents: Ints, locations: Ints) -> Ints:
        """Add the distinct (parent, location) pairs as the next level. Return each pair's node."""
        _check_depth(len(self._bounds))
        groups = GroupBy(parents - ROOT, locations)
        self._parents.append(parents[groups.first_rows])
        self._locations.append(locations[groups.first_rows])
        nodes = groups.get_group_ids()
        nodes += self._bounds[-1]
        self._bounds.append(self._bounds[-1] + len(groups))
        return nodes

    def add_chains(self, locations: Ints) -> None:
        """Add a level for each row of `locations`, which has one child for each deepest node."""
        level_count, width = locations.shape
        _check_depth(len(self._bounds) - 1 + level_count)
        start = self._bounds[-1]
        self._parents.append(np.arange(start - width, start - width + locations.size))
        self._locations.append(locations.ravel())
        self._bounds += range(start + width, start + locations.size + 1, width)

    def build_tree(self) -> Tree:
        """Return the tree of the levels added so far."""
        parent = np.concatenate(self._parents, dtype=np.int32)
        return Tree(parent, np.concatenate(self._locations, dtype=np.int32), self._bounds)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FormatError(f"a stack is deeper than the limit of {MAX_DEPTH} frames")


def build_flat_tree(location_count: int) -> Tree:
    """Return a tree of one level, in which node n has location n."""
    locations = np.arange(location_count, dtype=np.int32)
    return Tree(np.full(location_count, ROOT, np.int32), locations, [0, location_count])


def intern_forest(parents: Ints, locations: Ints, levels: Ints) -> tuple[Tree, Ints]:
    """Merge the equal paths of a forest, whose frames may be in any order. Roots have level 0.

    Return the tree and each frame's node, followed by ROOT so that ROOT maps to itself. A level
    takes one step, but consecutive levels in which no path ends or branches take one together.
    """
    _check_depth(depth := int(levels.max(initial=-1)) + 1)
    # A stable sort of 16-bit keys is a radix sort.
    levels = levels.astype(np.int16, copy=False)
    order = levels.argsort(kind="stable")
    bounds = levels.searchsorted(np.arange(depth + 1, dtype=np.int16), sorter=order)
    widths = np.diff(bounds)
    nodes = np.full(len(order) + 1, ROOT, np.int32)
    builder = TreeBuilder()
    run_starts = mark_run_starts(widths).nonzero()[0].tolist()
    for first_level, end_level in pairwise([*run_starts, len(widths)]):
        # Each row is a level, in a run of levels of equal width.
        rows = order[bounds[first_level] : bounds[end_level]].reshape(end_level - first_level, -1)
        row_index = 0
        while row_index < len(rows):
            frames = rows[row_index]
            nodes[frames] = builder.add_level(
                nodes.take(parents.take(frames)), locations.take(frames)
            )
            if not row_index and len(rows) > _MIN_CHAIN_LEVELS:
                row_index += _intern_chains(builder, rows, parents, locations, nodes)
            row_index += 1
    return builder.build_tree(), nodes


def _intern_chains(
    builder: TreeBuilder, rows: Ints, parents: Ints, locations: Ints, nodes: Ints
) -> int:
    """Add the levels after `rows[0]` that give each node one child. Return how many there are."""
    first_nodes = nodes[rows[0]]
    columns = GroupBy(first_nodes)
    child_locations = locations[rows[1:]]
    chain_locations = child_locations[:, columns.first_rows]
    is_chain = parents[rows[1:]] == rows[:-1]
    is_chain &= child_locations == chain_locations[:, columns.get_group_ids()]
    level_count = int(np.logical_and.accumulate(is_chain.all(axis=1)).sum())
    builder.add_chains(chain_locations[:level_count])
    node_offsets = len(columns) * np.arange(1, level_count + 1)
    nodes[rows[1 : level_count + 1]] = first_nodes + node_offsets[:, None]
    return level_count


def build_tree_from_stacks(frames: Ints, depths: Ints) -> tuple[Tree, Ints]:
    """Intern stacks, given leaf first and end to end. Return the tree and each stack's node."""
    shared = SharedFrames([frames], depths)
    return build_tree_from_kept_frames(frames[shared.kept_frames], shared)


def build_tree_from_kept_frames(frames: Ints, shared: SharedFrames) -> tuple[Tree, Ints]:
    """Return the tree and each stack's node, given the locations of `shared.kept_frames`."""
    callers, levels = shared.link_frames()
    tree, nodes = intern_forest(callers, frames, levels)
    return tree, nodes[compute_run_starts(shared.kept_depths)]


def merge_trees(trees: Sequence[Tree], relocations: Sequence[Ints]) -> tuple[Tree, list[Ints]]:
    """Merge trees whose locations are renumbered. Return, for each, its nodes' new ids."""
    if all(tree.depth == 1 for tree in trees):
        return _merge_flat_trees(trees, relocations)
    spans = list(pairwise(accumulate(map(len, trees), initial=0)))
    parents, locations = np.empty((2, spans[-1][1]), np.int32)
    levels = np.empty(len(parents), np.int16)
    for tree, relocation, (start, end) in zip(trees, relocations, spans, strict=True):
        parents[start:end] = tree.parent
        parents[start + tree.bounds[min(tree.depth, 1)] : end] += start
        locations[start:end] = relocation.take(tree.location)
        levels[start:end] = tree.compute_depths() - 1
    merged, nodes = intern_forest(parents, locations, levels)
    # A spare last slot makes ROOT its own new id.
    return merged, [np.append(nodes[start:end], np.int32(ROOT)) for start, end in spans]


def _merge_flat_trees(
    trees: Sequence[Tree], relocations: Sequence[Ints]
) -> tuple[Tree, list[Ints]]:
    """The nodes of one level are in order of location, so numbering them needs no sort."""
    locations = [ids.take(tree.location) for tree, ids in zip(trees, relocations, strict=True)]
    is_used = np.bincount(np.concatenate(locations)) > 0
    nodes = is_used.cumsum(dtype=np.int32) - 1
    used_locations = np.flatnonzero(is_used).astype(np.int32)
    merged = replace(build_flat_tree(len(used_locations)), location=used_locations)
    return merged, [np.append(nodes.take(column), np.int32(ROOT)) for column in locations]
