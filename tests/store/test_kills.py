"""After a kill or a full disk, each session is entirely old or new, and the next command works."""

import errno
import itertools
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from tests.support.children import Child, scale_iterations
from tests.support.commands import Result, list_sessions, run_checked, run_command
from tests.support.profiles import build_random_recording

COMMANDS = {
    "import": ("import", "new.data", "--name", "new"),
    "append": ("import", "new.data", "--name", "live", "--append"),
    "freeze": ("freeze", "live"),
    "merge": ("merge", "session:live,cold", "--name", "both"),
    "rename": ("rename", "live", "moved"),
    "gc": ("gc", "--keep-last", "1"),
}
_DISK_BYTES = 4 << 20
_PAGE_SIZE = 4096
_AUDITED_EVENTS = {"os.mkdir", "os.rename", "os.remove", "os.truncate", "os.utime", "exit"}


def read_store_state() -> dict[str, tuple]:
    """Read every session, by its totals and by its counts."""
    return {
        name: (
            row["state"],
            *(
                run_checked(*command, f"session:{name}", "--format", "csv").out
                for command in (["optime"], ["opannotate", "-d"])
            ),
        )
        for name, row in list_sessions().items()
    }


class CrashScenario:
    """A restorable store, with its states before and after an uninterrupted command."""

    def __init__(self, store: Path, action: str) -> None:
        self.store, self.command = store, COMMANDS[action]
        project = Path.cwd()
        run_checked(
            "opstore", "import", build_random_recording(project, seed=1).write(), "--name", "cold"
        )
        run_checked("opstore", "freeze", "cold")
        # One more append makes eight segments, which are then compacted.
        for _ in range(7):
            run_checked(
                "opstore",
                "import",
                build_random_recording(project, seed=2).write(),
                "--name",
                "live",
                "--append",
                "--allow-duplicates",
            )
        run_checked(
            "opstore", "import", build_random_recording(project, seed=3).write(), "--name", "last"
        )
        build_random_recording(project, 400, seed=4).write("new.data")
        self._backup_path = shutil.copytree(store, project / "saved")
        self.old = Child(read_store_state).wait_result()
        self.seconds = Child(self._time_command).wait_result()
        self.new = Child(read_store_state).wait_result()
        self._blob_hashes = set(os.listdir(store / "kept"))
        assert self.old != self.new

    def _time_command(self) -> float:
        start = time.perf_counter()
        run_checked("opstore", *self.command)
        return time.perf_counter() - start

    def restore_store(self) -> None:
        shutil.rmtree(self.store)
        shutil.copytree(self._backup_path, self.store)

    def check_recovery(self) -> str:
        """Return the store's state, and assert that rerunning the command completes it."""
        actual = read_store_state()
        for name in {*self.old, *self.new, *actual}:
            assert actual.get(name) in (self.old.get(name), self.new.get(name)), name
        # Only gc changes several sessions, one after another.
        assert actual in (self.old, self.new) or self.command[0] == "gc"
        run_checked("opstore", "verify")
        if actual != self.new:
            run_checked("opstore", *self.command)
            assert read_store_state() == self.new
        run_checked("opstore", "gc")
        assert os.listdir(self.store / "tmp") == []
        assert set(os.listdir(self.store / "kept")) == self._blob_hashes
        files = set(os.listdir(self.store)) - {".gitignore", "cache", "kept", "lock", "tmp"}
        assert sorted(name.rpartition(".")[0] for name in files) == sorted(self.new)
        return "new" if actual == self.new else "old" if actual == self.old else "some removed"


@pytest.mark.parametrize("action", COMMANDS)
def test_kill_leaves_each_session_old_or_new(action, store):
    scenario, rng, outcomes = CrashScenario(store, action), random.Random(action), Counter()
    max_delay = scenario.seconds
    while outcomes.total() < scale_iterations(3, 167):
        scenario.restore_store()
        child = Child(lambda: run_checked("opstore", *scenario.command))
        # Files are renamed at the end of a command, so more kills are aimed there.
        time.sleep(max_delay * rng.random() ** 0.5)
        child.kill()
        was_killed = child.wait_result() == signal.SIGKILL
        max_delay *= 1.02 if was_killed else 0.9
        if was_killed:
            outcomes[Child(scenario.check_recovery).wait_result()] += 1
    print(action, dict(outcomes))


@pytest.mark.parametrize("action", COMMANDS)
def test_kill_at_each_file_operation_sees_both_states(action, store):
    """Random kills can all miss the commit, so this one steps through the audited operations."""
    scenario, outcomes = CrashScenario(store, action), Counter()

    def run_until_killed(operation_index: float) -> int:
        counter = itertools.count()

        def kill_when_due(event: str = "exit", _arguments: tuple = ()) -> None:
            if event in _AUDITED_EVENTS and next(counter) == operation_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_when_due)
        run_checked("opstore", *scenario.command)
        kill_when_due()
        return next(counter)

    scenario.restore_store()
    operation_count = Child(lambda: run_until_killed(math.inf)).wait_result()
    step = scale_iterations(max(operation_count // 4, 1), 1)
    for index in sorted({*range(0, operation_count, step), operation_count - 1}):
        scenario.restore_store()
        assert Child(partial(run_until_killed, index)).wait_result() == signal.SIGKILL
        outcomes[Child(scenario.check_recovery).wait_result()] += 1
    assert outcomes["old"] and outcomes["new"], outcomes


def test_gc_drops_a_live_session_only_for_its_own_snapshot(project, store):
    for name in ("own", "other"):
        run_checked("opstore", "import", build_random_recording(project).write(), "--name", name)
    shutil.copytree(store / "own.oplive", "left")
    run_checked("opstore", "freeze", "own", "-o", store / "other.opsnap")
    shutil.move("left", store / "own.oplive")
    run_checked("opstore", "label", "other", "seen=yes")
    run_checked("opstore", "gc")
    assert [path.name for path in store.glob("*.oplive")] == ["other.oplive"]


def mount_small_disk(directory: Path) -> bool:
    """Give this process a mount namespace of its own with a small tmpfs, if it is permitted."""
    try:
        os.unshare(os.CLONE_NEWNS)
    except PermissionError:
        return False
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    directory.mkdir()
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={_DISK_BYTES}", "tmpfs", directory], check=True
    )
    return True


def fill_disk(path: Path, free_bytes: int) -> None:
    with path.open("wb", buffering=0) as file:
        with suppress(OSError):
            while file.write(bytes(_DISK_BYTES)):
                pass
        file.truncate(file.tell() - free_bytes)


@pytest.mark.parametrize("action", COMMANDS)
def test_full_disk_is_named_and_leaves_each_session_old_or_new(action, tmp_path):
    def run_in_namespace() -> bool:
        signal.alarm(0)  # Each step has a timeout of its own.
        disk = tmp_path / "disk"
        if is_mounted := mount_small_disk(disk):
            os.environ["OPSTORE_DIR"] = str(disk / "store")
        check_full_disk(action, Path(os.environ["OPSTORE_DIR"]), disk if is_mounted else None)
        return True

    assert Child(run_in_namespace).wait_result() is True


def check_full_disk(action: str, store: Path, small_disk: Path | None) -> None:
    """Where nothing can be mounted, a limit on the size of files stands in for the disk."""
    scenario, outcomes = CrashScenario(store, action), Counter()

    def run_with_free_space(free_bytes: int) -> Result:
        if small_disk:
            fill_disk(small_disk / "filler", free_bytes)
            return run_command("opstore", *scenario.command)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, limits[1]))
        try:
            return run_command("opstore", *scenario.command)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    for page_count in range(0, 40, scale_iterations(8, 1)):
        scenario.restore_store()
        result = Child(
            lambda page_count=page_count: run_with_free_space(page_count * _PAGE_SIZE)
        ).wait_result()
        assert isinstance(result, Result), (page_count, result)
        if small_disk:
            # Sessions have to be readable while the disk is still full.
            assert Child(read_store_state).wait_result() in (scenario.old, scenario.new)
            (small_disk / "filler").unlink()
        outcome = Child(scenario.check_recovery).wait_result()
        # An append that says it failed will be run again, so it must not have counted.
        assert (result.status, outcome) in ((0, "new"), (1, "old")), (page_count, result)
        if result.status:
            [line] = result.err.splitlines()
            assert os.strerror(errno.ENOSPC if small_disk else errno.EFBIG) in line
        outcomes[outcome] += 1
    print(action, dict(outcomes))
    assert outcomes["old"] or action in ("rename", "gc")
