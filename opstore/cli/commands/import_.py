"""Read profiles into the store, and keep the binaries and sources behind them.

Each file becomes a session; with --name, all go into one. `-` is stdin.
"""

from opstore.cli.allocator import tune_allocator
from opstore.cli.options import (
    ALLOW_DUPLICATES,
    EPOCH_EVERY,
    LABEL,
    NAME,
    SEARCH_OPTIONS,
    STORE,
    TIME_RESOLUTION,
    get_search_options,
)
from opstore.cli.output import print_diagnostic
from opstore.cli.parser import Arguments, Command, Option
from opstore.cli.progress import show_progress_bar
from opstore.importer.pipeline import import_profiles
from opstore.readers.base import ReadOptions
from opstore.reports.diagnostics import list_session_warnings
from opstore.store.directory import Store
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.units import format_count, parse_time_range


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    tune_allocator()
    store = Store(args.store)
    options = ReadOptions(
        SymbolSearchPaths(**get_search_options(args)),
        args.time,
        args.epoch_every,
        args.time_resolution,
    )
    with show_progress_bar("importing") as progress:
        paths = args.positionals or ["perf.data"]
        names = import_profiles(
            store,
            paths,
            options,
            args.name,
            args.append,
            dict(args.label),
            progress,
            args.allow_duplicates,
        )
    sessions = [store.open_session(name) for name in names]
    samples = sum(event.samples for session in sessions for event in session.metadata.events)
    subject = (
        f"session {names[0]} has" if len(names) == 1 else f"sessions {names[0]} to {names[-1]} have"
    )
    print_diagnostic(
        f"{subject} {format_count(samples, 'sample')}. Next: optime, or opannotate",
        *list_session_warnings(sessions, True),
    )


COMMAND = Command(
    run_command,
    "[FILE|DIR|- ...]",
    [
        NAME,
        Option("append", "add to the live session of that name"),
        ALLOW_DUPLICATES,
        LABEL,
        Option(
            "time",
            "only this part: perf's timestamps, or seconds from the start",
            "START,END",
            convert=parse_time_range,
        ),
        TIME_RESOLUTION,
        EPOCH_EVERY,
        *SEARCH_OPTIONS,
        STORE,
    ],
    "opstore import perf.data --name before --label commit=3f2a\nperf record -o - ./app | opstore import -",
)
