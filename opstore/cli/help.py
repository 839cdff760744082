"""The commands as argparse parsers, from which help, completion and manual pages are written."""

import argparse
from typing import Any

from opstore.cli.parser import Command
from opstore.cli.registry import COMMANDS, load_command_module, read_command_docstring

DESCRIPTION = "Stores CPU profiles as counts, and reports on them at once."
_SELECTION = """\
selection:
  NAME, FILE or IMAGE: a session, a profile read in place, or an image
  session: session-exclude: archive: label:KEY=VALUE since: until:
  image: image-exclude: event: comm: pid: tid: cpu: cgroup:
  Tags are ANDed, comma lists ORed, and names may be globs.

"""
_FIRST_STEPS = """\
example:
  opstore record -g -- ./app      # or: opstore import perf.data
  optime && opannotate

`opstore COMMAND --help` describes one command. optime and opannotate
are short for `opstore time` and `opstore annotate`.
"""


def _get_summary(name: str) -> str:
    return read_command_docstring(name).partition("\n")[0]


def format_overview() -> str:
    """Return the text of `opstore --help`."""
    lines = "".join(
        f"  {name:<12}{_get_summary(name).partition('. ')[0].rstrip('.')}\n" for name in COMMANDS
    )
    usage = "usage: opstore COMMAND [options]\n       opstore --version"
    return f"{usage}\n\n{DESCRIPTION}\n\ncommands:\n{lines}\n{_FIRST_STEPS}"


def _build_parser_settings(title: str, name: str) -> dict[str, Any]:
    command: Command = load_command_module(name).COMMAND
    examples = "".join(f"  {line}\n" for line in command.example.splitlines())
    return {
        "prog": title,
        "usage": f"{title} [options] {command.usage}",
        "description": load_command_module(name).__doc__,
        "epilog": f"{_SELECTION * ('SELECTION' in command.usage)}example:\n{examples}",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "add_help": False,
    }


def _add_options(parser: argparse.ArgumentParser, name: str) -> argparse.ArgumentParser:
    for option in load_command_module(name).COMMAND.options:
        spellings = option.spellings[: option.spellings.index(f"--{option.name}") + 1]
        text = option.help.replace("%", "%%")
        if option.value:
            parser.add_argument(
                *spellings, metavar=option.value, help=text, choices=option.choices or None
            )
        else:
            parser.add_argument(*spellings, action="store_true", help=text)
    return parser


def build_command_parser(title: str, name: str) -> argparse.ArgumentParser:
    """Return the parser of command `name`, with `title` as its program name."""
    return _add_options(argparse.ArgumentParser(**_build_parser_settings(title, name)), name)


def build_opstore_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the parser of opstore itself, and those of its commands."""
    parser = argparse.ArgumentParser(
        "opstore",
        description=DESCRIPTION,
        epilog=_FIRST_STEPS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    return parser, {
        name: _add_options(
            commands.add_parser(
                name, help=_get_summary(name), **_build_parser_settings(f"opstore {name}", name)
            ),
            name,
        )
        for name in COMMANDS
    }
