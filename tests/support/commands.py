"""Runs the commands: in this process for speed, or installed, on a pipe or a terminal."""

import fcntl
import io
import json
import os
import pty
import re
import struct
import subprocess
import termios
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from opstore.cli.main import main
from tests.support.machine import SCRIPTS

_ESCAPE_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass
class Result:
    status: int
    out: str
    err: str


def raise_bug(error: Exception, _is_verbose: bool) -> str:
    raise error


def run_command(program: str, *arguments: object) -> Result:
    """Run a command in this process. A bug fails the test, whatever status it expects."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", "surrogateescape") for _ in range(2))
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        patch("opstore.cli.main._describe_bug", raise_bug),
    ):
        try:
            status = main(program, [str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Result(status, *(os.fsdecode(stream.detach().getvalue()) for stream in (out, err)))


def run_checked(program: str, *arguments: object) -> Result:
    result = run_command(program, *arguments)
    assert result.status == 0, result.err
    return result


def run_expecting_error(program: str, *arguments: object, status: int = 1) -> str:
    """Return the message of a command that has to fail."""
    result = run_command(program, *arguments)
    assert (result.status, result.out) == (status, ""), result.err
    return result.err


def read_report(program: str, *arguments: object) -> dict:
    return json.loads(run_checked(program, *arguments, "--format", "json").out)


def read_rows(program: str, *arguments: object) -> list[dict]:
    return read_report(program, *arguments)["rows"]


def sum_by_key(table: list[dict], *keys: str, of: str = "samples") -> dict:
    """Add up one column by one key, or by a tuple of several."""
    sums = Counter()
    for row in table:
        sums[row[keys[0]] if len(keys) == 1 else tuple(row[key] for key in keys)] += row[of]
    return dict(sums)


def count_by_image(*arguments: object) -> dict[str, int]:
    return sum_by_key(read_rows("optime", *arguments), "image")


def count_by_symbol(*arguments: object) -> dict[str, int]:
    return sum_by_key(read_rows("opannotate", *arguments), "symbol")


def list_sessions() -> dict[str, dict]:
    return {row["name"]: row for row in read_rows("opstore", "ls")}


def read_info(name: str) -> dict:
    return {row["field"]: row["value"] for row in read_rows("opstore", "info", name)}


def read_files(directory: Path) -> dict[Path, bytes]:
    """Lock files are left out, since LMDB's readers write to them."""
    paths = (path for path in directory.rglob("*") if path.is_file() and "lock" not in path.name)
    return {path: path.read_bytes() for path in paths}


def build_command_line(program: str, *arguments: object) -> list[str]:
    return [str(SCRIPTS / program), *map(str, arguments)]


def run_installed(program: str, *arguments: object, stdin: bytes = b"") -> Result:
    completed = subprocess.run(
        build_command_line(program, *arguments), input=stdin, capture_output=True
    )
    assert b"internal error" not in completed.stderr, completed.stderr
    return Result(
        completed.returncode, os.fsdecode(completed.stdout), os.fsdecode(completed.stderr)
    )


def run_on_terminal(program: str, *arguments: object, columns: int = 100, lines: int = 24) -> str:
    """Return all that the installed command writes to a terminal of that size."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
    with subprocess.Popen(
        build_command_line(program, *arguments),
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm-256color", "LC_ALL": "C.UTF-8"},
    ) as process:
        os.close(terminal)
        output = b""
        try:
            while data := os.read(screen, 1 << 16):
                output += data
        except OSError:  # Linux reports the closing of the other end as EIO.
            pass
    os.close(screen)
    assert process.returncode == 0, output
    return output.decode().replace("\r\n", "\n")


def strip_colour(text: str) -> str:
    return _ESCAPE_CODE.sub("", text)
