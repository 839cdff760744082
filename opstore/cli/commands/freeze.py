"""Replace a live session by a snapshot: one small file that gives the same answers."""

import os

from opstore.cli.options import FORCE, OUTPUT, STORE
from opstore.cli.output import print_diagnostic
from opstore.cli.parser import Arguments, Command
from opstore.maintenance.freeze import freeze_session
from opstore.store.directory import Store
from opstore.store.writer import StoreWriter
from opstore.units import format_size


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    store = Store(args.store)
    name = args.positionals[0] if args.positionals else store.find_latest_name()
    store.open_session(name)
    is_unchanged = not args.output and os.path.exists(store.get_frozen_path(name))
    with StoreWriter(store) as writer:
        size = freeze_session(writer, name, args.output, args.force)
    outcome = f"{name} is already frozen" if is_unchanged else f"froze {name}"
    print_diagnostic(
        f"{outcome}: {format_size(size)} in {args.output or store.get_frozen_path(name)}"
    )


COMMAND = Command(
    run_command,
    "[NAME]",
    [OUTPUT, FORCE, STORE],
    "opstore freeze before -o before.opsnap",
    positional_range=(0, 1),
)
