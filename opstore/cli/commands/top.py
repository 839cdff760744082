"""Watch a running session, by symbol or by image. Ctrl-C ends the view, not the recording."""

import sys
import time
from contextlib import suppress

lazy from rich.live import Live

from opstore.cli.options import EXCLUDE, INCLUDE, SELECTION_OPTIONS, TOP, parse_positive_duration
from opstore.cli.output import open_profile
from opstore.cli.parser import Arguments, Command, Option
from opstore.errors import NoMatchError
from opstore.query.execution import QueryExecution
from opstore.render.formats import render_table
from opstore.reports import flat
from opstore.reports.ranking import RowLimit
from opstore.table import Table, escape_control_characters
lazy from opstore.render.terminal import build_segments, format_table_lines

_MARGIN_LINES = 4


def build_current_table(args: Arguments, lines: int) -> Table:
    """Return the report as of now, limited to a screen of `lines` lines."""
    execution = QueryExecution(open_profile(args))
    lines_per_event = lines // max(len(execution.profile.sum_event_totals()), 1)
    row_limit = RowLimit(args.top or max(lines_per_event - _MARGIN_LINES, 1))
    if "symbol" not in args.by:
        return flat.report_totals(execution, args.by, row_limit)
    by = [key for key in args.by if key != "symbol"] or ["image"]
    return flat.report_symbols(
        execution, by, flat.SymbolFilter(args.include, args.exclude), row_limit
    )


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    if not sys.stdout.isatty():
        render_table(build_current_table(args, 24), "text", sys.stdout)
        return
    with suppress(KeyboardInterrupt), Live(screen=True, auto_refresh=False) as screen:
        while True:
            try:
                lines = format_table_lines(
                    build_current_table(args, screen.console.height), screen.console.width
                )
            except NoMatchError as error:  # The recorder may not have committed yet.
                lines = [[(escape_control_characters(f"waiting: {error}"), "dim")]]
            screen.update(build_segments(lines), refresh=True)
            time.sleep(args.interval)


COMMAND = Command(
    run_command,
    "[SELECTION]",
    [
        Option(
            "by",
            "group by symbol (default), image, comm, pid and so on",
            "KEY,...",
            convert=lambda text: text.split(","),
            default=["symbol"],
        ),
        Option(
            "interval",
            "time between updates (default: 1s)",
            "DURATION",
            convert=parse_positive_duration,
            default=1,
        ),
        TOP,
        INCLUDE,
        EXCLUDE,
        *SELECTION_OPTIONS,
    ],
    "opstore top --by image",
)
