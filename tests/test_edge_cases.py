"""Rare cases that once gave a wrong result."""

import gzip
import shutil
import subprocess
from pathlib import Path

import pytest
import zstandard

import opstore
from opstore.errors import CorruptDataError
from opstore.maintenance.freeze import encode_session_snapshot
from opstore.store.archive_reader import Archive
from opstore.store.directory import Store
from opstore.store.locks import WHOLE_STORE, acquire_lock
from tests.support.commands import (
    build_command_line,
    count_by_image,
    count_by_symbol,
    list_sessions,
    read_rows,
    run_checked,
    run_installed,
    sum_by_key,
)
from tests.support.machine import DEMO, REPOSITORY
from tests.support.perfdata import build_process_recording
from tests.support.recorders import require_sampling


@pytest.mark.parametrize("padding", [0, 9 << 20])
def test_a_recording_and_its_copy_read_in_place_count_once(padding):
    for name, samples in (("first.data", 5), ("other.data", 7)):
        Path(name).write_bytes(build_process_recording(samples).encode_file() + bytes(padding))
    shutil.copy("first.data", "copy.data")
    assert count_by_image("first.data", "first.data") == {"/opt/app": 5}
    assert count_by_image("first.data", "copy.data") == {"/opt/app": 5}
    assert count_by_image("first.data", "other.data") == {"/opt/app": 12}


def test_pipes_with_equal_totals_are_told_apart():
    for stacks in (b"main;a 3\n", b"main;b 3\n", b"main;a 3\n"):
        arguments = ("export", "--to", "parquet", "-o", "fleet", "archive:/dev/stdin")
        result = run_installed("opstore", *arguments, stdin=stacks)
        assert result.status == 0, result.err
    assert len(list(Path("fleet").rglob("*.parquet"))) == 2


def test_a_damaged_file_in_an_archive_is_refused_every_time():
    with zstandard.open(REPOSITORY / "fixtures/v1/demo.tar.zst") as file:
        tar = file.read()
    source = (DEMO / "root/opt/demo/demo.c").read_bytes()
    assert source in tar
    Path("bad.tar.zst").write_bytes(zstandard.compress(tar.replace(source, source.swapcase())))
    archive = Archive("bad.tar.zst")
    for _ in range(2):
        with pytest.raises(CorruptDataError, match="does not match its hash"):
            list(map(archive.find_blob, archive.files))


def test_a_symbolized_epoch_is_still_its_recorders_to_expire():
    run_checked("opstore", "import", build_process_recording(5).write(), "--name", "web-0001")
    run_checked("opstore", "freeze", "web-0001")
    epoch = Store().open_session("web-0001")
    Path(epoch.path).write_bytes(
        encode_session_snapshot(epoch, epoch.metadata._replace(recorder="web"))
    )
    run_checked("opstore", "symbolize", "web-0001")
    assert Store().open_session("web-0001").metadata.recorder == "web"


def test_shared_memory_is_anonymous_in_perf_script_text():
    Path("out.txt").write_text("app 7 1.000000: 1 cpu-clock: 7f00 f+0x1 (/SYSV00000000)\n")
    assert count_by_image("out.txt") == {"[anon]": 1}


def test_missing_command_is_refused_before_the_recording_is_announced():
    result = run_installed("opstore", "record", "--", "./missing")
    assert (result.status, result.err) == (
        125,
        "opstore: cannot run ./missing: No such file or directory\n",
    )


def test_kernel_only_event_in_user_mode_names_the_remedy():
    require_sampling()
    result = run_installed("opstore", "record", "-e", "cs:u", "--", "true")
    assert (result.status, "perf_event_paranoid=1" in result.err) == (125, True)


def test_compressed_snapshot_is_read_in_place():
    snapshot = REPOSITORY / "fixtures/v1/demo.opsnap"
    Path("demo.opsnap.gz").write_bytes(gzip.compress(snapshot.read_bytes()))
    assert read_rows("opannotate", "demo.opsnap.gz") == read_rows("opannotate", snapshot)


def test_gc_says_that_it_waits(store):
    opstore.add("run", {("main",): 1})
    with acquire_lock(str(store / "lock"), WHOLE_STORE, shared=True):
        process = subprocess.Popen(
            build_command_line("opstore", "gc"), stderr=subprocess.PIPE, text=True
        )
        assert "waiting for another command" in process.stderr.readline()
    assert "freed" in process.communicate()[1]


def test_appended_stacks_are_stored_once():
    counts = {
        ("main", f"function_{index * 7919 % 1000}", ("leaf", "a.py", index)): 1
        for index in range(1000)
    }
    opstore.add("once", counts)
    for index in range(20):
        opstore.add("often", counts | {("main", f"extra_{index}"): 3})
    run_checked("opstore", "freeze", "once")
    run_checked("opstore", "freeze", "often")
    run_checked("opstore", "verify")
    sessions = list_sessions()
    assert sessions["often"]["size"] < 1.5 * sessions["once"]["size"]
    line_counts = sum_by_key(read_rows("opannotate", "often", "--lines", "-i", "leaf"), "line")
    assert line_counts == dict.fromkeys(range(1000), 20)
    assert count_by_symbol("often", "-i", "extra_*") == {f"extra_{index}": 3 for index in range(20)}
