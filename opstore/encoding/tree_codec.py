"""The codec of stack trees.

A call site is followed by few distinct locations, however often it occurs in the tree. So the
encoder stores one successor table: for each location, the locations that occur directly beneath
it, with row 0 for the roots. Each row is ranked by the logarithm of its entries' frequencies.
The nodes are then stored level by level as a child count for each node and, for each child, its
rank in the row of its parent's location. Counts are omitted for empty rows and ranks for rows of
one entry; the remaining values are mostly 0 or 1, and compress well. The decoder rebuilds one
level per iteration with array operations. docs/format.md specifies the columns.
"""

from collections.abc import Callable

import numpy as np

from opstore.encoding.schema import check_row_count, check_value_range
from opstore.errors import FormatError
from opstore.profile.arrays import GroupBy, Ints, compute_run_starts
from opstore.profile.tree import MAX_DEPTH, ROOT, Tree


def encode_tree(tree: Tree, location_count: int) -> dict[str, Ints]:
    """Return the columns that encode `tree`, whose locations are below `location_count`."""
    # Row 0 of the successor table is the root's, so locations are shifted by one.
    parent_row = np.append(tree.location + 1, np.int32(0))[tree.parent]
    pairs = GroupBy(parent_row, tree.location)
    source, target = parent_row[pairs.first_rows], tree.location[pairs.first_rows]
    successors = np.bincount(source, minlength=location_count + 1)
    popularity = np.log2(pairs.get_group_sizes()).astype(np.int8) // 2
    rank = np.empty(len(pairs), np.int32)
    rank[_order_by_popularity(source, popularity)] = np.arange(len(pairs))
    rank -= compute_run_starts(successors)[source]

    root_count = tree.bounds[1] if tree.depth else 0
    children = np.bincount(tree.parent[root_count:], minlength=len(tree))
    child_ranks = rank[pairs.get_group_ids()[root_count:]]
    # Values that the successor table determines are omitted.
    return {
        "successors": successors,
        "targets": encode_zigzag(np.diff(target, prepend=0)),
        "popularity": popularity[root_count:],
        "children": children[successors[tree.location + 1] > 0],
        "choices": child_ranks[successors[parent_row[root_count:]] > 1],
    }


def decode_tree(read_column: Callable[[str], Ints]) -> Tree:
    """Return the tree whose int64 columns `read_column` gives by name. Raises `FormatError`."""
    successors = read_column("successors")
    targets = np.cumsum(decode_zigzag(read_column("targets")))
    if not len(successors):
        raise FormatError("column `successors` is empty, but needs a row for the roots")
    check_column_range("successors", successors, len(targets) + 1)
    check_row_count("targets", len(targets), int(successors.sum()))
    check_column_range("targets", targets, len(successors) - 1, "locations")
    root_count = int(successors[0])
    source = np.repeat(np.arange(len(successors), dtype=np.int32), successors)
    popularity = read_column("popularity")
    check_row_count("popularity", len(popularity), len(targets) - root_count)
    check_column_range("popularity", popularity, 1 << 63)
    popularity = np.concatenate([np.zeros(root_count, np.int64), popularity])
    targets = targets[_order_by_popularity(source, popularity)].astype(np.int32)
    first_successor, successors = compute_run_starts(successors)[1:], successors[1:]
    children, choices = read_column("children"), read_column("choices")

    parents, locations = [np.full(root_count, ROOT, np.int32)], [targets[:root_count]]
    bounds = [0, root_count]
    while len(inner_nodes := (lengths := successors.take(locations[-1])).nonzero()[0]):
        child_counts, children = children[: len(inner_nodes)], children[len(inner_nodes) :]
        lengths = lengths.take(inner_nodes)
        _check_level("children", child_counts, lengths + 1)
        if (child_count := int(child_counts.sum())) > len(choices) + len(inner_nodes):
            raise FormatError(
                f"column `children` adds {child_count} nodes, but {len(choices)} `choices` remain"
            )
        if not child_count:
            break
        if len(bounds) > MAX_DEPTH + 1:
            raise FormatError(f"the stack tree is deeper than the limit of {MAX_DEPTH} frames")
        inner_index = np.arange(len(inner_nodes)).repeat(child_counts)
        parent, lengths = inner_nodes.take(inner_index), lengths.take(inner_index)
        is_ambiguous = lengths > 1
        lengths = lengths[is_ambiguous]
        ranks, choices = choices[: len(lengths)], choices[len(lengths) :]
        _check_level("choices", ranks, lengths)
        entries = np.zeros(len(parent), np.intp)
        entries[is_ambiguous] = ranks
        entries += first_successor.take(locations[-1].take(parent))
        parents.append(np.add(parent, bounds[-2], dtype=np.int32, casting="unsafe"))
        locations.append(targets.take(entries))
        bounds.append(bounds[-1] + len(parent))
    return Tree(np.concatenate(parents), np.concatenate(locations), bounds)


def _check_level(name: str, values: Ints, limits: Ints) -> None:
    """Check that one tree level has a value of column `name` below each of `limits`."""
    if len(values) < len(limits):
        raise FormatError(f"column `{name}` ends {len(limits) - len(values)} rows before the tree")
    for index in (values.view(np.uint64) >= limits.view(np.uint64)).nonzero()[0][:1]:
        check_column_range(name, values[index : index + 1], int(limits[index]))


def check_column_range(name: str, column: Ints, limit: int, table: str = "") -> None:
    """Raise `FormatError` unless all of `column` is in `range(limit)`; see `check_value_range`."""
    if len(column):
        check_value_range(name, int(column.min()), int(column.max()), limit, table)


def _order_by_popularity(source: Ints, popularity: Ints) -> Ints:
    return GroupBy(source, popularity.max(initial=0) - popularity).order


def encode_zigzag(values: Ints) -> Ints:
    """Interleave negative and positive numbers, so that small ones of either sign stay small."""
    values = values.astype(np.int64)
    return (values << 1 ^ values >> 63).view(np.uint64)


def decode_zigzag(values: Ints) -> Ints:
    """Return the signed numbers that the 64-bit `values` encode."""
    return (values.view(np.uint64) >> np.uint64(1)).view(np.int64) ^ -(values & 1)
