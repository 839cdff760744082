"""The commands by name. Each is a module of `opstore.cli.commands`."""

from importlib import import_module
from keyword import iskeyword
lazy import ast
lazy from importlib.resources import read_text
lazy from typing import Any

COMMANDS = (
    *(
        "record",
        "import",
        "time",
        "annotate",
        "diff",
        "bench",
        "trend",
        "top",
        "browse",
        "view",
        "export",
    ),
    *("ls", "info", "freeze", "merge", "archive", "verify", "label", "rename", "rm", "gc"),
    *("symbolize", "epoch", "events", "doctor", "completion", "manual"),
)
_PACKAGE = "opstore.cli.commands"
SHORTCUTS = {"optime": "time", "opannotate": "annotate"}


def load_command_module(name: str) -> Any:
    """Import one command's module. The others would only slow it down."""
    return import_module(f"{_PACKAGE}.{_get_module_name(name)}")


def read_command_docstring(name: str) -> str:
    """Return the docstring of a command's module without importing it or its dependencies."""
    source = read_text(_PACKAGE, f"{_get_module_name(name)}.py")
    return ast.get_docstring(ast.parse(source)) or ""


def _get_module_name(name: str) -> str:
    return name + "_" * iskeyword(name)
