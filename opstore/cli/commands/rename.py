"""Rename a session."""

from opstore.cli.options import STORE
from opstore.cli.parser import Arguments, Command
from opstore.errors import NoMatchError
from opstore.maintenance.edit import rename_session
from opstore.store.directory import Store
from opstore.store.writer import StoreWriter


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    store, (old, new) = Store(args.store), args.positionals
    if old not in store:
        raise NoMatchError.from_candidates("session", old, store.list_names())
    with StoreWriter(store) as writer:
        rename_session(writer, old, new)


COMMAND = Command(
    run_command, "OLD NEW", [STORE], "opstore rename app-1 before", positional_range=(2, 2)
)
