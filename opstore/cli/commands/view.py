"""Explore a profile in the browser, as one page that needs no server and can be mailed.

With --against, the selection is BEFORE. Tags such as image: and comm: then apply to both sides.
"""

import os
import tempfile
from pathlib import Path
from typing import Any
lazy import webbrowser

from opstore.cli.allocator import tune_allocator
from opstore.cli.options import FORCE, OUTPUT, SELECTION_OPTIONS, SOURCE_MAP
from opstore.cli.output import open_profile, parse_query, parse_selection, print_diagnostic
from opstore.cli.parser import Arguments, Command, Option
from opstore.errors import UsageError
from opstore.query.execution import QueryExecution
from opstore.query.profile import Profile
from opstore.reports.annotate.source_text import SourceTextLoader
from opstore.reports.diff.compare import NORMALIZATIONS, Comparison
from opstore.reports.diff.runs import resolve_side, split_sides
from opstore.store.files import check_overwrite, open_output_file
from opstore.table import escape_control_characters
from opstore.units import format_size
from opstore.web.diff_data import build_diff_data
from opstore.web.document import render_html
from opstore.web.page_data import build_page_data


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    if args.output:
        check_overwrite(args.output, args.force)
    tune_allocator()
    if args.normalize and not args.against:
        raise UsageError("--normalize goes with --against")
    data = (
        _build_comparison_data(args)
        if args.against
        else _build_profile_data(QueryExecution(open_profile(args, uses_times=True)), args)
    )
    page, path = render_html(data), args.output
    if not path:
        descriptor, path = tempfile.mkstemp(".html", "opstore-")
        os.close(descriptor)
    with open_output_file(path, args.force or not args.output) as file:
        file.write(page)
    print_diagnostic(f"wrote {path} ({format_size(len(page))}): {data['title']}", *data["notes"])
    if count := data["sourceFiles"]:
        files = f"{count} file{'s' * (count > 1)}"
        print_diagnostic(f"the page holds source code from {files}: --no-sources leaves it out")
    if not args.output and not webbrowser.open(Path(path).as_uri()):
        print_diagnostic("no browser was found: open the file yourself, or set $BROWSER")


def _build_profile_data(execution: QueryExecution, args: Arguments) -> dict[str, Any]:
    profile = execution.profile
    source_loader = None if args.no_sources else SourceTextLoader(profile, args.source_map)
    arguments = _list_report_arguments(profile, args)
    return build_page_data(execution, source_loader) | {"arguments": arguments}


def _build_comparison_data(args: Arguments) -> dict[str, Any]:
    """Return the Diff view with the other views of AFTER, or of BEFORE if AFTER has no samples."""
    try:
        sides = split_sides(parse_selection(args, ()).store, [*args.positionals, args.against])
    except UsageError:
        raise UsageError("give one BEFORE, then --against AFTER. Put a glob in quotes") from None
    before, after = (QueryExecution(resolve_side(parse_query(args, side))) for side in sides)
    comparison = Comparison(before, after, normalize=args.normalize)
    shows_after = any(map(comparison.has_samples, comparison.after))
    shown = after if shows_after else before
    # The comparison has checked the patterns, each of which may match on one side only.
    data = _build_profile_data(QueryExecution(shown.profile, shown), args)
    diff = build_diff_data(comparison, shows_after)
    notes = [*diff["notes"], *data["notes"]]
    if not shows_after:
        notes.append("AFTER has no selected samples, so the views other than Diff show BEFORE")
    return data | {"title": diff.pop("pageTitle"), "diff": diff, "notes": [*dict.fromkeys(notes)]}


def _list_report_arguments(profile: Profile, args: Arguments) -> list[str]:
    """Return the arguments that give a report the same samples, for the page to suggest."""
    selection = profile.selection
    arguments = [f"{tag}:{value}" for tag, values in selection.tags.items() for value in values]
    if not selection.has_session_tags():  # The last session changes with the next recording.
        arguments += [f"session:{session.name}" for session in profile.sessions]
    if time_range := profile.query.time_range:
        bounds = time_range.start, time_range.end
        arguments.append("--time=" + ",".join("" if each is None else f"{each}" for each in bounds))
    arguments += [f"--source-map={old}={new}" for old, new in args.source_map]
    for name in (option.name for option in SELECTION_OPTIONS if option.name != "time"):
        value = getattr(args, name.replace("-", "_"))
        for each in filter(None, value if isinstance(value, list | tuple) else [value]):
            arguments.append(f"--{name}" if each is True else f"--{name}={each}")
    return list(map(escape_control_characters, arguments))


COMMAND = Command(
    run_command,
    "[SELECTION]",
    [
        OUTPUT,
        FORCE,
        Option(
            "against", "compare the selection with this later session, or glob of runs", "AFTER"
        ),
        Option(
            "normalize",
            "with --against, compare at equal total, or per second of duration",
            "HOW",
            choices=NORMALIZATIONS,
        ),
        Option("no-sources", "put no source code in the page"),
        SOURCE_MAP,
        *SELECTION_OPTIONS,
    ],
    "opstore view\nopstore view before --against after -o change.html",
)
