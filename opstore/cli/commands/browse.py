"""Explore a profile in the terminal. `?` lists the keys, and each view shows its command line."""

import os
import sys
from collections.abc import Sequence

from opstore.cli.commands import annotate, diff
from opstore.cli.commands import time as time_command
from opstore.cli.options import SELECTION_OPTIONS, SOURCE_MAP
from opstore.cli.output import open_profile, parse_selection
from opstore.cli.parser import Arguments, Command, Option
from opstore.cli.registry import SHORTCUTS, load_command_module
from opstore.errors import UsageError
from opstore.model.metadata import OFF_CPU_EVENT, UNFINISHED, WALL_CLOCK_EVENT
from opstore.reports.options import DEFAULT_THRESHOLD
from opstore.store.file_readers import ReadScope
from opstore.tui.page import (
    GUTTER_WIDTH,
    Page,
    build_listing_page,
    build_table_page,
    build_timeline_page,
)
from opstore.tui.view import View
lazy from opstore.cli.listing_output import build_listings
lazy from opstore.reports.session_list import report_sessions
lazy from opstore.tui.browser import Browser
lazy from opstore.tui.screen import FIRST_ROW_COUNT, HistoryEntry

_BROWSER_OPTIONS = ("against", "follow", "verbose")


def load_page(argv: Sequence[str], row_count: int, width: int) -> Page:
    """Return the result of the command line `argv`, parsed and computed as that command does."""
    name, *arguments = (SHORTCUTS[argv[0]], *argv[1:]) if argv[0] in SHORTCUTS else argv[1:]
    args = load_command_module(name).COMMAND.parse_arguments(arguments)
    with ReadScope():
        if name == "ls":
            sessions = parse_selection(args).open_readable_sessions()[0]
            return build_table_page(report_sessions(sessions), width)
        if name == "annotate" and (args.source or args.assembly):
            targets, listings = build_listings(args, annotate.open_report_profile(args))
            return build_listing_page(listings, targets.totals, targets.execution.list_warnings())
        if name == "annotate" and (args.tree or args.inverted):
            args.threshold = args.threshold or DEFAULT_THRESHOLD
            return build_table_page(annotate.build_table(args), width)
        args.top = row_count
        if name == "time" and "time" in args.by:
            return build_timeline_page(*time_command.build_terminal_charts(args, width), width)
        command = {"annotate": annotate, "time": time_command, "diff": diff}[name]
        return build_table_page(command.build_table(args), width)


def create_browser(args: Arguments, width: int) -> Browser:
    """Return the browser with its first page, so that a wrong selection is an ordinary error."""
    if "-" in args.positionals:
        raise UsageError("browse reads its input again for each view: run `opstore import -` first")
    options = tuple(option for option in args.given_options if option[0] not in _BROWSER_OPTIONS)
    before = ""
    if args.against:
        if not args.positionals:
            raise UsageError("--against needs the selection to compare it with")
        before, args.positionals[0] = args.positionals[0], args.against
    with ReadScope():
        profile = open_profile(args)
    selection, sessions = profile.selection, profile.sessions
    selectors = [f"image:{s}" if s in selection.bare_images else s for s in args.positionals]
    if not selection.has_session_tags():  # Otherwise a new session would replace it.
        selectors.insert(0, f"session:{sessions[0].name}")
    view = View("diff" if before else "symbols", tuple(selectors), options, before=before)
    events = sorted({event.name for session in sessions for event in session.metadata.events})
    if OFF_CPU_EVENT.name in events and any("-clock" in name for name in events):
        events.append(WALL_CLOCK_EVENT.name)
    if len(selected_events := profile.sum_event_totals()) > 1:
        view = view.with_selector("event", next(iter(selected_events)))
    width -= GUTTER_WIDTH
    entry = HistoryEntry(view, page_width=width)
    entry.page = load_page(view.build_argv(), FIRST_ROW_COUNT, width)
    entry.cursor_line = entry.page.hot_lines[0]
    has_calls = all(session.metadata.calls for session in sessions)
    is_running = any(s.state == "live" and s.metadata.incomplete == UNFINISHED for s in sessions)
    return Browser(load_page, entry, events, has_calls, args.follow or is_running)


def run_command(args: Arguments) -> int:
    """Run the command that the module docstring describes, and return its exit status."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("browse needs a terminal. For a pipe, use opannotate or optime")
    browser = create_browser(args, os.get_terminal_size(sys.stdout.fileno()).columns)
    if error := browser.run():
        raise error
    return browser.return_code or 0


COMMAND = Command(
    run_command,
    "[SELECTION]",
    [
        Option("against", "open on the change from the first selector to this", "AFTER"),
        Option("follow", "update every second (default: while the session is being recorded)"),
        SOURCE_MAP,
        *SELECTION_OPTIONS,
    ],
    "opstore browse\nopstore browse before --against after",
)
