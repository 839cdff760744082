"""List the events that record takes, and whether each can be sampled here."""

from opstore.cli.options import FORMAT
from opstore.cli.output import print_table
from opstore.cli.parser import Arguments, Command
from opstore.recorder.event_list import list_events


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    print_table(list_events(*args.positionals), args)


COMMAND = Command(
    run_command, "[GLOB]", [FORMAT], "opstore events '*cache*'", positional_range=(0, 1)
)
