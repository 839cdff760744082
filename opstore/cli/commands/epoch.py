"""Have a running recorder freeze its current slice and begin the next.

The frozen slice gets the labels. A bare LABEL means epoch=LABEL.
"""

from opstore.cli.options import STORE, parse_key_value
from opstore.cli.output import print_diagnostic
from opstore.cli.parser import Arguments, Command, Option
from opstore.recorder.control import request_epoch
from opstore.store.directory import Store


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    labels = dict(
        parse_key_value(argument if "=" in argument else f"epoch={argument}")
        for argument in args.positionals
    )
    if name := request_epoch(Store(args.store), args.name, labels):
        print(name)
    else:
        print_diagnostic("the slice had no samples, so there was nothing to freeze")


COMMAND = Command(
    run_command,
    "[LABEL|KEY=VALUE ...]",
    [Option("name", "the recorder's name, if several are running", "NAME"), STORE],
    "opstore epoch warm-up",
)
