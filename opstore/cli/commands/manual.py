"""Write a manual page for each command."""

import os
import re
from argparse import ArgumentParser

from argparse_manpage.manpage import Manpage

from opstore.cli.help import build_command_parser, build_opstore_parser
from opstore.cli.options import FORCE
from opstore.cli.output import print_diagnostic
from opstore.cli.parser import Arguments, Command
from opstore.cli.registry import SHORTCUTS
from opstore.store.files import check_overwrite, open_output_file
from opstore.version import __version__


def _format_page(parser: ArgumentParser) -> str:
    # The library would reflow the examples, under the heading COMMENTS.
    epilog, parser.epilog = str(parser.epilog), None
    epilog = epilog.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    epilog = re.sub(r"(?m)^(\w+):$", lambda match: f".SH {match[1].upper()}\n.nf", epilog)
    parser.prog = parser.prog.replace(" ", "-")
    description = {
        "project_name": "opstore",
        "version": __version__,
        "description": str(parser.description).partition("\n")[0],
        "manual_title": "opstore manual",
    }
    return f"{Manpage(parser, description)}\n{epilog}"


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    top, commands = build_opstore_parser()
    parsers = [
        top,
        *commands.values(),
        *(build_command_parser(*shortcut) for shortcut in SHORTCUTS.items()),
    ]
    paths = [
        os.path.join(args.positionals[0], f"{parser.prog.replace(' ', '-')}.1")
        for parser in parsers
    ]
    for path in paths:
        check_overwrite(path, args.force)
    os.makedirs(args.positionals[0], exist_ok=True)
    for path, parser in zip(paths, parsers, strict=True):
        with open_output_file(path, args.force) as file:
            file.write(_format_page(parser).encode())
        os.chmod(path, 0o644)
    print_diagnostic(f"wrote {len(paths)} pages to {args.positionals[0]}")


COMMAND = Command(
    run_command, "DIR", [FORCE], "opstore manual ~/.local/share/man/man1", positional_range=(1, 1)
)
