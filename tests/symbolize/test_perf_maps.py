"""A perf map is used only if its process can have written it, wherever that process runs."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from opstore.binary.perf_map import PerfMap
from tests.support.binaries import get_image_info
from tests.support.commands import count_by_symbol, read_rows, run_checked
from tests.support.machine import require_program
from tests.support.programs import capture_output
from tests.support.recorders import (
    FAULTS,
    build_pages,
    build_unshare_command,
    count_touches,
    require_root,
    run_recorder,
    start_process,
    start_recorder,
    wait_until,
)

EVERY_ADDRESS = "0 7fffffffffff compiled\n"
NOBODY = 65534


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return build_pages(tmp_path_factory.mktemp("app"))


@pytest.fixture
def write_map():
    paths = []

    def write_map(pid, age_seconds=0):
        paths.append(path := Path(f"/tmp/perf-{pid}.map"))
        path.write_text(EVERY_ADDRESS)
        os.utime(path, (time.time() - age_seconds,) * 2)
        return path

    yield write_map
    for path in paths:
        path.unlink(missing_ok=True)


def record_running_process(app, prepare_map):
    with start_process(app, "pause", "jit", 80) as process:
        prepare_map(process.read_line())
        with start_recorder(*FAULTS, "-p", process.pid) as recorder:
            process.resume()
            assert process.finish() == recorder.finish() == 0
    return count_by_symbol("image:[anon]")


def test_map_from_before_the_recording_is_used(app, write_map):
    assert record_running_process(app, write_map) == {"compiled": 80}


def test_map_from_before_the_process_is_rejected_by_symbolize_too(app, write_map):
    assert record_running_process(app, lambda pid: write_map(pid, 30)) == {"[unknown]": 80}
    run_checked("opstore", "symbolize")
    assert count_by_symbol("image:[anon]") == {"[unknown]": 80}
    assert "before the process started" in get_image_info("[anon]")["problem"]
    run_checked("opstore", "symbolize", "--debug-dir", "/tmp")
    assert count_by_symbol("image:[anon]") == {"compiled": 80}


def test_map_of_another_user_is_rejected(app, write_map):
    require_root()
    counts = record_running_process(app, lambda pid: os.chown(write_map(pid), NOBODY, NOBODY))
    assert counts == {"[unknown]": 80}


@pytest.mark.parametrize(("age_seconds", "expected"), [(0, "compiled"), (60, "[unknown]")])
def test_import_dates_the_map(app, write_map, age_seconds, expected):
    command = ["sh", "-c", 'echo $$ > pid; exec "$0" jit 80', app]
    capture_output(
        "perf", "record", "-N", "--no-bpf-event", *FAULTS, "-o", "perf.data", "--", *command
    )
    write_map(int(Path("pid").read_text()), age_seconds)
    run_checked("opstore", "import", "perf.data")
    assert count_by_symbol("image:[anon]") == {expected: 80}


def test_map_is_found_in_the_namespaces_of_a_process_that_has_exited(app):
    # The program is opened first, since the new /tmp hides it.
    script = f"exec 3<{app}; mount -t tmpfs none /tmp; printf '{EVERY_ADDRESS}' > /tmp/perf-1.map; "
    script += f"exec {require_program('unshare')} --pid --fork /proc/self/fd/3 jit 80 pause"
    with start_recorder(*FAULTS, "--", *build_unshare_command(script)) as process:
        process.read_line()
        wait_until(lambda: count_touches("image:[anon]", symbol="compiled") == 80)
        process.resume()
        assert process.finish() == 0
    assert count_by_symbol("image:[anon]") == {"compiled": 80}


def test_forked_child_is_named_from_the_map_of_its_parent():
    script = """
import os
def busy_loop(): return sum([index * index for index in range(50000)])
def before_fork():
    if not os.fork():
        for _ in range(100): busy_loop()
        os._exit(0)
    os.wait()
before_fork()
"""
    run_recorder("--runtime-symbols", "-F", 500, "--", sys.executable, "-c", script)
    rows = read_rows("opannotate", "--inclusive")
    for function in ("before_fork", "busy_loop"):
        assert sum(row["total_percent"] for row in rows if function in row["symbol"]) > 70


def lookup_names(perf_map, path, *addresses, is_growing=False):
    with path.open("rb") as file:
        perf_map.read_new_lines(file.fileno(), is_growing)
        names, ids = perf_map.lookup_addresses(file.fileno(), np.array(addresses, np.uint64))
    return [names[index] if index >= 0 else None for index in ids]


def test_partial_line_is_read_once_it_is_complete(project):
    perf_map, path = PerfMap(), project / "map"
    path.write_text("10 8 first\n20 8 sec")
    assert lookup_names(perf_map, path, 0x10, 0x20, is_growing=True) == ["first", None]
    assert lookup_names(perf_map, path, 0x10, 0x20) == ["first", "sec"]
    path.write_text("10 8 first\n20 8 second\n")
    assert lookup_names(perf_map, path, 0x10, 0x20) == ["first", "second"]


@pytest.mark.parametrize("text", ["20 8 new\n", "20 8 new\n30 8 with_more_bytes_than_before\n"])
def test_rewritten_map_is_read_again(project, text):
    perf_map, path = PerfMap(), project / "map"
    path.write_text("10 8 first\n20 8 second\n")
    lookup_names(perf_map, path, 0x10)
    path.write_text(text)
    assert lookup_names(perf_map, path, 0x10, 0x20) == [None, "new"]


def test_only_appended_bytes_are_read(project):
    def count_read_bytes():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    perf_map, path = PerfMap(), project / "map"
    path.write_text("".join(f"{index * 16:x} 10 function{index}\n" for index in range(99999)))
    assert lookup_names(perf_map, path, 16 * 99998) == ["function99998"]
    with path.open("a") as file:
        file.write("f00000 8 _ZN4shop3runEi\n")
    previous_count = count_read_bytes()
    assert lookup_names(perf_map, path, 16, 0xF00000) == ["function1", "shop::run(int)"]
    assert count_read_bytes() - previous_count < path.stat().st_size / 50
