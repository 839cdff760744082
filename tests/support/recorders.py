"""Running recorders, and a program whose page faults are known exactly."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest

from opstore.errors import OpstoreError
from opstore.recorder.event_set import PerfEventSet
from opstore.recorder.sampling_options import SamplingOptions
from tests.support.commands import build_command_line, count_by_symbol, run_command
from tests.support.machine import require_program, skip_or_fail
from tests.support.programs import compile_program

FAULTS = ("-e", "page-faults:u", "-c", "1")
"""With these options, each page that pages.c touches is one sample."""
_TIMEOUT_SECONDS = 60


@cache
def _probe_sampling_error(system_wide: bool) -> str:
    try:
        PerfEventSet(
            SamplingOptions(["cpu-clock:u"], pids=[] if system_wide else [os.getpid()])
        ).close()
    except OpstoreError as error:
        return str(error)
    return ""


def require_sampling(system_wide: bool = False) -> None:
    """Skip or fail the test unless the kernel permits sampling."""
    if reason := _probe_sampling_error(system_wide):
        skip_or_fail(reason)


def require_root() -> None:
    """Skip or fail the test unless it runs as root."""
    if os.geteuid():
        skip_or_fail("the test requires root")


def build_unshare_command(script: str) -> list[str]:
    """Return a command line that runs `script` in a new mount namespace."""
    unshare = [require_program("unshare"), "--mount", "sh", "-ec"]
    if subprocess.run([*unshare, "mount -t tmpfs none ."], capture_output=True).returncode:
        skip_or_fail("mounting in a new namespace is not permitted")
    return [*unshare, script]


def build_pages(directory: Path, function: str = "touch") -> Path:
    """Compile pages.c in `directory`, with touch() renamed to `function`."""
    require_sampling()
    directory.mkdir(exist_ok=True)
    return compile_program("pages.c", directory, "-pthread", f"-Dtouch={function}")


def wait_until(condition: Callable[[], object]) -> None:
    """Poll `condition` until it is true, and fail after `_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {_TIMEOUT_SECONDS} s"
        time.sleep(0.02)


def count_touches(*selection: object, symbol: str = "touch") -> int:
    """Return the samples in pages.c's touch(), or 0 while there are none to select."""
    if run_command("optime", *selection).status:
        return 0
    return count_by_symbol(*selection).get(symbol, 0)


class Process(subprocess.Popen):
    """A text-mode subprocess that a test drives through its pipes."""

    def read_line(self) -> str:
        """Return the next line of stdout, stripped."""
        return self.stdout.readline().strip()

    def resume(self) -> None:
        """Send the newline that ends a `pause` step."""
        self.stdin.write("\n")
        self.stdin.flush()

    def finish(self) -> int:
        """Return the exit status, and store the remaining stderr in `stderr_text`."""
        self.stderr_text = self.communicate(timeout=_TIMEOUT_SECONDS)[1]
        assert "Traceback" not in self.stderr_text, self.stderr_text
        return self.returncode


@contextmanager
def start_process(*argv: object, **options: object) -> Iterator[Process]:
    """Start a process in a new process group, which is killed if the test leaves it running."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    arguments = [str(argument) for argument in argv]
    with Process(arguments, text=True, start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def start_recorder(
    *arguments: object, command_prefix: Sequence[object] = (), **options: object
) -> Iterator[Process]:
    """Start `opstore record` after `command_prefix`, and wait for its start message."""
    require_sampling()
    with start_process(
        *command_prefix, *build_command_line("opstore", "record", *arguments), **options
    ) as process:
        process.start_message = process.stderr.readline()
        if not process.start_message.startswith("opstore: recording "):
            process.stdin.close()
            pytest.fail(process.start_message + process.stderr.read())
        yield process


@contextmanager
def suspend_recorder(process: Process) -> Iterator[None]:
    """Keep the recorder stopped for the duration of the context."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    yield
    process.send_signal(signal.SIGCONT)


def run_recorder(*arguments: object, **options: object) -> str:
    """Record to completion, and return the stderr text."""
    with start_recorder(*arguments, **options) as process:
        stderr_text = process.start_message + process.stderr.read()
        assert process.finish() == 0, stderr_text
    assert "Traceback" not in stderr_text
    return stderr_text
