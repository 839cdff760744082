"""Finds the command, runs it, and turns failures into one line and an exit status."""

import gc
import os
import sys
lazy import traceback
lazy from collections.abc import Sequence
lazy from typing import NoReturn

from opstore.cli.registry import COMMANDS, SHORTCUTS, load_command_module
from opstore.errors import OpstoreError, UsageError, format_suggestion
lazy from opstore.cli.help import build_command_parser, format_overview
lazy from opstore.cli.parser import Arguments, Command
lazy from opstore.cli.verbose import log_verbosely
lazy from opstore.store.file_readers import ReadScope
lazy from opstore.table import escape_control_characters
lazy from opstore.version import __version__

_HELP = ("-h", "--help", "help")
# What perf and other tools call the same thing. Spelling alone would offer export for report.
_COMMANDS_BY_ALIAS = {
    "report": "annotate",
    "script": "export",
    "flamegraph": "view",
    "compare": "diff",
    "remove": "rm",
    "delete": "rm",
    "mv": "rename",
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def _build_unknown_command_error(argument: str) -> UsageError:
    if argument in _COMMANDS_BY_ALIAS:
        hint = f"Did you mean {_COMMANDS_BY_ALIAS[argument]}?"
    elif argument.startswith("-"):
        hint = (
            format_suggestion(argument, ("--help", "--version")) or "Options go after the command."
        )
    else:
        hint = format_suggestion(argument, (*COMMANDS, "help", "--version"))
    return UsageError(f"there is no command {argument}. {hint}")


def _run_command(command: Command, name: str, args: Arguments) -> int:
    if name in (
        "record",
        "browse",
        "bench",
    ):  # They run for long, and must not keep old states open.
        return command.run(args) or 0
    with ReadScope():
        return command.run(args) or 0


def _describe_bug(error: Exception, is_verbose: bool) -> str:
    if is_verbose:
        traceback.print_exception(error)
    hint = "" if is_verbose else " Run it again with --verbose for the traceback."
    return f"internal error, {type(error).__name__}: {error}. This is a bug in opstore.{hint}"


def main(program: str, argv: Sequence[str]) -> int:
    """Run `program` on `argv`, print any failure as one line, and return the exit status."""
    title, failure_status, is_verbose = program, 1, False
    try:
        if argv[:1] == ["--version"]:
            print(f"opstore {__version__}")
            return 0
        if not (name := SHORTCUTS.get(program)):
            if not argv or argv[0] in _HELP:
                if argv[1:] and argv[1] not in _HELP:
                    return main(program, [argv[1], "--help"])
                print(format_overview(), end="", file=sys.stdout if argv else sys.stderr)
                return 0 if argv else UsageError.exit_status
            name, *argv = argv
            if name not in COMMANDS:
                raise _build_unknown_command_error(name)
            title = f"{program} {name}"
        command: Command = load_command_module(name).COMMAND
        failure_status = command.failure_status
        args = command.parse_arguments(argv)
        if args.help:
            build_command_parser(title, name).print_help()
            return 0
        if is_verbose := args.verbose:
            with log_verbosely():
                status = _run_command(command, name, args)
        else:
            status = _run_command(command, name, args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OpstoreError as error:
        message, status = str(error).rstrip(), error.exit_status
        if not isinstance(error, UsageError):
            status = failure_status
        else:
            message += f"{'' if message[-1] in '.?' else '.'} See `{title} --help`."
    except OSError as error:
        message = (
            f"{error.filename}: {error.strerror}"
            if error.filename
            else error.strerror or str(error)
        )
        status = failure_status
    except MemoryError:
        message, status = "there is not enough memory", failure_status
    except Exception as error:
        status = failure_status
        if isinstance(error, ImportError) and error.name in sys.stdlib_module_names:
            message = f"this Python was built without the module {error.name}, which {title} needs"
        else:
            message = _describe_bug(error, is_verbose)
    print(f"{program}: {escape_control_characters(message)}", file=sys.stderr)
    return status


def run_process(program: str) -> NoReturn:
    """Run `program` on the arguments of this process, and exit with its status."""
    gc.set_threshold(200_000)
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        # numpy would start a thread for each core. os.environ, which children get, stays as it is.
        os.putenv("OPENBLAS_NUM_THREADS", "1")
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    status = main(program, sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:
        # The interpreter flushes again at exit, and would print the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = status or 1
    # Finalization need not search the heap for cycles.
    gc.freeze()
    sys.exit(status)


def run_opstore() -> NoReturn:
    """The entry point of `opstore`."""
    run_process("opstore")


def run_optime() -> NoReturn:
    """The entry point of `optime`."""
    run_process("optime")


def run_opannotate() -> NoReturn:
    """The entry point of `opannotate`."""
    run_process("opannotate")
