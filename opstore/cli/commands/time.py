"""Show totals by image, or by process, CPU, session, time or label."""

import os
import sys

from opstore.cli.options import BY, INTERVAL, ROW_LIMIT_OPTIONS, SELECTION_OPTIONS
from opstore.cli.output import (
    check_interval,
    is_terminal_output,
    open_profile,
    parse_row_limit,
    print_diagnostic,
    print_table,
)
from opstore.cli.parser import Arguments, Command
from opstore.query.execution import QueryExecution
from opstore.reports.flat import report_totals
lazy from opstore.model.chart import Chart
lazy from opstore.render.chart import format_chart_lines, get_bar_count
lazy from opstore.render.terminal import write_lines
lazy from opstore.reports.timeline import build_charts
lazy from opstore.table import Table

_DEFAULT_LANE_COUNT = 8


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    if "time" in args.by and is_terminal_output(args):
        width = os.get_terminal_size(sys.stdout.fileno()).columns
        table, charts = build_terminal_charts(args, width)
        write_lines(format_chart_lines(table, charts, width), sys.stdout)
        print_diagnostic(*table.notes)
    else:
        print_table(build_table(args), args)


def build_table(args: Arguments) -> Table:
    """Return the totals that `args` asks for."""
    check_interval(args)
    execution = QueryExecution(open_profile(args, unused_details=("stacks", "sources", "contexts")))
    return report_totals(execution, args.by, parse_row_limit(args))


def build_terminal_charts(args: Arguments, width: int) -> tuple[Table, list[Chart]]:
    """Return the cost over time, as charts that fit in `width` cells."""
    execution = QueryExecution(open_profile(args, unused_details=("sources",)))
    limit = parse_row_limit(args)
    if args.top is None and args.threshold is None:
        limit = limit._replace(top=_DEFAULT_LANE_COUNT)
    return build_charts(execution, args.by, limit, get_bar_count(width))


COMMAND = Command(
    run_command,
    "[SELECTION]",
    [BY, INTERVAL, *ROW_LIMIT_OPTIONS, *SELECTION_OPTIONS],
    "optime before --by comm,image\noptime --by time,tid --interval 1s",
)
