"""Runs code in forked children, which start at once and may crash, hang or be killed."""

import importlib
import mmap
import os
import pickle
import pkgutil
import resource
import signal
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import opstore
from tests.support.commands import Result

CASE_TIMEOUT_SECONDS = 20
SPARE_MEMORY = 1 << 30
NOBODY = 65534


def scale_iterations(short: int, long: int) -> int:
    return long if os.environ.get("OPSTORE_LONG_TESTS") == "1" else short


@cache
def _load_commands() -> None:
    """Import what the commands would, so that each child goes straight to its work."""
    for module in pkgutil.walk_packages(opstore.__path__, "opstore."):
        if not module.name.startswith(("opstore.__main__", "opstore.export.")):
            importlib.import_module(module.name)


class Child:
    def __init__(self, task: Callable[[], object]) -> None:
        _load_commands()
        self._outcome = tempfile.TemporaryFile()  # noqa: SIM115
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if not self.pid:
            try:
                for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGALRM):
                    signal.signal(number, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.alarm(3 * CASE_TIMEOUT_SECONDS)
                try:
                    outcome = task(), ""
                except BaseException:
                    outcome = None, traceback.format_exc()
                self._outcome.write(pickle.dumps(outcome))
                self._outcome.flush()
            finally:
                os._exit(0)

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def wait_result(self) -> object:
        """Return what the work returned, or the signal that ended it."""
        status = os.waitpid(self.pid, 0)[1]
        with self._outcome as file:
            if os.WIFSIGNALED(status):
                return signal.Signals(os.WTERMSIG(status))
            file.seek(0)
            value, failure = pickle.load(file)
        assert not failure, failure
        return value


def _cap_memory() -> None:
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY,) * 2)


def assert_no_faults(check: Callable[[int], object], seeds: Iterable[int]) -> None:
    """Run a check on each seed, under caps on memory and time. Describe each distinct failure."""
    current = mmap.mmap(-1, 8)

    def check_all() -> str:
        _cap_memory()
        actual = {}
        for seed in seeds:
            current[:] = seed.to_bytes(8, "little")
            signal.alarm(CASE_TIMEOUT_SECONDS)
            try:
                check(seed)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                project_frames = [
                    frame for frame in frames if "/opstore/" in frame.filename
                ] or frames
                location = " > ".join(
                    f"{Path(f.filename).name}:{f.lineno}" for f in project_frames[-3:]
                )
                actual.setdefault(location, f"seed {seed}: {location}: {repr(error)[:300]}")
        return "\n".join(actual.values())

    outcome = Child(check_all).wait_result()
    if isinstance(outcome, signal.Signals):
        outcome = f"seed {int.from_bytes(current, 'little')}: {outcome.name}"
    if outcome:
        raise AssertionError(f"these seeds fail:\n{outcome}")


def assert_answer_or_one_line(result: Result) -> None:
    if result.status:
        assert result.status == 1, result.err
        assert len(result.err.splitlines()) == 1, result.err
        assert "not enough memory" not in result.err


def become_nobody() -> None:
    """Give up root, for good. Call it in a child."""
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
