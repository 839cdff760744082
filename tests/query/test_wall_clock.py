"""`event:wall-clock`, and how reports and exports show time spent waiting."""

import re
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import opstore
from tests.support.commands import (
    read_report,
    read_rows,
    run_checked,
    run_command,
    run_expecting_error,
    run_installed,
    sum_by_key,
)
from tests.support.elf import Binary
from tests.support.machine import require_program
from tests.support.off_cpu import MILLISECOND, OffCpuRecording, build_waiting_recording
from tests.support.perfdata import CALLCHAIN, PERIOD, Event, build_process_recording

SELF_TIMES = {"compute": 400 * MILLISECOND, "lock": 1600 * MILLISECOND}
TOTAL_TIME = sum(SELF_TIMES.values())


@pytest.fixture
def binary(project):
    return Binary(project / "app", ["main", "compute", "lock", "unused"]).write()


@pytest.fixture
def session(binary, imported):
    imported("run", build_waiting_recording(binary).write())


def sum_periods(program, *arguments, keys=("symbol",), of="period"):
    rows = read_rows(program, "event:wall-clock", *arguments)
    assert {(row["event"], row["unit"]) for row in rows} == {("wall-clock", "nanoseconds")}
    periods = sum_by_key(rows, *keys, of=of)
    assert len(periods) == len(rows)
    return periods


def export_file(format_name, *arguments):
    result = run_checked("opstore", "export", "--to", format_name, "-o", "out", *arguments)
    assert "periods vary" not in result.err
    return Path("out")


@pytest.mark.parametrize("arguments", [(), ("pid:10",), ("--focus", "main"), ("-d",), ("--lines",)])
def test_each_symbol_has_one_row_with_its_running_and_waiting_time(session, arguments):
    assert sum_periods("opannotate", *arguments) == SELF_TIMES
    assert sum_periods("opannotate", *arguments, of="percent") == {"compute": 20, "lock": 80}


@pytest.mark.parametrize("arguments", [("--inclusive",), ("--inclusive", "pid:10"), ("--tree",)])
def test_inclusive_time_counts_each_sample_once(session, arguments):
    expected = SELF_TIMES | {"main": TOTAL_TIME}
    assert sum_periods("opannotate", *arguments, of="total_period") == expected


def test_totals_trend_diff_and_listings_use_the_sum(session, binary, imported):
    assert sum_periods("optime", keys=("image",)) == {str(binary.path): TOTAL_TIME}
    shares = sum_periods("opannotate", "-a", "-i", "lock", keys=("address",), of="percent")
    assert sum(shares.values()) == 80
    imported("slow", build_waiting_recording(binary, wait_time=3500 * MILLISECOND).write())
    rows = read_rows("opstore", "trend", "event:wall-clock", "-i", "lock")
    assert sum_by_key(rows, "session", of="percent") == {"run": 80, "slow": 90}
    total = read_rows("opstore", "diff", "run", "slow", "event:wall-clock")[0]
    assert (total["event"], total["before"], total["after"]) == ("wall-clock", 2e9, 4e9)
    assert [row["period"] for row in opstore.open("run", "event:wall-clock").totals()] == [2e9]


def test_piped_optime_loads_no_numpy(session, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = run_installed("optime", "event:wall-clock", "--by", "comm")
    assert "# wall-clock: 2.00 s" in result.out
    assert "opstore.query.wall_clock" in result.err
    assert "numpy" not in result.err


def test_text_shows_durations_instead_of_sample_counts(session):
    lines = run_checked("opannotate", "--top", "1").out.splitlines()
    assert [line.split()[:3] for line in lines[1:]] == [
        ["#", "cpu-clock:", "500"],
        ["samples", "percent", "image"],
        ["400", "80.00%", str(Path("app").absolute())],
        ["...", "1", "more"],
        ["#", "off-cpu:", "1.50"],
        ["duration", "percent", "image"],
        ["1.50", "s", "100.00%"],
    ]
    text = run_checked("opannotate", "event:wall-clock", "--inclusive", "--top", "2").out
    assert re.search(r"total duration +total % +duration +percent", text)
    assert "1 more row: 400.0 ms, 20.00%" in text
    listing = run_checked("opannotate", "event:wall-clock", "-a", "-i", "lock").out
    assert "wall-clock: 1.60 s, 80.00% of the total" in listing
    assert "1.60 s 100.00%" in listing


@pytest.mark.parametrize(
    ("clocks", "expected_cpu_time", "expected_note"),
    [
        (["task-clock"], 500, ""),
        (["task-clock", "cpu-clock"], 500, "from cpu-clock, not from task-clock"),
        (["cpu-clock", "cpu-clock"], 500, "from cpu-clock, not from cpu-clock#2"),
        (["cpu-clock:u"], 500, "lacks the CPU time in the kernel"),
        (["cpu-clock:u", "cpu-clock:k"], 1000, ""),
    ],
)
def test_cpu_time_is_counted_once(binary, clocks, expected_cpu_time, expected_note):
    events = [Event(name, 1, int("task" in name), PERIOD | CALLCHAIN) for name in clocks]
    result = run_checked(
        "optime", build_waiting_recording(binary, clocks=events).write(), "event:wall-clock"
    )
    assert f"# wall-clock: {1.5 + expected_cpu_time / 1000:.2f} s" in result.out
    assert expected_note in result.err if expected_note else not result.err


def test_a_session_without_cpu_samples_has_wall_clock_time(binary, imported):
    imported("asleep", build_waiting_recording(binary, sample_count=0).write())
    assert sum_periods("opannotate") == {"lock": 1500 * MILLISECOND}


def test_a_missing_part_is_an_error_with_a_remedy(binary):
    cycles = build_waiting_recording(binary, clocks=[Event("cycles", 0, 0)]).write("cycles.data")
    for path, cause in [
        (cycles, "needs cpu-clock or task-clock"),
        (build_process_recording(5).write(), "needs the event off-cpu"),
    ]:
        message = run_expecting_error("optime", path, "event:wall-clock")
        assert cause in message
        assert "record --off-cpu" in message


def test_no_part_is_selected_twice(session):
    message = run_expecting_error("optime", "event:wall-clock,off-cpu", status=2)
    assert "already includes off-cpu" in message
    rows = read_report("optime", "event:*")["rows"]
    assert [row["event"] for row in rows] == ["cpu-clock", "off-cpu"]


def test_folded_stacks_have_nanoseconds(session):
    assert export_file("folded", "event:wall-clock").read_text().splitlines() == [
        "main;compute 400000000",
        "main;lock 1600000000",
    ]
    assert "event:wall-clock" in run_expecting_error("opstore", "export", "--to=folded", "-o", "x")


def test_a_pprof_export_is_read_back(session):
    assert sum_periods("opannotate", export_file("pprof", "event:wall-clock")) == SELF_TIMES


def test_parquet_rows_have_the_sum(session):
    rows = pq.read_table(export_file("parquet", "event:wall-clock")).to_pylist()
    assert sum_by_key(rows, "symbol", of="period") == SELF_TIMES
    assert {row["event"] for row in rows} == {"wall-clock"}


def test_callgrind_has_the_sum(session):
    assert "summary: 2000000000 501" in export_file("callgrind", "event:wall-clock").read_text()


def test_a_flame_graph_is_labelled_with_time(session):
    assert "lock (1.60 s, 80.00%)" in export_file("svg", "event:wall-clock").read_text()


def test_gprof_shows_seconds(session, binary):
    command = [
        require_program("gprof"),
        "-bp",
        binary.path,
        export_file("gmon", "event:wall-clock"),
    ]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in text.splitlines() if line.endswith(tuple(SELF_TIMES))]
    assert {row[-1]: row[2] for row in rows} == {"lock": "1.60", "compute": "0.40"}


@pytest.mark.parametrize("event", ["event:off-cpu", "event:wall-clock"])
@pytest.mark.parametrize(("added_time", "expected_status"), [(0, 0), (1000, 3)])
def test_the_gate_judges_one_long_wait(binary, event, added_time, expected_status):
    for side, wait_time in (("before", 1500), ("after", 1501 + added_time)):
        for index in range(3):
            recording = build_waiting_recording(binary, (wait_time + 5 * index) * MILLISECOND)
            run_checked("opstore", "import", recording.write(), "--name", f"{side}-{index}")
    result = run_command("opstore", "diff", "before-*", "after-*", event, "--fail-above", 25)
    assert result.status == expected_status, result.err


def test_a_report_led_by_the_scheduler_says_how_to_see_its_callers(project):
    binary = Binary(project / "app", ["main", "schedule"]).write()
    recording = OffCpuRecording()
    recording.map_binary(10, binary, 0x10000)
    stack = [0x10004 + binary.get_function_offset(name) for name in ("schedule", "main")]
    recording.add_wait((10, 10), MILLISECOND, stack)
    assert "--inclusive or --hide" in run_checked("opannotate", recording.write()).err
    assert not run_checked("opannotate", "perf.data", "--inclusive").err


def test_time_on_a_cpu_has_the_state_running(session):
    expected = {"running": 500 * MILLISECOND, "blocked": 1500 * MILLISECOND}
    assert sum_periods("optime", "--by", "state", keys=("state",)) == expected
    assert sum_periods("opannotate", "--by", "state", "-i", "lock", keys=("state",)) == expected | {
        "running": 100 * MILLISECOND
    }
    for state, period in expected.items():
        assert sum(sum_periods("opannotate", f"label:state={state}").values()) == period
    path = export_file("pprof", "event:wall-clock")
    assert sum_periods("optime", path, "--by", "state", keys=("state",)) == expected


def test_the_continuation_of_a_wait_has_time_and_no_samples(session):
    selection = ("event:wall-clock", "--time", "0.5,1")
    [row] = read_rows("opannotate", *selection)
    assert (row["samples"], row["percent"], row["period"]) == (0, 100, 500 * MILLISECOND)
    assert "500.0 ms 100.00%" in run_checked("opannotate", *selection, "-a").out
    assert export_file("folded", *selection).read_text() == "main;lock 500000000\n"
