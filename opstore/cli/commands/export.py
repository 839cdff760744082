"""Write a selection in a format that another tool reads."""

from opstore.cli.allocator import tune_allocator
from opstore.cli.options import FORCE, OUTPUT, SELECTION_OPTIONS
from opstore.cli.output import open_profile, print_diagnostic
from opstore.cli.parser import Arguments, Command, Option
from opstore.errors import UsageError
from opstore.export.registry import FORMATS, export_profile
from opstore.query.execution import QueryExecution
from opstore.render.layout import format_sessions_line
from opstore.table import Table


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    if args.to is None:
        raise UsageError(f"--to is needed: one of {', '.join(FORMATS)}")
    if not args.output:
        raise UsageError("-o is needed: a file, or - for stdout")
    tune_allocator()
    profile = open_profile(args)
    notes = export_profile(QueryExecution(profile), args.to, args.output, args.force)
    print_diagnostic(format_sessions_line(Table({}, profile.list_session_names())), *notes)


COMMAND = Command(
    run_command,
    "--to FORMAT -o FILE [SELECTION]",
    [
        Option("to", ", ".join(FORMATS), "FORMAT", choices=FORMATS),
        OUTPUT,
        FORCE,
        *SELECTION_OPTIONS,
    ],
    "opstore export --to pprof -o web.pb.gz web comm:nginx",
)
