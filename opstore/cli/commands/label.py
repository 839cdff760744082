"""Set or remove a session's labels. gc never removes a session that is labelled `pinned`."""

from opstore.cli.options import STORE, parse_key_value
from opstore.cli.parser import Arguments, Command, Option
from opstore.errors import UsageError
from opstore.maintenance.edit import relabel_session
from opstore.query.patterns import match_patterns
from opstore.store.directory import Store
from opstore.store.writer import StoreWriter


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    store = Store(args.store)
    added = dict(
        parse_key_value(argument if "=" in argument else f"{argument}=yes")
        for argument in args.positionals[1:]
    )
    if not added and not args.remove:
        raise UsageError("give KEY=VALUE or --remove KEY; `opstore ls` shows labels")
    names = sorted(match_patterns("session", args.positionals[:1], store.list_names()))
    with StoreWriter(store) as writer:
        for name in names:
            relabel_session(writer, name, added, args.remove)


COMMAND = Command(
    run_command,
    "NAME [KEY=VALUE ...]",
    [Option("remove", "remove this label", "KEY", repeats=True), STORE],
    "opstore label before release=2.1 pinned",
    positional_range=(1, None),
)
