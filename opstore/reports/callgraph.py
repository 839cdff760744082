"""Inclusive cost, and each symbol's callers and callees."""

lazy from collections.abc import Iterator, Sequence
lazy from typing import Any

from opstore.errors import OpstoreError
from opstore.query.aggregate import query_rows
from opstore.reports.diagnostics import sum_counter
from opstore.reports.flat import query_summary_rows
from opstore.reports.ranking import RowLimit, compute_percent, rank_rows
from opstore.table import Table, aggregate_rows, transpose_rows
lazy from opstore.query.execution import QueryExecution
lazy from opstore.reports.flat import SymbolFilter
lazy from opstore.reports.options import ReportOptions
lazy from opstore.store.session import Session
lazy from opstore.table import Columns

_TOTALS = ("total_samples", "total_percent", "total_period")
_SYMBOL_KEY = ("event", "image", "build", "symbol", "symbol_address")
_CALLER_KEY = ("event", "caller_image", "caller_build", "caller", "caller_address")
_GRAPH_HEADS = ("samples", "percent", "period", "event", "image", "symbol")
_GRAPH_OTHERS = ("relation", "other_image", "other_symbol")
_GRAPH_TAILS = ("unit", "build", "symbol_address")
_BAD_STACK_WARNING_SHARE = 0.05


def require_stacks(sessions: Sequence[Session], accepts_arcs: bool = False) -> None:
    """Raise `OpstoreError` unless every session has stacks, or with `accepts_arcs`, arcs."""
    for session in sessions:
        if session.metadata.calls == "arcs" and not accepts_arcs:
            raise OpstoreError(
                f"{session.name} has no stacks: OProfile keeps only arcs, which -c shows"
            )
        if not session.metadata.calls:
            raise OpstoreError(f"{session.name} has no stacks. Record it with -g.")


def list_stack_warnings(sessions: Sequence[Session]) -> list[str]:
    """Return a warning if many stacks of `sessions` are truncated or broken."""
    samples = sum(e.samples for session in sessions for e in session.metadata.events) or 1
    truncated, broken = (sum_counter(sessions, name) / samples for name in ("cut", "broken"))
    warnings = []
    if truncated >= _BAD_STACK_WARNING_SHARE:
        remedy = "raise kernel.perf_event_max_stack, or the size in --call-graph dwarf,SIZE"
        warnings.append(f"{truncated:.0%} of stacks are cut short: {remedy}")
    if broken >= _BAD_STACK_WARNING_SHARE:
        remedy = "record with --call-graph dwarf, or build the program and its libraries with -fno-omit-frame-pointer"
        warnings.append(f"{broken:.0%} of stacks end in nonsense: {remedy}")
    return ["; ".join(warnings)] if warnings else []


def _iter_keys(rows: Columns, names: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    return zip(*(rows[name] for name in names), strict=True)


def query_inclusive_rows(execution: QueryExecution, symbol_filter: SymbolFilter) -> Columns:
    """Return each selected symbol's self cost, and its inclusive cost as `total_*`."""
    inclusive_rows = symbol_filter.filter_rows(query_summary_rows(execution, "inclusive"))
    self_rows = query_summary_rows(execution, "symbols")
    row_indexes = dict(
        zip(_iter_keys(self_rows, _SYMBOL_KEY), range(len(self_rows["event"])), strict=True)
    )
    indexes = [row_indexes.get(key, -1) for key in _iter_keys(inclusive_rows, _SYMBOL_KEY)]
    rows = inclusive_rows | {
        "total_samples": inclusive_rows["samples"],
        "total_period": inclusive_rows["period"],
    }
    for name in ("samples", "period"):
        values = [*self_rows[name], 0]
        rows[name] = [values[index] for index in indexes]
    return rows


def report_inclusive(
    execution: QueryExecution, symbol_filter: SymbolFilter, limit: RowLimit
) -> Table:
    """Return the symbols ranked by inclusive cost."""
    require_stacks(execution.profile.sessions)
    table = rank_rows(
        execution,
        query_inclusive_rows(execution, symbol_filter),
        ["image", "symbol"],
        limit,
        _TOTALS,
    )
    table.notes += list_stack_warnings(execution.profile.sessions)
    return table


def report_call_graph(
    execution: QueryExecution, symbol_filter: SymbolFilter, limit: RowLimit
) -> Table:
    """Return a row for each symbol, after its callers' rows and before its callees'."""
    require_stacks(execution.profile.sessions, accepts_arcs=True)
    min_percent, limit = (
        limit.threshold,
        RowLimit(limit.top, 0, limit.relative) if symbol_filter.include else limit,
    )
    if any(session.metadata.calls == "arcs" for session in execution.profile.sessions):
        table = rank_rows(
            execution,
            symbol_filter.filter_rows(_query_symbols_and_callers(execution)),
            ["image", "symbol"],
            limit,
        )
    else:
        table = report_inclusive(execution, symbol_filter, limit)
    shown = table.columns
    names = (
        None if execution.profile.stack_filter.inline or len(table) > 1000 else set(shown["symbol"])
    )
    edges = (
        query_rows(execution, "edges", symbols=names)
        if names
        else query_summary_rows(execution, "edges")
    )
    callers: dict[tuple[Any, ...], list[tuple[int, int, str, str]]] = {}
    callees: dict[tuple[Any, ...], list[tuple[int, int, str, str]]] = {}
    counts = zip(edges["period"], edges["samples"], strict=True)
    for callee, caller, (period, samples) in zip(
        _iter_keys(edges, _SYMBOL_KEY), _iter_keys(edges, _CALLER_KEY), counts, strict=True
    ):
        callers.setdefault(callee, []).append((period, samples, caller[1], caller[3]))
        callees.setdefault(caller, []).append((period, samples, callee[1], callee[3]))

    def iter_arc_rows(row: dict[str, Any], relation: str) -> Iterator[tuple[Any, ...]]:
        key = (*(row[name] for name in _SYMBOL_KEY[:-1]), int(row["symbol_address"], 16))
        neighbors = (callers if relation == "caller" else callees).get(key, ())
        subject = (row["event"], row["image"], row["symbol"])
        for period, samples, image, symbol in sorted(neighbors, reverse=True):
            cost = (
                samples,
                compute_percent(period, table.total_periods[row["event"]]),
                period,
            )
            if cost[1] >= min_percent:
                yield (*cost, *subject, relation, image, symbol, *cost)

    rows: list[tuple[Any, ...]] = []
    for row in table:
        self_row = (*(row[name] for name in _GRAPH_HEADS), "self", "", "", *map(row.get, _TOTALS))
        tail = tuple(row[name] for name in _GRAPH_TAILS)
        rows += [
            cells + tail
            for cells in (*iter_arc_rows(row, "caller"), self_row, *iter_arc_rows(row, "callee"))
        ]
    table.columns = transpose_rows((*_GRAPH_HEADS, *_GRAPH_OTHERS, *_TOTALS, *_GRAPH_TAILS), rows)
    return table


def _query_symbols_and_callers(execution: QueryExecution) -> Columns:
    """Return the symbol rows, and zero rows for functions that are only callers in arcs."""
    edges = query_rows(execution, "edges")
    callers = {name: edges[source] for name, source in zip(_SYMBOL_KEY, _CALLER_KEY, strict=True)}
    zeros = [0] * len(edges["event"])
    return aggregate_rows(
        [query_rows(execution, "symbols"), callers | {"samples": zeros, "period": zeros}]
    )


def build_inclusive_report(execution: QueryExecution, options: ReportOptions) -> Table:
    """Return the view of --inclusive."""
    return report_inclusive(execution, options.symbol_filter, options.limit)


def build_call_graph_report(execution: QueryExecution, options: ReportOptions) -> Table:
    """Return the view of --call-graph."""
    limit = options.limit
    # Each symbol takes many rows, so the terminal's height is the wrong default limit.
    if limit.top and "top" not in options.explicit:
        top, threshold = (None, 0) if options.symbol_filter.include else (5, 1)
        limit = RowLimit(top, threshold, limit.relative)
    return report_call_graph(execution, options.symbol_filter, limit)
