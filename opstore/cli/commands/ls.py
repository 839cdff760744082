"""List sessions, oldest first."""

from opstore.cli.options import FORMAT, STORE
from opstore.cli.output import parse_selection, print_diagnostic, print_table
from opstore.cli.parser import Arguments, Command
from opstore.reports.session_list import report_sessions


def run_command(args: Arguments) -> int:
    """Run the command that the module docstring describes, and return its exit status."""
    selection = parse_selection(args).require_whole_sessions()
    sessions, errors = selection.open_readable_sessions()
    print_table(report_sessions(sessions), args)
    if not sessions and not errors and args.format == "text":
        print_diagnostic(f"there are no sessions in {selection.store.path}")
    print_diagnostic(*errors)
    return 1 if errors else 0


COMMAND = Command(
    run_command, "[SELECTION]", [FORMAT, STORE], "opstore ls since:7d label:branch=main"
)
