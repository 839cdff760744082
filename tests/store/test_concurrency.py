"""Several processes, and several users, at one store."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from opstore.store.directory import Store
from opstore.store.file_readers import ReadScope
from tests.support.children import NOBODY, Child, become_nobody, scale_iterations
from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    list_sessions,
    read_files,
    run_checked,
    run_expecting_error,
)
from tests.support.elf import Binary
from tests.support.perfdata import KERNEL_TEXT, build_binary_recording

COUNTS = {"parse": 7, "emit": 3}


def write_recording(directory: Path) -> Path:
    return build_binary_recording(Binary(directory / "app", list(COUNTS)).write(), COUNTS).write()


def append_recording(recording_path: Path, repeat_count: int = 1) -> None:
    for _ in range(repeat_count):
        run_checked(
            "opstore", "import", recording_path, "--name", "s", "--append", "--allow-duplicates"
        )


def scale_counts(factor: int) -> dict[str, int]:
    return {name: count * factor for name, count in COUNTS.items()}


@pytest.fixture
def shared_directory(monkeypatch) -> Iterator[Path]:
    """A working directory that another user can reach, as pytest's own are not."""
    with tempfile.TemporaryDirectory() as path, monkeypatch.context() as patch:
        os.chmod(path, 0o755)
        patch.chdir(path)
        patch.setenv("OPSTORE_DIR", f"{path}/store")
        yield Path(path)


def test_reports_during_appends_see_consistent_states(project):
    recording_path, append_count = write_recording(project), scale_iterations(30, 500)
    Child(lambda: append_recording(recording_path)).wait_result()
    writer = Child(lambda: append_recording(recording_path, append_count))
    append_counts = [1]
    while not os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        for options in ([], ["-d"], ["pid:10"]):
            actual = count_by_symbol("s", *options)
            append_counts.append(actual["emit"] // COUNTS["emit"])
            assert actual == scale_counts(append_counts[-1])
    assert writer.wait_result() is None
    assert append_counts == sorted(append_counts)
    assert count_by_symbol("s") == scale_counts(append_count + 1)


def test_open_reader_keeps_its_state_and_does_not_block_the_writer(project, store):
    recording_path = write_recording(project)
    append_recording(recording_path)
    read_descriptor, write_descriptor = os.pipe()

    def append_and_freeze() -> None:
        os.read(read_descriptor, 1)
        append_recording(recording_path, 20)
        run_checked("opstore", "freeze", "s")

    writer = Child(append_and_freeze)
    with ReadScope():
        session = Store(store).open_session("s")
        os.write(write_descriptor, b".")
        assert writer.wait_result() is None
        assert [
            int(segment.read_block().rows.samples.sum()) for segment in session.open_segments()
        ] == [10]
    os.close(read_descriptor)
    os.close(write_descriptor)
    assert count_by_symbol("s") == scale_counts(21)


def test_concurrent_imports_into_a_new_store_get_distinct_names(project):
    recording_path = write_recording(project)
    children = [
        Child(lambda: run_checked("opstore", "import", recording_path).status) for _ in range(8)
    ]
    assert [child.wait_result() for child in children] == [0] * 8
    assert {name: count_by_symbol(name) for name in list_sessions()} == {
        f"app-{number}": COUNTS for number in range(1, 9)
    }


def test_concurrent_appends_all_count(project):
    recording_path = write_recording(project)
    children = [Child(lambda: append_recording(recording_path, 5)) for _ in range(4)]
    assert [child.wait_result() for child in children] == [None] * 4
    assert count_by_symbol("s") == scale_counts(20)


def test_read_only_store_is_read_and_left_as_it_is(imported, shared_directory):
    imported("s", recording_path := write_recording(shared_directory))
    for path in [shared_directory / "store", *(shared_directory / "store").rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = read_files(shared_directory / "store")
    assert count_by_symbol("s", "pid:10") == COUNTS

    def run_commands() -> tuple:
        become_nobody()
        run_checked("opstore", "verify")
        return (
            count_by_symbol("s"),
            count_by_symbol("s", "pid:10"),
            run_expecting_error("opstore", "import", recording_path),
        )

    stored, filtered, message = Child(run_commands).wait_result()
    assert stored == filtered == COUNTS
    assert "Permission denied" in message
    assert read_files(shared_directory / "store") == before


def test_store_is_private_whatever_the_umask(imported, project, store):
    def create_store() -> None:
        os.umask(0)
        imported("s", write_recording(project))

    assert Child(create_store).wait_result() is None
    paths = [store, *store.rglob("*")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act for another user")
@pytest.mark.parametrize("store_path", ["store", "new/parent/store"])
def test_user_who_ran_sudo_owns_the_session_and_its_kernel_names(
    store_path, imported, shared_directory, monkeypatch
):
    monkeypatch.setenv("SUDO_UID", str(NOBODY))
    monkeypatch.setenv("SUDO_GID", str(NOBODY))
    monkeypatch.setenv("OPSTORE_DIR", str(store := shared_directory / store_path))
    profile = build_binary_recording(Binary(shared_directory / "app", list(COUNTS)).write(), COUNTS)
    profile.map_kernel()
    profile.add_sample(10, KERNEL_TEXT + 0x110, count=4)
    symbols = {0: "_text", 0x100: "schedule", 1 << 24: "_etext"}
    lines = [f"{KERNEL_TEXT + offset:x} T {name}\n" for offset, name in symbols.items()]
    (private := shared_directory / "private").mkdir(0o700)
    (private / "kallsyms").write_text("".join(lines))

    def import_as_root() -> None:
        os.umask(0o077)
        imported("s", profile.write(), "--kallsyms", private / "kallsyms")

    assert Child(import_as_root).wait_result() is None
    shutil.rmtree(private)
    assert {path.stat().st_uid for path in [store, *store.rglob("*")]} == {NOBODY}

    def report_as_user() -> tuple:
        become_nobody()
        actual = count_by_symbol("s"), count_by_image("s")["[kernel]"]
        run_checked("opstore", "rm", "s")
        return actual

    assert Child(report_as_user).wait_result() == (COUNTS | {"schedule": 4}, 4)
