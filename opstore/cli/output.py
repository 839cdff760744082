"""What the reporting commands share: opening a selection, and printing a table."""

import os
import sys
lazy from collections.abc import Iterable

from opstore.cli.options import get_search_options
from opstore.errors import UsageError
from opstore.query.profile import Profile, resolve_query
from opstore.query.request import Query
from opstore.query.selector import Selection
from opstore.query.stack_filter import StackFilter
from opstore.render.formats import render_table
from opstore.render.layout import format_sessions_line
from opstore.reports.ranking import RowLimit
from opstore.store.directory import Store
from opstore.table import escape_control_characters
from opstore.units import format_count
lazy from opstore.cli.parser import Arguments
lazy from opstore.table import Table

_TABLE_MARGIN_LINES = 8
_MIN_ROWS = 15
_CONTEXT_FREE_KEYS = {"archive", "session", "event", "image", "image-exclude", "time"}
_STACK_OPTIONS = ("focus", "ignore", "hide")


def print_diagnostic(*messages: str) -> None:
    """Print each message as a line on stderr, with control characters escaped."""
    for message in messages:
        print(f"opstore: {escape_control_characters(message)}", file=sys.stderr)


def parse_selection(args: Arguments, selectors: Iterable[str] | None = None) -> Selection:
    """Return the selection in `selectors`, by default the positional arguments."""
    return Selection.parse_selectors(
        Store(args.store),
        args.positionals if selectors is None else selectors,
        get_search_options(args),
    )


def parse_query(args: Arguments, selectors: Iterable[str] | None = None) -> Query:
    """Return the query of `selectors`, with the sample and stack options in `args`."""
    return Query(
        parse_selection(args, selectors),
        _parse_stack_filter(args),
        args.no_idle,
        args.allow_duplicates,
        getattr(args, "time", None),
        getattr(args, "interval", None) if "time" in getattr(args, "by", ()) else None,
    )


def open_profile(
    args: Arguments,
    selectors: Iterable[str] | None = None,
    unused_details: Iterable[str] = (),
    uses_times: bool = False,
) -> Profile:
    """Open the selected sessions, with the stack options in `args`.

    `unused_details` are those that the report does not use, as in `ReadOptions`. Times are unused
    unless an option asks for them or `uses_times` is set.
    """
    query = parse_query(args, selectors)
    details = set(unused_details)
    if query.stack_filter.is_active:
        details.clear()
    if details and {*args.by, *query.selection.tags} - _CONTEXT_FREE_KEYS:
        details.discard("contexts")
    if not (query.time_range or uses_times or "time" in getattr(args, "by", ())):
        details.add("times")
    selection = query.selection._replace(unused_details=frozenset(details))
    return resolve_query(query._replace(selection=selection))


def _parse_stack_filter(args: Arguments) -> StackFilter:
    """Return those of --focus, --ignore, --hide, --hide-native and --inline that the command has."""
    focus, ignore, hide = (tuple(getattr(args, name, ())) for name in _STACK_OPTIONS)
    return StackFilter(
        focus, ignore, hide, *(getattr(args, name, False) for name in ("inline", "hide_native"))
    )


def check_interval(args: Arguments) -> None:
    """Raise `UsageError` if `--interval` would have no effect."""
    if args.interval and "time" not in args.by:
        raise UsageError("--interval goes with --by time")


def is_terminal_output(args: Arguments) -> bool:
    """Return whether the report is text for a terminal."""
    return args.format == "text" and sys.stdout.isatty()


def parse_row_limit(args: Arguments) -> RowLimit:
    """On a terminal, show a screenful unless the user chose."""
    top = args.top
    if top is None and args.threshold is None and is_terminal_output(args):
        top = max(os.get_terminal_size(sys.stdout.fileno()).lines - _TABLE_MARGIN_LINES, _MIN_ROWS)
    return RowLimit(top, args.threshold or 0, getattr(args, "relative", False))


def print_table(table: Table, args: Arguments) -> None:
    """Print `table` on stdout in the chosen format, and its notes on stderr."""
    render_table(table, args.format, sys.stdout)
    sys.stdout.flush()
    if args.format in ("csv", "tsv") and table.sessions:
        omitted_count = sum(omitted["rows"] for omitted in table.omitted)
        print_diagnostic(
            format_sessions_line(table)
            + (f"; {format_count(omitted_count, 'more row')} not shown" if omitted_count else "")
        )
    if args.format in ("csv", "tsv") and table.run_totals:
        render_table(table.run_totals, "text", sys.stderr)
    print_diagnostic(*table.notes)
