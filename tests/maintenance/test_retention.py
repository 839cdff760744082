"""Which sessions and blobs retention removes, and that nothing else is lost."""

import hashlib
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.maintenance.test_maintenance_commands import DAY, edit_header, read_blobs, run_verify
from tests.support.commands import (
    list_sessions,
    read_rows,
    run_checked,
    run_command,
    run_expecting_error,
)
from tests.support.elf import Binary
from tests.support.perfdata import build_binary_recording, build_process_recording
from tests.support.programs import SOURCES, capture_output
from tests.support.recorders import (
    FAULTS,
    count_touches,
    require_sampling,
    start_recorder,
    wait_until,
)

EPOCH_OPTIONS = (*FAULTS, "--name", "host", "--epoch-every", "1h")


def import_undated(name, *options):
    Path("stacks.txt").write_text("main;work 3\n")
    run_checked("opstore", "import", "stacks.txt", "--name", name, *options)


def import_dated(name, age_days, *options):
    """The recording time of a perf.data file is its modification time."""
    path = build_process_recording(5).write()
    os.utime(path, (time.time() - age_days * DAY,) * 2)
    run_checked("opstore", "import", path, "--name", name, *options)


def set_added_time(store, name, age_days):
    [path] = store.glob(f"{name}.op*")
    os.utime(path, (time.time() - age_days * DAY,) * 2)


def list_names(*selectors):
    return [row["name"] for row in read_rows("opstore", "ls", *selectors)]


@pytest.fixture
def mixed_sessions(store):
    """Undated sessions added 100 days ago and now, and one recorded 50 days ago."""
    import_undated("old")
    set_added_time(store, "old", 100)
    import_undated("new")
    import_dated("dated", 50)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--older-than", "90d"], ["dated", "new"]),
        (["--older-than", "1d"], ["new"]),
        (["--keep-last", 1], ["new"]),
        (["--keep-last", 1, "--max-size", 1], ["new"]),
    ],
)
def test_gc_dates_an_undated_session_by_when_it_was_added(mixed_sessions, options, expected):
    run_checked("opstore", "gc", *options)
    assert list_names() == expected


def test_ls_and_trend_date_an_undated_session_by_when_it_was_added(mixed_sessions):
    assert list_names() == ["old", "dated", "new"]
    assert list_names("since:1h") == ["new"]
    assert list_names("until:60d") == ["old"]
    expected_date = time.strftime("%Y-%m-%d", time.localtime(time.time() - 100 * DAY))
    first, second = read_rows("opstore", "trend", "session:new,old")
    assert (first["session"], second["session"]) == ("old", "new")
    assert first["started"] == list_sessions()["old"]["started"]
    assert first["started"].startswith(expected_date)


def test_only_adding_samples_changes_the_date(store):
    for name in ("edited", "appended"):
        import_undated(name)
        set_added_time(store, name, 100)
    expected = list_sessions()["edited"]["started"]
    for command in ["label a=b", "symbolize", "verify", "freeze", "label c=d", "symbolize"]:
        verb, *arguments = command.split()
        run_checked("opstore", verb, "edited", *arguments)
        assert list_sessions()["edited"]["started"] == expected, command
    run_checked("opstore", "rename", "edited", "renamed")
    assert list_sessions()["renamed"]["started"] == expected
    import_undated("appended", "--append")
    assert list_names("since:1h") == ["appended"]


def test_old_recording_does_not_expire_undated_samples_in_its_session():
    import_dated("dated", 100)
    import_undated("undated")
    run_checked("opstore", "merge", "dated", "undated", "--name", "merged")
    run_checked("opstore", "merge", "merged", "--name", "merged-again")
    run_checked("opstore", "merge", "dated", "--name", "merged-dated")
    import_dated("appended", 100)
    import_undated("appended", "--append")
    import_dated("appended", 100, "--append", "--allow-duplicates")
    run_checked("opstore", "freeze", "appended", "-o", "copy.opsnap")
    run_checked("opstore", "import", "copy.opsnap")
    run_checked("opstore", "gc", "--older-than", "90d")
    assert set(list_sessions()) == {"undated", "merged", "merged-again", "appended", "copy"}


def test_appended_snapshot_does_not_relabel_the_session():
    import_undated("staging", "--label", "env=staging")
    run_checked("opstore", "freeze", "staging", "-o", "staging.opsnap")
    import_undated("prod", "--label", "env=prod")
    run_checked("opstore", "import", "staging.opsnap", "--name", "prod", "--append")
    run_checked("opstore", "gc", "label:env=staging", "--keep-last", 0)
    assert list_names() == ["prod"]


@pytest.mark.parametrize("period", ["2", "0.5", "1e3"])
def test_retention_period_needs_a_unit(period):
    import_dated("dated", 1)
    assert "needs a unit" in run_expecting_error("opstore", "gc", "--older-than", period, status=2)
    arguments = ("--epoch-every", "1h", "--keep", period, "--", "true")
    assert "needs a unit" in run_expecting_error("opstore", "record", *arguments, status=2)
    assert list_names() == ["dated"]


@pytest.mark.parametrize("options", [["--older-than", "1d"], ["--max-size", 1]])
def test_gc_skips_a_damaged_session_and_frees_no_blob(options, project, store):
    for name in ("damaged", "expired"):
        binary = Binary(project / name, [name]).write()
        run_checked(
            "opstore", "import", build_binary_recording(binary, {name: 2}).write(), "--name", name
        )
        run_checked("opstore", "freeze", name)
        edit_header(
            store / f"{name}.opsnap", lambda metadata, _: metadata.update(started=1, ended=1)
        )
    expected_blobs = read_blobs(store)
    os.truncate(store / "damaged.opsnap", 100)
    result = run_command("opstore", "gc", *options)
    assert (result.status, result.err.count("damaged.opsnap")) == (1, 1)
    assert "expired" in result.out
    assert [path.name for path in store.glob("*.opsnap")] == ["damaged.opsnap"]
    assert (read_blobs(store), len(expected_blobs)) == (expected_blobs, 2)
    assert "damaged.opsnap" in run_command("opstore", "ls", "damaged").err


def test_verify_fails_for_a_deleted_blob_but_not_for_one_never_imported(imported, project, store):
    binary = Binary(project / "app", ["work"]).write()
    imported("local", build_binary_recording(binary, {"work": 2}).write())
    run_checked("opstore", "merge", "local", "--name", "merged")
    run_checked("opstore", "freeze", "merged", "-o", "shared.opsnap")
    run_checked("opstore", "archive", "merged", "-o", "partial.tar.zst", "--no-binaries")
    assert run_verify()[0] == 0
    (store / "kept" / hashlib.sha256(binary.path.read_bytes()).hexdigest()).unlink()
    run_checked("opstore", "import", "shared.opsnap")
    run_checked("opstore", "import", "partial.tar.zst", "--name", "unpacked")
    run_checked("opstore", "merge", "shared.opsnap", "--name", "external")
    status, table = run_verify()
    assert status == 1
    assert {row["name"] for row in table if row["status"] != "ok"} == {"local", "merged"}
    assert all(str(binary.path) in row["detail"] for row in table)
    run_checked("opstore", "symbolize", "local")
    assert run_verify()[0] == 0


@pytest.fixture
def local_program(project):
    """Return pages.c, built from a copy in the project so that its source is kept."""
    require_sampling()
    shutil.copy(SOURCES / "pages.c", project)
    capture_output("gcc", "-g", "-O1", "-pthread", project / "pages.c", "-o", project / "pages")
    return project / "pages"


@pytest.mark.parametrize("binary_is_shared", [False, True])
def test_gc_during_recording_preserves_the_recorded_source(binary_is_shared, local_program, store):
    source = Path("pages.c").read_bytes()
    if binary_is_shared:
        Path("empty").mkdir()
        arguments = ("--name", "other", "--source-root", "empty", "--", local_program, "touch", 5)
        with start_recorder(*FAULTS, *arguments) as process:
            assert process.finish() == 0
    steps = ("touch", 10, "pause", "touch", 20)
    with start_recorder(*EPOCH_OPTIONS, "--", local_program, *steps) as process:
        process.read_line()
        run_checked("opstore", "rm", run_checked("opstore", "epoch").out.strip())
        run_checked("opstore", "gc")
        Path("pages.c").write_text("edited\n")
        process.resume()
        assert process.finish() == 0
    run_checked("opstore", "gc")
    assert count_touches("host-0002") == 20
    assert {source, local_program.read_bytes()} <= read_blobs(store)
    assert run_verify()[0] == 0
    (store / "kept" / hashlib.sha256(source).hexdigest()).unlink()
    assert "pages.c" in run_command("opstore", "verify").err


def test_recorder_prints_each_removal_and_skips_a_damaged_session(local_program, store):
    steps = ("touch", 10, "pause") * 2
    arguments = (*EPOCH_OPTIONS, "--keep", "1ms", "--", local_program, *steps, "touch", 5)
    with start_recorder(*arguments) as process:
        wait_until(lambda: count_touches("host-0001") == 10)
        (store / "host-0000.opsnap").write_text("damaged")
        for _ in range(2):
            process.read_line()
            run_checked("opstore", "epoch")
            process.resume()
        assert process.finish() == 0
    assert {path.stem for path in store.glob("*.opsnap")} == {"host-0000", "host-0003"}
    for expected in ("removed host-0001\n", "removed host-0002\n", "host-0000.opsnap is damaged"):
        assert process.stderr_text.count(expected) == 1
