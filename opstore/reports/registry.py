"""The views of `opannotate`. A new report is one module and one entry of `REPORTS`."""

lazy from collections.abc import Collection
lazy from importlib import import_module

from opstore.model.record import Record
from opstore.query.execution import QueryExecution
from opstore.reports.flat import report_symbols
from opstore.reports.options import ReportOptions
lazy from opstore.query.profile import Profile
lazy from opstore.table import Table


class Flag(Record):
    """A command-line flag that selects a report."""

    name: str
    help: str
    short: str = ""
    aliases: tuple[str, ...] = ()


class Report(Record):
    """A report's implementation, and the flags that select it, which may be combined."""

    entry_point: str
    """`module:function` in this package, from `(QueryExecution, ReportOptions)` to a `Table`."""
    flags: tuple[Flag, ...]
    accepts_by: bool = False
    unused_details: tuple[str, ...] = ()
    """What a file that is read in place need not supply, as in `ReadOptions`."""
    implies: tuple[str, ...] = ()
    """Flags of other reports that this one makes redundant."""


REPORTS = (
    Report(
        "lines:build_location_report",
        (
            Flag("details", "by address", "d"),
            Flag("lines", "by source line; inlined code at its own line"),
            Flag("call-lines", "by source line; inlined code at the line that calls it"),
        ),
        accepts_by=True,
        unused_details=("stacks",),
    ),
    Report(
        "callgraph:build_inclusive_report",
        (Flag("inclusive", "count what a symbol calls as well as its own cost"),),
        unused_details=("sources",),
    ),
    Report(
        "callgraph:build_call_graph_report",
        (Flag("call-graph", "each symbol's callers and callees", "c", ("callgraph",)),),
        unused_details=("sources",),
        implies=("inclusive",),
    ),
    Report(
        "calltree:build_tree_report",
        (
            Flag("tree", "the tree of calls, top down; from SYMBOL with -i (default: -t 0.5)"),
            Flag("inverted", "the tree of calls, bottom up"),
        ),
        unused_details=("sources",),
        implies=("inclusive",),
    ),
)


def select_reports(flags: Collection[str]) -> dict[str, Report]:
    """Return the reports that `flags` select, each under the first of its flags that is set."""
    selected = {}
    for report in REPORTS:
        if names := [flag.name for flag in report.flags if flag.name in flags]:
            selected[names[0]] = report
    implied = {name for report in selected.values() for name in report.implies}
    return {name: report for name, report in selected.items() if name not in implied}


def run_report(report: Report | None, profile: Profile, options: ReportOptions) -> Table:
    """Import and run `report`, or with None the symbol report, in a new execution."""
    execution = QueryExecution(profile)
    if report is None:
        return report_symbols(execution, options.by, options.symbol_filter, options.limit)
    module_name, _, function_name = report.entry_point.partition(":")
    build_report = getattr(import_module(f"opstore.reports.{module_name}"), function_name)
    table: Table = build_report(execution, options)
    return table
