"""The data of the Diff view: the table of `opstore diff`, and differential flame graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opstore.profile.arrays import Ints, intern_items, sum_by_id
from opstore.profile.tree import Tree, build_tree_from_stacks, merge_trees
from opstore.query.execution import QueryExecution
from opstore.reports.calltree import CallTree, build_call_tree
from opstore.reports.diff.compare import Comparison
from opstore.reports.diff.matching import match_images, match_script_functions
from opstore.reports.flamegraph import PRUNED, Costs, layout_flame_graph
from opstore.reports.flat import SymbolFilter
from opstore.reports.ranking import RowLimit
from opstore.table import Columns, Table, escape_control_characters

_MAX_ROWS = 2000
_FRAME_BUDGET = 9000
"""For the graphs of all events together."""
_MIN_FRAMES = 300
_MIN_WIDTH = 1 / 10_000
_MIN_INVERTED_WIDTH = 1 / 2_000
_FIXED_POINT_TOTAL = 2**44
"""Trees sum integers, so mean costs are scaled until the largest total is this."""

type Name = tuple[str, str]
"""A symbol and an image."""


def build_diff_data(comparison: Comparison, shows_after: bool) -> dict[str, Any]:
    """Return the data of the Diff view. The page's other views are of AFTER if `shows_after`.

    `members` lists, for a row or a frame, the symbols of those views that it compares.
    """
    table = comparison.build_table(SymbolFilter(), RowLimit(_MAX_ROWS // len(comparison.events)))
    call_trees = {
        run: build_call_tree(run) for run in filter(comparison.has_samples, comparison.runs)
    }
    shown_runs = comparison.after if shows_after else comparison.before
    names = {run: _match_functions(comparison, tree) for run, tree in call_trees.items()}
    shown_trees = {run: call_trees[run] for run in shown_runs if run in call_trees}
    members = _list_members(shown_trees, names)
    has_stacks = all(session.metadata.calls == "stacks" for session in comparison.sessions)
    notes = list(table.notes)
    if has_stacks:
        names = _match_callers(comparison, names)
    elif any(session.metadata.calls == "stacks" for session in comparison.sessions):
        notes.append("only some runs have stacks, so the graph compares self cost")
    graphs, frame_names = _build_graphs(comparison, call_trees, names, has_stacks)
    frame_members = _list_members(shown_trees, names)
    return {
        "pageTitle": " against ".join(map(_format_side, (comparison.before, comparison.after))),
        "shownSide": ("AFTER" if shows_after else "BEFORE")
        + f", sum of {len(shown_runs)} runs" * (len(shown_runs) > 1),
        "basis": comparison.describe_basis(),
        "title": escape_control_characters(table.title),
        "notes": list(map(escape_control_characters, notes)),
        "rows": [
            encoded | {"members": members.get((row["symbol"], row["image"]), [])}
            for row, encoded in zip(table, _encode_rows(table), strict=True)
        ],
        "runTotals": _encode_rows(table.run_totals) if table.run_totals else [],
        "omitted": {
            escape_control_characters(omitted["event"]): omitted["rows"]
            for omitted in table.omitted
        },
        "eventAliases": comparison.event_aliases,
        "graphs": graphs,
        "names": {
            index: [*map(escape_control_characters, name), frame_members.get(name, [])]
            for index, name in frame_names.items()
        },
    }


def _format_side(runs: Sequence[QueryExecution]) -> str:
    name = escape_control_characters(runs[0].profile.list_session_names()[0].rpartition("/")[2])
    return name + f" and {len(runs) - 1} more" * (len(runs) > 1)


def _encode_rows(table: Table) -> list[dict[str, Any]]:
    return [
        {
            key: escape_control_characters(value) if isinstance(value, str) else value
            for key, value in row.items()
        }
        for row in table
    ]


def _match_functions(comparison: Comparison, call_tree: CallTree) -> list[Name]:
    """Return the name under which the table compares each function of `call_tree`."""
    images = [comparison.images.get(each.image, each.image) for each in call_tree.functions]
    symbols = comparison.match_symbols([each.name for each in call_tree.functions], images)
    return list(zip(symbols, images, strict=True))


def _match_callers(
    comparison: Comparison, names: dict[QueryExecution, list[Name]]
) -> dict[QueryExecution, list[Name]]:
    """Match the moved images and script functions that the table lacks: they have no self cost."""
    sides: list[list[Columns]] = [
        [
            {"symbol": [name[0] for name in names[run]], "image": [name[1] for name in names[run]]}
            for run in runs
            if run in names
        ]
        for runs in (comparison.before, comparison.after)
    ]
    symbols, images = match_script_functions(*sides), match_images(*sides)
    return {
        run: [(symbols.get(symbol, symbol), images[image]) for symbol, image in run_names]
        for run, run_names in names.items()
    }


def _list_members(
    call_trees: dict[QueryExecution, CallTree], names: dict[QueryExecution, list[Name]]
) -> dict[Name, list[Name]]:
    """Return the recorded names of the functions compared under each name, by falling self cost."""
    samples: dict[tuple[Name, Name], int] = {}
    for run, call_tree in call_trees.items():
        leaves = call_tree.tree.location[call_tree.rows.node]
        counts = sum_by_id(leaves, call_tree.rows.samples, len(call_tree.functions)).tolist()
        for name, function, count in zip(names[run], call_tree.functions, counts, strict=True):
            key = name, (function.name, function.image)
            samples[key] = samples.get(key, 0) + count
    members: dict[Name, list[Name]] = {}
    for name, (symbol, image) in sorted(samples, key=samples.__getitem__, reverse=True):
        members.setdefault(name, []).append(
            (escape_control_characters(symbol), escape_control_characters(image))
        )
    return members


def _build_graphs(
    comparison: Comparison,
    call_trees: dict[QueryExecution, CallTree],
    names: dict[QueryExecution, list[Name]],
    has_stacks: bool,
) -> tuple[dict[str, list[dict[str, Any]]], dict[int, Name]]:
    """Return graphs by event, top down and inverted, and the names of their frames."""
    ids: dict[Name, int] = {}
    labels = [
        np.array([ids.setdefault(name, len(ids)) for name in names[run]]) for run in call_trees
    ]
    tree, nodes = merge_trees([call_tree.tree for call_tree in call_trees.values()], labels)
    distinct_names = list(ids)
    if not has_stacks:
        tree, leaves = _group_leaves_by_image(tree, distinct_names)
        nodes = [leaves[run_nodes[:-1]] for run_nodes in nodes]
    max_frames = max(_FRAME_BUDGET // len(comparison.events), _MIN_FRAMES)
    graphs, visible_ids = {}, set[int]()
    for event in comparison.events:
        self_costs, scale = _compute_mean_costs(
            comparison, event, call_trees, dict(zip(call_trees, nodes, strict=True)), len(tree)
        )
        pair = [
            layout_flame_graph(tree, self_costs, _MIN_WIDTH, max_frames * 2 // 3),
            layout_flame_graph(tree, self_costs, _MIN_INVERTED_WIDTH, max_frames // 3, True),
        ]
        visible_ids.update(*(graph["function"].tolist() for graph in pair))
        graphs[escape_control_characters(event)] = [_encode_graph(each, scale) for each in pair]
    return graphs, {index: distinct_names[index] for index in visible_ids - {PRUNED}}


def _group_leaves_by_image(tree: Tree, names: list[Name]) -> tuple[Tree, Ints]:
    """Return a tree of each function beneath its image, and the new node of each node of `tree`.

    The names of the images' frames are appended to `names`.
    """
    images, image_ids = intern_items([image for _, image in names])
    frames = np.column_stack([tree.location, image_ids[tree.location] + len(names)]).ravel()
    names += [(image.rpartition("/")[2], image) for image in images]
    return build_tree_from_stacks(frames, np.full(len(tree), 2))


def _compute_mean_costs(
    comparison: Comparison,
    event: str,
    call_trees: dict[QueryExecution, CallTree],
    nodes: dict[QueryExecution, Ints],
    node_count: int,
) -> tuple[Costs, float]:
    """Return each node's self cost per run, normalized as in the table, and their common scale.

    The width, `period`, sums both sides, so that added and removed frames show.
    """
    totals = comparison.compute_totals(event)
    factors = dict(zip(comparison.runs, comparison.compute_factors(totals), strict=True))
    largest = max(total * factor for total, factor in zip(totals, factors.values(), strict=True))
    scale = _FIXED_POINT_TOTAL / (largest or 1)
    costs: Costs = {}
    for side, runs in (("before", comparison.before), ("after", comparison.after)):
        mean = np.zeros(node_count)
        for run in filter(call_trees.__contains__, runs):
            aliases = {comparison.event_aliases.get(e, e): e for e in call_trees[run].events}
            periods = call_trees[run].compute_self_costs(aliases[event])[1]
            weight = factors[run] * scale / len(runs)
            mean += sum_by_id(nodes[run][: len(periods)], periods, node_count) * weight
        costs[side] = np.rint(mean).astype(np.int64)
    return costs | {"period": costs["before"] + costs["after"]}, scale


def _encode_graph(graph: Costs, scale: float) -> dict[str, Any]:
    return {
        **{name: graph[name] for name in ("parent", "start", "period")},
        "symbol": graph["function"],
        **{side: (graph[side] / scale).round(2).tolist() for side in ("before", "after")},
    }
