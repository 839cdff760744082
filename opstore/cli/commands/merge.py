"""Add sessions up into a new, frozen one. The parts stay as they are."""

from opstore.cli.allocator import tune_allocator
from opstore.cli.options import ALLOW_DUPLICATES, LABEL, NO_IDLE, STORE
from opstore.cli.output import open_profile, print_diagnostic
from opstore.cli.parser import Arguments, Command, Option
from opstore.errors import UsageError
from opstore.maintenance.merge import merge_sessions
from opstore.profile.transform import prune_block
from opstore.query.execution import QueryExecution
from opstore.query.scan import scan_blocks
from opstore.store.writer import StoreWriter
from opstore.units import format_count


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    if args.name is None:
        raise UsageError("--name NAME is needed")
    tune_allocator()
    profile = open_profile(args, uses_times=True)
    execution = QueryExecution(profile)
    selected = None
    if profile.selection.has_sample_tags() or profile.sample_filter.filters_contexts:
        selected = (
            prune_block(block) for _, block in scan_blocks(execution, times=True) if len(block.rows)
        )
    with StoreWriter(profile.selection.store) as writer:
        samples = merge_sessions(writer, profile.sessions, args.name, dict(args.label), selected)
    parts = format_count(len(profile.sessions), "session")
    print_diagnostic(
        *execution.list_warnings(),
        f"merged {parts} into {args.name}: {format_count(samples, 'sample')}",
    )


COMMAND = Command(
    run_command,
    "SELECTION --name NAME",
    [Option("name", "the new session's name", "NAME"), LABEL, NO_IDLE, ALLOW_DUPLICATES, STORE],
    "opstore merge 'web-*' since:2027-01-01 until:2027-01-31 --name web.january",
    positional_range=(1, None),
)
