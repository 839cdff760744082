"""Name what had no name, once its binary, debug file or kallsyms has turned up.

Binaries and sources that are found are kept, as by import.
"""

from opstore.cli.options import SEARCH_OPTIONS, STORE
from opstore.cli.output import parse_selection, print_diagnostic
from opstore.cli.parser import Arguments, Command
from opstore.errors import UsageError
from opstore.maintenance.resymbolize import resymbolize_session
from opstore.reports.diagnostics import list_session_warnings
from opstore.store.writer import StoreWriter
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.units import format_count


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    selection = parse_selection(args).require_whole_sessions()
    if "archive" in selection.tags:
        raise UsageError("only sessions in a store can be changed. Import the file first")
    names = [session.name for session in selection.open_sessions()]
    with StoreWriter(selection.store) as writer:
        for name in names:
            renamed_sample_count = resymbolize_session(
                writer, name, SymbolSearchPaths(**selection.search)
            )
            print_diagnostic(f"{name}: named {format_count(renamed_sample_count, 'more sample')}")
            print_diagnostic(
                *list_session_warnings([selection.store.open_session(name)], with_names=True)
            )


COMMAND = Command(
    run_command,
    "[NAME ...]",
    [*SEARCH_OPTIONS, STORE],
    "opstore symbolize server --debug-dir build/",
)
