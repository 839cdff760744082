"""Show a symbol's or image's cost per second across sessions, in time order. Default: all sessions."""

from opstore.cli.options import EXCLUDE, FORMAT, INCLUDE, INCLUSIVE, SELECTION_OPTIONS
from opstore.cli.output import parse_query, print_table
from opstore.cli.parser import Arguments, Command
from opstore.query.execution import QueryExecution
from opstore.query.profile import resolve_query
from opstore.reports.flat import SymbolFilter
from opstore.reports.trend import report_trend


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    query = parse_query(args)
    execution = QueryExecution(
        resolve_query(query, query.selection.open_sessions(default_all=True))
    )
    print_table(
        report_trend(execution, SymbolFilter(args.include, args.exclude), args.inclusive), args
    )


COMMAND = Command(
    run_command,
    "[SELECTION]",
    [INCLUDE, EXCLUDE, INCLUSIVE, FORMAT, *SELECTION_OPTIONS],
    "opstore trend 'web-*' since:7d -i parse_row",
)
