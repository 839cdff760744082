"""Importing, appending, splitting, freezing and listing, and what a failure leaves behind."""

import gzip
import random
import shutil
from pathlib import Path

import pytest

from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    list_sessions,
    read_files,
    read_report,
    read_rows,
    run_checked,
    run_command,
    run_expecting_error,
)
from tests.support.elf import Binary
from tests.support.perfdata import (
    HOST,
    SECOND,
    START,
    build_binary_recording,
    build_process_recording,
)


def import_session(name: str, sample_count: int, *options: str) -> None:
    run_checked(
        "opstore", "import", build_process_recording(sample_count).write(), "--name", name, *options
    )


def count_by_session() -> dict[str, int]:
    return {name: row["samples"] for name, row in list_sessions().items()}


def write_one_hertz_recording(seconds: int) -> Path:
    recording = build_process_recording(0)
    for second in range(seconds):
        recording.add_sample(10, 0x10010, time=START + (1 + second) * SECOND)
    return recording.write()


def build_corrupt_recording() -> bytes:
    recording = build_process_recording(50)
    recording.records[20] = b"\xff" * 6 + b"\x03\x00" + b"\x81" * 48
    return recording.encode_file()


BAD_FILES = {
    "empty": b"",
    "text": b"Dear reader,\nthis is no profile.\n",
    "noise": random.Random(1).randbytes(5000),
    "magic-alone": b"PERFILE2",
    "half-a-header": build_process_recording(5).encode_file()[:60],
    "noise-after-magic": b"PERFILE2" + random.Random(2).randbytes(5000),
    "junk-in-the-middle": build_corrupt_recording(),
    "half-a-gzip": gzip.compress(build_process_recording(500).encode_file())[:600],
}


@pytest.mark.parametrize("options", [["--name", "new"], ["--name", "old", "--append"]])
@pytest.mark.parametrize("kind", [*BAD_FILES, "missing"])
def test_bad_file_gets_one_line_and_changes_nothing(kind, options, store):
    import_session("old", 5)
    before = read_files(store)
    if kind in BAD_FILES:
        Path("bad.data").write_bytes(BAD_FILES[kind])
    [line] = run_expecting_error("opstore", "import", "bad.data", *options).splitlines()
    assert "bad.data" in line
    assert read_files(store) == before


def test_invalid_file_rolls_back_the_preceding_file(store):
    import_session("old", 5)
    before = read_files(store)
    Path("bad.data").write_bytes(BAD_FILES["junk-in-the-middle"])
    run_expecting_error("opstore", "import", "perf.data", "bad.data", "--name", "old", "--append")
    assert read_files(store) == before


def test_corrupt_recordings_are_read_or_rejected_in_one_line():
    rng, original = random.Random(3), build_process_recording(10).encode_file()
    for _ in range(100):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path("perf.data").write_bytes(data)
        result = run_command("optime", "perf.data")
        assert result.status == 0 or (result.status, result.err.count("\n")) == (1, 1)


def test_existing_session_is_not_overwritten(imported):
    imported("mine", build_process_recording(5).write())
    assert "mine" in run_expecting_error(
        "opstore", "import", build_process_recording(7).write(), "--name", "mine"
    )
    assert count_by_session() == {"mine": 5}


def test_name_cannot_escape_the_store(store):
    result = run_command(
        "opstore", "import", build_process_recording(5).write(), "--name", "../outside"
    )
    assert result.status in (1, 2)
    assert not list(store.parent.glob("outside*"))


def test_unnamed_sessions_are_numbered_after_their_program():
    for sample_count in (1, 2, 3):
        run_checked("opstore", "import", build_process_recording(sample_count).write())
    assert count_by_session() == {"app-1": 1, "app-2": 2, "app-3": 3}


def test_append_adds_to_a_live_session():
    import_session("s", 5)
    run_checked(
        "opstore",
        "import",
        build_process_recording(2, "/opt/other").write(),
        "--name",
        "s",
        "--append",
    )
    import_session("s", 7, "--append")
    assert count_by_image() == count_by_image("pid:10") == {"/opt/app": 12, "/opt/other": 2}
    assert count_by_session() == {"s": 14}


def test_frozen_session_rejects_an_append():
    import_session("s", 5)
    run_checked("opstore", "freeze", "s")
    assert "frozen" in run_expecting_error(
        "opstore", "import", "perf.data", "--name", "s", "--append"
    )
    assert count_by_session() == {"s": 5}


@pytest.mark.parametrize("span", ["2.5,6.5", "5003.5,5007.5"], ids=["relative", "absolute"])
def test_time_option_imports_only_its_range(span):
    run_checked("opstore", "import", write_one_hertz_recording(10), "--time", span)
    assert count_by_image() == {"/opt/app": 4}


def test_empty_time_range_is_an_error():
    assert "--time" in run_expecting_error(
        "opstore", "import", write_one_hertz_recording(10), "--time", "20,30"
    )


def test_epochs_are_sessions_that_add_up_to_the_recording():
    run_checked(
        "opstore", "import", write_one_hertz_recording(25), "--name", "day", "--epoch-every", "10s"
    )
    assert count_by_session() == {"day-0001": 10, "day-0002": 10, "day-0003": 5}
    assert count_by_image("session:day-*") == {"/opt/app": 25}


def test_freeze_replaces_the_live_session_by_one_file(store):
    import_session("s", 5)
    assert (store / "s.oplive").is_dir()
    assert list_sessions()["s"]["state"] == "live"
    run_checked("opstore", "freeze", "s")
    assert not (store / "s.oplive").exists()
    assert list_sessions()["s"]["state"] == "frozen"
    assert list_sessions()["s"]["size"] == (store / "s.opsnap").stat().st_size


def test_snapshot_needs_neither_store_nor_binary(project, store):
    binary = Binary(project / "app", ["work"]).write()
    run_checked(
        "opstore", "import", build_binary_recording(binary, {"work": 4}).write(), "--name", "s"
    )
    run_checked("opstore", "freeze", "s", "-o", "copy.opsnap")
    shutil.rmtree(store)
    binary.path.unlink()
    assert count_by_symbol("copy.opsnap") == {"work": 4}
    import_session("other", 1)
    shutil.copy("copy.opsnap", store / "arrived.opsnap")
    assert count_by_symbol("session:arrived") == {"work": 4}


def test_freeze_overwrites_no_file():
    import_session("s", 5)
    Path("precious").write_text("mine")
    assert "precious" in run_expecting_error("opstore", "freeze", "s", "-o", "precious")
    assert Path("precious").read_text() == "mine"


def test_damaged_snapshot_never_gives_other_numbers(store):
    import_session("s", 5)
    run_checked("opstore", "freeze", "s")
    original, copy = (store / "s.opsnap").read_bytes(), Path("copy.opsnap")
    copy.write_bytes(original)
    commands = [("optime", copy), ("opannotate", copy, "pid:10", "-d")]
    expected_outputs = [run_checked(*command).out for command in commands]
    for offset in range(0, len(original), len(original) // 40):
        flipped = original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]
        for damaged in (flipped, original[:offset]):
            copy.write_bytes(damaged)
            for command, expected_output in zip(commands, expected_outputs, strict=True):
                result = run_command(*command)
                is_rejected = result.status == 1 and copy.name in result.err
                assert is_rejected or (result.status, result.out) == (0, expected_output)


def test_ls_describes_each_session_and_ignores_foreign_files(imported, store):
    imported("s", write_one_hertz_recording(4), "--label", "branch=main")
    (store / "notes.txt").write_text("stray")
    [row] = read_rows("opstore", "ls")
    assert (row["name"], row["samples"], row["program"], row["host"]) == ("s", 4, "app", HOST)
    assert row["duration"] == 3
    assert row["labels"] in ("branch=main", {"branch": "main"})


def test_recording_is_read_in_place_with_no_store(project, store, monkeypatch):
    monkeypatch.delenv("OPSTORE_DIR")
    assert count_by_image(build_process_recording(5).write()) == {"/opt/app": 5}
    assert [path.name for path in project.iterdir()] == ["perf.data"]
    assert not store.exists()


def test_store_is_created_in_cwd_and_found_from_subdirectories(project, monkeypatch):
    monkeypatch.delenv("OPSTORE_DIR")
    import_session("s", 5)
    assert (project / "opstore_data" / ".gitignore").is_file()
    (project / "below").mkdir()
    monkeypatch.chdir("below")
    assert read_report("optime")["sessions"] == ["s"]


def test_store_option_overrides_the_environment():
    import_session("usual", 5)
    import_session("apart", 7, "--store", "elsewhere")
    assert count_by_image() == {"/opt/app": 5}
    assert count_by_image("--store", "elsewhere") == {"/opt/app": 7}
