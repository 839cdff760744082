"""Recordings without build-ids, matched and dated by content however they were copied."""

import gzip
import os
import shutil
import subprocess
import time

import pytest

from opstore.store.directory import Store
from opstore.symbolize import recording_clock
from tests.support.binaries import (
    RENAMED,
    backdate_file,
    compile_source,
    copy_to,
    count_binary_symbols,
    get_image_info,
    join_root,
    read_spin_source,
)
from tests.support.commands import build_command_line, run_checked
from tests.support.perfdata import SECOND, Recording
from tests.support.programs import compile_program, count_perf_symbols, record_with_perf
from tests.symbolize.test_changed_binaries import rebuild_binary


def copy_recording(data, method):
    """Return a copy of `data` whose file times say nothing about the recording."""
    copy = data.with_name("copy.data")
    copy.write_bytes(gzip.compress(data.read_bytes()) if method == "gzip" else data.read_bytes())
    backdate_file(copy, {"older": 86_400, "newer": -3600}.get(method, 0))
    return copy


@pytest.fixture
def binary(project):
    return compile_program("spin.c", project)


@pytest.fixture
def twin(project):
    """A binary with other names and the same layout."""
    return compile_source(read_spin_source(), project / "twin", *RENAMED)


@pytest.mark.parametrize("method", ["cp", "gzip", "older", "newer"])
def test_copy_names_an_unchanged_binary_and_not_an_overwritten_one(method, binary, twin):
    data = record_with_perf(binary, "-z")
    expected = count_perf_symbols(data, binary)
    assert count_binary_symbols(binary, copy_recording(data, method))["hot"] == expected["hot"]
    shutil.copyfile(twin, binary)
    actual = count_binary_symbols(binary, copy_recording(data, method))
    assert actual == {"[unknown]": sum(expected.values())}


def test_pipe_takes_no_names_from_an_overwritten_binary(binary, twin):
    data = record_with_perf(binary, "-z")

    def annotate_pipe():
        return subprocess.check_output(
            build_command_line("opannotate", "-"), input=data.read_bytes()
        )

    assert b"hot" in annotate_pipe()
    shutil.copyfile(twin, binary)
    assert b"hot" not in annotate_pipe()


def test_overwrite_that_sets_an_old_mtime_gives_no_names(binary, twin):
    data = record_with_perf(binary, "-z")
    shutil.copy2(twin, binary)
    run_checked("opstore", "import", data)
    assert set(count_binary_symbols(binary)) == {"[unknown]"}
    assert "ctime" in get_image_info(binary)["problem"]


@pytest.mark.parametrize("options", [["-z"], ["-z", "-k", "mono"], []])
def test_start_time_comes_from_the_content(options, binary):
    before = time.time()
    data = record_with_perf(binary, *options)
    run_checked("opstore", "import", copy_recording(data, "newer"), "--name", "copy")
    started = Store(None).open_session("copy").metadata.started
    assert before <= started <= time.time() + 2


def test_recorded_wall_clock_dates_another_machines_recording(binary, project):
    before = time.time()
    data = record_with_perf(binary, "-k", "mono")
    hostname = os.uname().nodename.encode()
    data.write_bytes(data.read_bytes().replace(hostname + b"\0", b"#" * len(hostname) + b"\0"))
    run_checked("opstore", "import", copy_recording(data, "older"), "--name", "copy")
    metadata = Store(None).open_session("copy").metadata
    assert metadata.host.startswith("#")
    assert before <= metadata.started <= time.time()


def test_recording_from_another_boot_gives_no_names(binary):
    time.sleep(0.05)
    binary.write_bytes(binary.read_bytes())
    recording = Recording(host=os.uname().nodename)
    recording.now = time.monotonic_ns() + 1000 * SECOND
    recording.add_exec(10, "app")
    recording.add_mmap(10, 0x10000, 0x1000, binary, 0x1000)
    mmap_record = recording.records[-1]
    inode = recording.pack("Q", binary.stat().st_ino)
    recording.records[-1] = mmap_record[:48] + inode + mmap_record[56:]
    recording.add_sample(10, 0x10010)
    run_checked("opstore", "import", recording.write())
    assert "cannot be dated" in get_image_info(binary)["problem"]


def test_overwritten_binary_gives_no_names_when_perf_events_are_denied(binary, twin, monkeypatch):
    monkeypatch.setattr(recording_clock, "_measure_scheduler_clock_skew", lambda: None)
    data = record_with_perf(binary, "-z")
    shutil.copyfile(twin, binary)
    assert set(count_binary_symbols(binary, copy_recording(data, "cp"))) == {"[unknown]"}


def test_copy_gives_no_names_from_a_binary_overwritten_during_the_recording(binary, project):
    rebuild_binary(project / "next")
    script = project / "run"
    script.write_text("#!/bin/sh\n./spin\ncp next spin\n")
    script.chmod(0o755)
    copy = copy_recording(record_with_perf(script), "newer")
    assert set(count_binary_symbols(binary, copy)) == {"[unknown]"}


@pytest.mark.parametrize("option", ["--debug-dir", "--root"])
@pytest.mark.parametrize("is_at_import", [True, False])
def test_specified_copy_is_accepted(option, is_at_import, binary, twin, project):
    data = record_with_perf(binary, "-z")
    expected = count_perf_symbols(data, binary)
    directory = project / "copies"
    copy_to(binary, join_root(directory, binary) if option == "--root" else directory / "spin")
    shutil.copyfile(twin, binary)
    run_checked("opstore", "import", data, *[option, directory] * is_at_import)
    if not is_at_import:
        assert "--debug-dir" in get_image_info(binary)["problem"]
        run_checked("opstore", "symbolize", option, directory)
    assert count_binary_symbols(binary)["hot"] == expected["hot"]


def test_specified_file_that_the_recording_contradicts_is_rejected(binary, twin, project):
    data = record_with_perf(binary, "-z")
    (project / "other").mkdir()
    padding = '__asm__(".text; .skip 65536");'
    compile_source(read_spin_source() + padding, project / "other/spin")
    shutil.copyfile(twin, binary)
    options = ["--debug-dir", ".", "--debug-dir", "other", "--root", "/"]
    run_checked("opstore", "import", data, *options)
    run_checked("opstore", "symbolize", *options)
    assert set(count_binary_symbols(binary)) == {"[unknown]"}
