"""Additive summaries of sample rows. Writers store them, and filtered queries recompute them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from opstore.profile.arrays import (
    GroupBy,
    Ints,
    Mask,
    append_value,
    intern_items,
    mark_run_starts,
    sum_by_id,
    sum_by_key,
)
from opstore.profile.block import SAMPLE_COUNT_COLUMNS, Block, SampleRows

type Summary = dict[str, Ints]


def aggregate_samples(rows: SampleRows, **keys: Ints) -> Summary:
    """Sum the counts of `rows` by event and by `keys`, which have one value for each row."""
    return sum_by_key({"event": rows.event, **keys}, rows.get_columns(SAMPLE_COUNT_COLUMNS))


def merge_duplicate_rows(summary: Summary) -> Summary:
    """Sum the rows of `summary` that have equal keys, and drop those whose counts are zero."""
    # `sum_by_key` takes non-negative keys, and the page marks pruned rows with -1.
    keys = {name: ids + 1 for name, ids in summary.items() if name not in SAMPLE_COUNT_COLUMNS}
    merged = sum_by_key(keys, {name: summary[name] for name in SAMPLE_COUNT_COLUMNS})
    return merged | {name: merged[name] - 1 for name in keys}


def summarize_block(
    block: Block, kind: str, by_context: bool = False, by_interval: bool = False
) -> Summary:
    """Return the summary by `images`, `symbols` or `addresses`, or `inclusive` or `edges`.

    `commands` is by symbol and command, with the command's first context for all of its contexts.
    The first three can be `by_context` and `by_interval`. `interval` is 0 for counts with no time,
    and otherwise the index of the interval plus 1.
    """
    if kind in ("inclusive", "edges"):
        aggregator = InclusiveAggregator(block)
        symbols = block.symbols.symbol_id_by_location
        return (
            aggregator.sum_inclusive(symbols)
            if kind == "inclusive"
            else aggregator.sum_edges(symbols)
        )
    keys = {}
    if by_interval:
        rows, interval = block.rows.split_by_interval()
        block, keys["interval"] = replace(block, rows=rows), interval + 1
    if by_context:
        keys["context"] = block.rows.context
    locations = block.get_leaf_locations()
    if kind == "images":
        return aggregate_samples(block.rows, **keys, image=block.location_image[locations])
    if kind == "commands":
        commands = [context.comm for context in block.contexts]
        _, first_contexts = np.unique(ids := intern_items(commands)[1], return_index=True)
        summary = aggregate_samples(
            block.rows,
            context=ids.take(block.rows.context),
            symbol=block.symbols.symbol_id_by_location.take(locations),
        )
        return summary | {"context": first_contexts[summary["context"]]}
    if kind == "symbols":
        return aggregate_samples(
            block.rows, **keys, symbol=block.symbols.symbol_id_by_location[locations]
        )
    summary = aggregate_samples(block.rows, **keys, location=locations)
    locations = summary.pop("location")
    summary["symbol"] = block.symbols.symbol_id_by_location[locations]
    return summary | {"offset": block.location_offset[locations]}


def bin_intervals(summary: Summary, bins: Sequence[int]) -> Summary:
    """Sum a summary `by_interval` by `bin`. The last of `bins` is for the counts with no time."""
    bin_values, bin_ids = np.unique(bins, return_inverse=True)
    keys = {name: ids for name, ids in summary.items() if name not in SAMPLE_COUNT_COLUMNS}
    keys["bin"] = bin_ids[keys.pop("interval") - 1]
    binned = sum_by_key(keys, {name: summary[name] for name in SAMPLE_COUNT_COLUMNS})
    return binned | {"bin": bin_values[binned["bin"]]}


class InclusiveAggregator:
    """Inclusive costs. A sample counts once for a label, however often its stack repeats it.

    With nodes numbered in preorder, each subtree is a contiguous range, so its cost is the
    difference of two prefix sums of the self costs. The inclusive cost of a label is the sum over
    the subtrees of its outermost nodes, those with no ancestor of the same label: these subtrees
    are disjoint, so recursion is not counted twice. Among the nodes of one label, in preorder, a
    node is outermost if it lies past the running maximum of the earlier nodes' subtree ends. Edges
    use the same method, with (caller, callee) as the label.
    """

    def __init__(self, block: Block) -> None:
        self._block = block
        position, sizes = block.tree.compute_preorder()
        self._position = position.astype(np.int32)
        self._subtree_end = self._arrange_in_preorder(position + sizes)
        del position, sizes
        self._row_costs = self._prepare_subtree_costs(block.rows)

    def sum_inclusive(self, labels: Ints) -> Summary:
        """Sum by `symbol`, which is the value of `labels` for each location."""
        symbol = self._arrange_in_preorder(labels[self._block.tree.location])
        return self._sum_outermost(self._row_costs, symbol=symbol)

    def sum_edges(self, labels: Ints) -> Summary:
        """Sum by `caller` and by the `symbol` that it calls."""
        tree, arcs = self._block.tree, self._block.arcs
        label = labels[tree.location]
        # Roots get a caller past all labels, and are dropped at the end.
        root_caller = int(labels.max(initial=0)) + 1
        caller = self._arrange_in_preorder(append_value(label, root_caller)[tree.parent])
        costs = self._prepare_subtree_costs(arcs) if len(arcs) else self._row_costs
        summary = self._sum_outermost(costs, caller=caller, symbol=self._arrange_in_preorder(label))
        has_caller = summary["caller"] != root_caller
        return {name: column[has_caller] for name, column in summary.items()}

    def _arrange_in_preorder(self, values: Ints) -> Ints:
        ordered = np.empty(len(values), np.int32)
        ordered[self._position] = values
        return ordered

    def _prepare_subtree_costs(
        self, rows: SampleRows
    ) -> Callable[[], Iterator[tuple[int, Summary]]]:
        """Return a function that yields each event's subtree costs, with nodes in preorder."""

        def iter_event_costs() -> Iterator[tuple[int, Summary]]:
            for event in rows.event[mark_run_starts(rows.event)].tolist():
                event_rows = (
                    rows if len(self._block.events) == 1 else rows.filter_rows(rows.event == event)
                )
                next_position = self._position[event_rows.node] + 1
                costs: Summary = {}
                for name, values in event_rows.get_columns(SAMPLE_COUNT_COLUMNS).items():
                    prefix_sums = sum_by_id(next_position, values, len(self._subtree_end) + 1)
                    np.cumsum(prefix_sums, out=prefix_sums)
                    costs[name] = prefix_sums[self._subtree_end]
                    costs[name] -= prefix_sums[:-1]
                yield event, costs

        # Both summaries use the costs, but caching them for many events takes too much memory.
        return (
            list(iter_event_costs()).__iter__ if len(self._block.events) <= 2 else iter_event_costs
        )

    def _sum_outermost(
        self, iter_costs: Callable[[], Iterator[tuple[int, Summary]]], **keys: Ints
    ) -> Summary:
        """Sum the subtrees of those nodes that have no ancestor with the same key."""
        groups = GroupBy(*keys.values())
        is_outermost = self._mark_outermost(groups)
        parts = [{name: np.empty(0, np.int64) for name in ("event", *keys, *SAMPLE_COUNT_COLUMNS)}]
        for event, costs in iter_costs():
            part = groups.sum_columns(keys, costs, drop_zero_rows=True, sorted_mask=is_outermost)
            parts.append({"event": np.full(len(part["samples"]), event), **part})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _mark_outermost(self, groups: GroupBy) -> Mask:
        """Mark, in the groups' order, the nodes beyond the subtrees of their group's earlier ones."""
        # With the group in the high bits, one running maximum serves all groups.
        max_subtree_end = groups.get_sorted_ids().astype(np.int64)
        max_subtree_end <<= 32
        max_subtree_end |= self._subtree_end[groups.order]
        np.maximum.accumulate(max_subtree_end, out=max_subtree_end)
        max_subtree_end &= 0xFFFFFFFF
        is_outermost = groups.is_start.copy()
        is_outermost[1:] |= groups.order[1:] >= max_subtree_end[:-1]
        return is_outermost
