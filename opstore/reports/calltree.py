"""The selection's stacks as one tree of functions: for --tree, flame graphs and folded stacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opstore.errors import NoMatchError
from opstore.model.context import Context
from opstore.model.metadata import EventTotal
from opstore.profile.arrays import Ints, Mask, sum_by_id
from opstore.profile.block import SAMPLE_COUNT_COLUMNS, Block, SampleRows
from opstore.profile.rerooting import (
    count_inverted_nodes,
    find_innermost_marked,
    invert_tree,
    reroot_tree,
)
from opstore.profile.tree import ROOT, Tree, merge_trees
from opstore.query.scan import scan_blocks
from opstore.reports.callgraph import list_stack_warnings, require_stacks
from opstore.reports.diagnostics import list_session_warnings
from opstore.reports.options import DEFAULT_THRESHOLD
from opstore.reports.ranking import RowLimit, compute_percents, summarize_omitted_rows
from opstore.table import Table, concatenate_rows, take_values
lazy from opstore.query.execution import QueryExecution
lazy from opstore.reports.flat import SymbolFilter
lazy from opstore.reports.options import ReportOptions
lazy from opstore.table import Columns


class Function(NamedTuple):
    """The identity of a frame in a call tree."""

    name: str
    image: str
    build: str
    address: int
    kind: str
    """The kind of the image."""
    inlined: bool


@dataclass
class CallTree:
    """Merged stacks. A node's location indexes `functions`; `rows` may have duplicate keys."""

    functions: list[Function]
    events: list[str]
    contexts: list[Context]
    tree: Tree
    rows: SampleRows

    def compute_self_costs(self, event: str, rows: Mask | None = None) -> tuple[Ints, Ints]:
        """Return each node's self samples and period for `event`, within the mask `rows`."""
        mask = self.rows.event == self.events.index(event)
        sample_rows = self.rows.filter_rows(mask if rows is None else mask & rows)
        return sum_by_id(sample_rows.node, sample_rows.samples, len(self.tree)), sum_by_id(
            sample_rows.node, sample_rows.period, len(self.tree)
        )


def build_call_tree(execution: QueryExecution, fields: Sequence[str] = ()) -> CallTree:
    """Return the call tree of the selection, whose contexts hold only `fields`."""
    blocks = scan_blocks(execution, expand=True, fields=fields)
    return merge_block_trees(execution, (block for _, block in blocks))


def merge_block_trees(execution: QueryExecution, blocks: Iterable[Block]) -> CallTree:
    """Return the call tree of `blocks`. Its rows are theirs, in order and unmerged."""
    events = list(execution.profile.sum_event_totals())
    functions: dict[Function, int] = {}
    contexts: dict[Context, int] = {}
    trees: list[Tree] = []
    labels: list[Ints] = []
    parts: list[SampleRows] = []
    for block in blocks:
        table = block.symbols.columns
        names, builds, kinds = (
            take_values([getattr(image, field) for image in block.images], table.image)
            for field in ("name", "build", "kind")
        )
        inlined = table.inlined or [False] * len(table.name)
        keys = zip(table.name, names, builds, table.address, kinds, inlined, strict=True)
        ids = [functions.setdefault(key, len(functions)) for key in map(Function._make, keys)]
        event_ids = np.array(
            [events.index(e.name) if e.name in events else 0 for e in block.events]
        )
        context_ids = np.array(
            [contexts.setdefault(c, len(contexts)) for c in block.contexts], np.int32
        )
        sample_rows = replace(
            block.rows, event=event_ids[block.rows.event], context=context_ids[block.rows.context]
        )
        trees.append(block.tree)
        labels.append(np.array(ids, np.int32)[block.symbols.symbol_id_by_location])
        parts.append(sample_rows)
    if not sum(map(len, parts)):
        raise NoMatchError("no samples match the selection")
    tree, node_ids = merge_trees(trees, labels)
    parts = [replace(part, node=ids[part.node]) for part, ids in zip(parts, node_ids, strict=True)]
    all_rows = SampleRows.concatenate(parts)
    return CallTree(list(functions), events, list(contexts), tree, all_rows)


def order_depth_first(tree: Tree, totals: Ints, shown: Mask) -> list[int]:
    """Return the shown nodes depth first, with the largest of siblings first."""
    children: dict[int, list[int]] = {}
    nodes = np.flatnonzero(shown)
    nodes = nodes[np.argsort(totals[nodes], kind="stable")]
    for node, parent in zip(nodes.tolist(), tree.parent[nodes].tolist(), strict=True):
        children.setdefault(parent, []).append(node)
    order, pending = [], children.get(ROOT, [])
    while pending:
        order.append(pending.pop())
        pending += children.get(order[-1], ())
    return order


def _mark_heaviest(totals: Ints, shown: Mask, top: int | None) -> Mask:
    """Keep the `top` largest. A tie goes to the shallower node, so none loses its parent."""
    nodes = np.flatnonzero(shown)
    mask = np.zeros(len(shown), bool)
    mask[nodes[np.argsort(-totals[nodes], kind="stable")[:top]]] = True
    return mask


class _TreeCosts(NamedTuple):
    """A tree to show. Each list has a column of samples and one of periods."""

    tree: Tree
    self_costs: list[Ints]
    inclusive_costs: list[Ints]
    self_totals: Columns
    node_count: int
    """The number of nodes with a cost. These two include the nodes that `tree` lacks."""


def _sum_costs(costs: list[Ints]) -> Columns:
    return {
        name: [int(column.sum())] for name, column in zip(SAMPLE_COUNT_COLUMNS, costs, strict=True)
    }


def _move_costs(costs: list[Ints], new_nodes: Ints, node_count: int) -> list[Ints]:
    """Return `costs` summed by `new_nodes`, without those of ROOT."""
    return [sum_by_id(new_nodes, column, node_count + 1)[:-1] for column in costs]


def _compute_callee_costs(tree: Tree, costs: list[Ints]) -> _TreeCosts:
    samples, period = map(tree.sum_subtrees, costs)
    node_count = int(np.count_nonzero(samples | period))
    return _TreeCosts(tree, costs, [samples, period], _sum_costs(costs), node_count)


def _compute_caller_costs(
    tree: Tree, costs: list[Ints], self_costs: list[Ints], min_period: float
) -> _TreeCosts:
    inverted, inclusive_costs = invert_tree(tree, costs, min_period)
    # The sampled function is now the root of its path.
    function_costs = _move_costs(self_costs, tree.location, int(tree.location.max()) + 1)
    return _TreeCosts(
        inverted,
        [column[inverted.location] * (inverted.parent == ROOT) for column in function_costs],
        inclusive_costs,
        _sum_costs(self_costs),
        count_inverted_nodes(tree, np.flatnonzero(np.any(costs, axis=0))),
    )


def _compute_tree_costs(
    call_tree: CallTree, event: EventTotal, inverted: bool, roots: Mask | None, limit: RowLimit
) -> tuple[_TreeCosts, int]:
    """Return the tree of `event`, starting at the functions `roots`, and its 100 percent."""
    tree = call_tree.tree
    costs = self_costs = list(call_tree.compute_self_costs(event.name))
    if roots is not None:
        is_root = roots[tree.location]
        self_costs = [column * is_root for column in costs]
        tree, new_nodes = (
            (tree, find_innermost_marked(tree, is_root)) if inverted else reroot_tree(tree, is_root)
        )
        costs = _move_costs(costs, new_nodes, len(tree))
    total_period = (int(costs[1].sum()) if limit.relative else event.period) or 1
    if inverted:
        min_period = limit.threshold * total_period / 100
        return _compute_caller_costs(tree, costs, self_costs, min_period), total_period
    return _compute_callee_costs(tree, costs), total_period


def report_call_tree(
    execution: QueryExecution, symbol_filter: SymbolFilter, limit: RowLimit, inverted: bool
) -> Table:
    """Return a row for each node, depth first. `symbol_filter` selects the roots."""
    require_stacks(execution.profile.sessions)
    call_tree, events = build_call_tree(execution), execution.profile.sum_event_totals()
    roots = None
    if symbol_filter.include or symbol_filter.exclude:
        selected = symbol_filter.match_names([function.name for function in call_tree.functions])
        roots = np.array([function.name in selected for function in call_tree.functions])
    parts = []
    omitted: list[dict[str, Any]] = []
    for event, total in events.items():
        costs, total_period = _compute_tree_costs(call_tree, total, inverted, roots, limit)
        tree, (samples, period), (inclusive_samples, inclusive_period) = costs[:3]
        present = (inclusive_samples | inclusive_period) > 0
        above_threshold = present & (inclusive_period >= limit.threshold * total_period / 100)
        shown = order_depth_first(
            tree, inclusive_period, _mark_heaviest(inclusive_period, above_threshold, limit.top)
        )
        functions = [call_tree.functions[index] for index in tree.location[shown].tolist()]
        part: Columns = {
            "samples": samples[shown].tolist(),
            "percent": compute_percents(period[shown].tolist(), total_period),
            "period": period[shown].tolist(),
            "event": [event] * len(shown),
            "image": [function.image for function in functions],
            "symbol": [function.name for function in functions],
            "depth": (tree.compute_depths()[shown] - 1).tolist(),
            "total_samples": inclusive_samples[shown].tolist(),
            "total_percent": compute_percents(inclusive_period[shown].tolist(), total_period),
            "total_period": inclusive_period[shown].tolist(),
            "unit": [total.unit] * len(shown),
        }
        parts.append(part)
        omitted += summarize_omitted_rows(
            event, costs.node_count - len(shown), costs.self_totals, part, total_period
        )
    warnings = [
        *execution.list_warnings(),
        *list_session_warnings(execution.profile.sessions, True),
        *list_stack_warnings(execution.profile.sessions),
    ]
    table = Table(concatenate_rows(parts), execution.profile.list_session_names(), warnings)
    table.time_range = execution.profile.get_used_time_range()
    table.events, table.omitted = events, omitted
    return table


def build_tree_report(execution: QueryExecution, options: ReportOptions) -> Table:
    """Return the view of --tree or --inverted, which the terminal's height does not limit."""
    limit = RowLimit(
        options.limit.top if "top" in options.explicit else None,
        options.limit.threshold if "threshold" in options.explicit else DEFAULT_THRESHOLD,
        options.limit.relative,
    )
    return report_call_tree(execution, options.symbol_filter, limit, "inverted" in options.explicit)
