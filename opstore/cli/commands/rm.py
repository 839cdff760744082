"""Remove sessions, by name or glob. `opstore gc` then frees the binaries that only they needed."""

from opstore.cli.options import STORE
from opstore.cli.output import print_diagnostic
from opstore.cli.parser import Arguments, Command
from opstore.maintenance.edit import remove_session
from opstore.query.patterns import match_patterns
from opstore.store.directory import Store
from opstore.store.writer import StoreWriter


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    store = Store(args.store)
    names = sorted(match_patterns("session", args.positionals, set(store.list_names())))
    with StoreWriter(store) as writer:
        for name in names:
            remove_session(writer, name)
            print_diagnostic(f"removed {name}")


COMMAND = Command(
    run_command, "NAME ...", [STORE], "opstore rm before 'scratch-*'", positional_range=(1, None)
)
