"""`opstore record` after ring overflows, with skipped timer ticks, and as CPUs come online."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.commands import count_by_image, list_sessions, read_info, read_rows, run_checked
from tests.support.machine import skip_or_fail
from tests.support.programs import compile_program
from tests.support.recorders import (
    FAULTS,
    build_pages,
    count_touches,
    run_recorder,
    start_recorder,
    suspend_recorder,
    wait_until,
)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return build_pages(tmp_path_factory.mktemp("pages"))


@pytest.fixture
def cpus():
    if len(allowed_cpus := sorted(os.sched_getaffinity(0))) < 2:
        skip_or_fail("the test requires two CPUs")
    return allowed_cpus[:2]


def run_to_next_pause(process):
    process.resume()
    return int(process.read_line())


def build_fixed_address_pages(function):
    Path(function).mkdir()
    binary = compile_program(
        "pages.c", Path(function).absolute(), "-pthread", "-no-pie", f"-Dtouch={function}"
    )
    return binary.rename(binary.with_name(function))


def test_maps_are_reread_after_a_lost_exec(cpus):
    alpha, bravo = map(build_fixed_address_pages, ("alpha", "bravo"))
    first_steps = ("touch", 20, "pause", "touch", 2000)
    second_steps = ("pause", "touch", 30, "pause", "touch", 40)
    command = (alpha, *first_steps, "exec", bravo, *second_steps)
    with start_recorder(*FAULTS, "-m", "16K", "--name", "s", "--", *command) as process:
        pid = int(process.read_line())
        os.sched_setaffinity(pid, cpus[:1])
        with suspend_recorder(process):
            run_to_next_pause(process)
            os.sched_setaffinity(pid, cpus[1:])  # This CPU's ring has not overflowed.
            run_to_next_pause(process)
        wait_until(lambda: count_touches(symbol="alpha") and "[lost]" in count_by_image())
        process.resume()
        assert process.finish() == 0
    assert count_touches(symbol="bravo") == count_touches("comm:bravo", symbol="bravo") == 40
    assert count_by_image()["[lost]"] >= 30
    assert 20 <= count_touches(symbol="alpha") == count_touches("comm:alpha", symbol="alpha")


def test_unchanged_maps_keep_their_names_after_lost_sideband(pages, cpus):
    steps = ("pause", "touch", 2000, "fork", 1, "pause", "jit", 1, "pause")
    with start_recorder(*FAULTS, "-m", "16K", "--name", "s", "--", pages, *steps) as process:
        pid = int(process.read_line())
        os.sched_setaffinity(pid, cpus[:1])
        with suspend_recorder(process):
            run_to_next_pause(process)
            os.sched_setaffinity(pid, cpus[1:])
            process.resume()
            process.read_line(), process.read_line()
        wait_until(count_touches)
        process.resume()
        assert process.finish() == 0
    assert int(read_info("s")["lost"]) and "[lost]" not in count_by_image()
    assert count_by_image()["[anon]"] == 1


def test_a_loss_is_charged_to_its_own_epoch(pages, cpus):
    steps = ("pause", "touch", 2000, "pause", "touch", 10)
    with start_recorder(*FAULTS, "-m", "16K", "--name", "s", "--", pages, *steps) as process:
        os.sched_setaffinity(int(process.read_line()), cpus[:1])
        with suspend_recorder(process):
            run_to_next_pause(process)
        run_checked("opstore", "epoch", "s")
        process.resume()
        assert process.finish() == 0
    assert [int(read_info(name)["lost"]) > 0 for name in sorted(list_sessions())] == [True, False]


@pytest.mark.parametrize("rate", [("-c", 20000), ("-c", 2000), ("-F", 20000)], ids=str)
def test_a_clock_keeps_the_total_time_and_loses_nothing(rate):
    script = "import time\nwhile time.process_time() < 0.3: pass"
    run_recorder("-e", "cpu-clock", *rate, "--name", "s", "--", sys.executable, "-c", script)
    info = read_info("s")
    assert int(info["lost"]) == 0
    assert int(info["throttled"]) or sum(row["period"] for row in read_rows("optime")) > 0.25e9


def test_a_cpu_that_comes_online_is_sampled(pages, cpus, monkeypatch):
    online_path = Path("sys/devices/system/cpu/online").absolute()
    online_path.parent.mkdir(parents=True)
    online_path.write_text(f"{cpus[0]}\n")
    monkeypatch.setenv("SYSFS_PATH", str(online_path.parents[3]))
    script = f"{pages} pause touch 70; true"
    command = ("taskset", "-c", cpus[0], "sh", "-c", script)
    with start_recorder(*FAULTS, "--name", "s", "--", *command) as process:
        os.sched_setaffinity(int(process.read_line()), cpus[1:])
        wait_until(lambda: "s" in list_sessions())
        with online_path.open("r+") as file:  # In sysfs, the inode stays and is never empty.
            file.write(f"{cpus[0]},{cpus[1]}\n")
        maps_path = Path(f"/proc/{process.pid}/maps")
        wait_until(lambda: maps_path.read_text().count("[perf_event]") == 2)
        run_checked("opstore", "epoch", "s")  # It waits for the reader thread.
        process.resume()
        assert process.finish() == 0
    assert count_touches(max(list_sessions())) == 70
