"""Off-CPU time of real programs, against the lifetimes that their threads measure."""

import os
import signal
import tempfile
import time
from pathlib import Path

import pytest

import opstore
from opstore.store.directory import Store
from tests.support.commands import (
    count_by_symbol,
    list_sessions,
    read_info,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.machine import require_program
from tests.support.programs import capture_output, compile_program
from tests.support.recorders import (
    build_unshare_command,
    require_root,
    require_sampling,
    start_process,
    start_recorder,
    wait_until,
)

NOBODY = 65534
SLEEP_NS = 1_300_000_000
ONE_CPU = ("taskset", "-c", str(min(os.sched_getaffinity(0))))


@pytest.fixture
def waits(project):
    require_root()
    require_sampling()
    return compile_program("waits.c", project, "-pthread")


def record_output(*arguments, **options):
    """Record to completion, and return the command's stdout and the recorder's stderr."""
    with start_recorder("--off-cpu", *arguments, **options) as process:
        output, stderr_text = process.stdout.read(), process.stderr.read()
        assert process.finish() == 0, stderr_text
    return output, stderr_text


def sum_periods(keys, *selection):
    rows = read_rows("optime", *selection, "--by", keys)
    return sum_by_key(rows, *keys.split(","), of="period")


def check_lifetimes(output, *selection):
    """Check each thread's wall-clock time against the output of waits.c. Return tids by name."""
    threads = [(name, int(tid), int(ns)) for name, tid, ns in map(str.split, output.splitlines())]
    totals = sum_periods("tid", *selection, "event:wall-clock")
    assert len(totals) == len(threads) == 4
    for name, tid, lifetime in threads:
        # The main thread's own measurement omits the loading of the program.
        assert 0.98 < totals[tid] / lifetime < (1.2 if name == "main" else 1.02), name
    return {name: tid for name, tid, _ in threads}


def check_stacks_and_states(tids, *selection):
    periods = sum_periods("tid,state", *selection, "event:off-cpu")
    assert periods[tids["locker"], "blocked"] > 0.9 * SLEEP_NS
    # Two threads compute for 600 ms on one CPU.
    assert periods[tids["computer"], "preempted"] > 200_000_000
    assert periods.get((tids["computer"], "blocked"), 0) < 50_000_000


def sum_waits_beneath(symbol, *selection):
    return sum(sum_periods("tid", *selection, "event:off-cpu", "--focus", symbol).values())


@pytest.mark.parametrize("method", ["fp", "dwarf"])
def test_waits_are_charged_to_the_blocking_stack(waits, method):
    options = ["--call-graph", method] * (method != "fp")
    tids = check_lifetimes(record_output(*options, "--", *ONE_CPU, waits)[0])
    check_stacks_and_states(tids)
    assert sum_waits_beneath("*nanosleep*") == pytest.approx(SLEEP_NS, rel=0.05)
    if method == "dwarf":  # The C library has no frame pointers.
        assert sum_waits_beneath("sleep_for") == pytest.approx(SLEEP_NS, rel=0.05)
        assert sum_waits_beneath("take_mutex") > 0.9 * SLEEP_NS
    # The sleep spans a commit, and still is one sample.
    [row] = read_rows("optime", "event:off-cpu", "label:state=blocked", "--focus", "do_nanosleep")
    assert (row["samples"], row["unit"]) == (1, "nanoseconds")


@pytest.mark.parametrize("event", ["cs/period=1/", "sched:sched_switch"])
def test_perf_recordings_give_the_same(waits, event):
    perf = f"{require_program('perf')} record -N --no-bpf-event -g --switch-events -o perf.data"
    script = f"{perf} -e cpu-clock/freq=4000/ -e {event} {' '.join(ONE_CPU)} {waits}"
    output = capture_output(*build_unshare_command(script))
    run_checked("opstore", "import", "perf.data", "--name", "imported")
    check_stacks_and_states(check_lifetimes(output, "imported"), "imported")
    assert sum_waits_beneath("*nanosleep*", "perf.data") == pytest.approx(SLEEP_NS, rel=0.05)


@pytest.mark.parametrize("delay", ["0", "0.2"])
def test_each_epoch_has_the_threads_that_never_wake(waits, delay):
    with start_process(waits, "attach") as target:
        target.read_line()
        options = ["--delay", delay, "--duration", "1.25", "--epoch-every", "0.5"]
        record_output("-p", target.pid, "--name", "run", *options)
    sessions = list_sessions()
    assert len(sessions) > 1
    for name in sessions:
        duration = float(read_info(name)["duration"]) * 1e9
        expected = dict.fromkeys(("waits", "forever", "often"), duration)
        assert sum_periods("comm", name, "event:wall-clock") == pytest.approx(expected, rel=0.02)
        assert count_by_symbol(name, "event:off-cpu", "comm:forever") == {
            "[no stack: waiting since before the recording]": 1
        }


def test_a_running_session_has_open_waits(waits):
    with start_process(waits, "attach") as target:
        target.read_line()
        with start_recorder("--off-cpu", "-p", target.pid, "--name", "live") as recorder:
            wait_until(lambda: "live" in list_sessions() and "forever" in sum_periods("comm"))
            recorder.terminate()
            assert recorder.finish() == 0


def test_a_ring_overflow_invents_no_wait(waits):
    """The threads switch constantly, so the second in which the recorder is stopped is lost."""
    command = [*ONE_CPU, waits, "exchange", 10**9, 1000]
    with (
        start_process(*command) as target,
        start_recorder("--off-cpu", "-m", "64K", "-p", target.pid, "--name", "run") as recorder,
    ):
        start_time = time.monotonic_ns()
        recorder.send_signal(signal.SIGSTOP)
        time.sleep(1)
        recorder.send_signal(signal.SIGCONT)
        recorder.terminate()
        assert recorder.finish() == 0
        recorded_ns = time.monotonic_ns() - start_time - 10**9
    assert read_info("run")["lost"] > 0
    assert max(sum_periods("tid", "event:off-cpu").values()) < recorded_ns + 300_000_000


def test_without_permission_waits_have_durations_and_no_stacks(waits, monkeypatch):
    if Path("/proc/sys/kernel/perf_event_paranoid").read_text().strip() != "2":
        pytest.skip("kernel.perf_event_paranoid is not 2")
    # The one capability only lets the user read a Python that is installed in root's home.
    prefix = [require_program("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}"]
    prefix += ["--clear-groups", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, NOBODY, NOBODY)
        monkeypatch.setenv("OPSTORE_DIR", directory)
        output, stderr_text = record_output("--", *ONE_CPU, waits, command_prefix=prefix)
        assert "sudo sysctl kernel.perf_event_paranoid=1" in stderr_text
        check_stacks_and_states(check_lifetimes(output))
        assert set(count_by_symbol("event:off-cpu")) == {
            "[no stack: kernel sampling is not permitted]",
            "[no stack: the thread has not run yet]",
        }


def test_the_api_records_waits():
    require_sampling()
    with opstore.record("block", off_cpu=True, time_resolution=0.05):
        time.sleep(0.3)
    assert sum_periods("tid", "block", "event:off-cpu")[os.getpid()] >= 300_000_000
    assert Store().open_session("block").metadata.time_axis.resolution == 50_000_000


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], 10_000_000), (["--epoch-every", "10s"], 10**9), (["--time-resolution", "none"], None)],
)
def test_time_resolution(options, expected):
    record_output(*options, "--", "sleep", "0.1")
    [name] = list_sessions()
    time_axis = Store().open_session(name).metadata.time_axis
    assert (time_axis and time_axis.resolution) == expected


@pytest.mark.parametrize("options", [["--cpu", "0"], ["--call-graph", "lbr"]])
def test_conflicting_options_are_refused(options):
    arguments = ["record", "--off-cpu", *options, "--", "true"]
    assert "--off-cpu" in run_expecting_error("opstore", *arguments, status=2)
