"""The totals of whole runs, in the recorder, `info`, `diff` and the gate."""

import random
import sys
from contextlib import closing

import pytest

import opstore
from opstore.model.metadata import RunTotals
from opstore.reports.diff.run_totals import JUDGED_MEASURES, compare_run_totals
from opstore.store.directory import Store
from opstore.store.live_writer import LiveWriter
from tests.support.commands import (
    read_info,
    read_report,
    run_checked,
    run_command,
    run_installed,
)
from tests.support.recorders import require_sampling

GATE = ("opstore", "diff", "before-*", "after-*", "--fail-above", "5")


def add_runs(side, elapsed=1.0, user=0.9, system=0.1, status=0, run_count=5):
    """Add runs with equal samples, whose totals vary by 0.2%."""
    for index in range(run_count):
        opstore.add(name := f"{side}-{index}", {("main", "work"): 100_000})
        with closing(LiveWriter.open(Store(None).get_live_path(name))) as writer:
            seconds = (value * (1 + index / 500) for value in (elapsed, user, system))
            writer.metadata = writer.metadata._replace(run=RunTotals(*seconds, status))
            writer.commit_segments()


def test_record_stores_what_the_command_measures_of_itself():
    require_sampling()
    script = (
        "import os, time\n"
        "while time.process_time() < 0.1: pass\n"
        "time.sleep(0.5); print(time.process_time(), flush=True); os._exit(7)"
    )
    result = run_installed("opstore", "record", "--name", "run", "--", sys.executable, "-c", script)
    assert result.status == 7
    assert "add --off-cpu" in result.err
    run_checked("opstore", "freeze", "run")
    info = read_info("run")
    assert info["exit_status"] == 7
    assert info["user"] + info["system"] == pytest.approx(float(result.out), abs=0.05)
    # `process_time` includes the time before the exec, which `elapsed` does not.
    assert 0.55 <= info["elapsed"] <= info["duration"]


@pytest.mark.parametrize(
    ("totals", "expected_status", "expected_text"),
    [
        ({}, 0, ""),
        ({"elapsed": 2}, 3, "elapsed time is 100.0% slower"),
        ({"system": 0.6}, 3, "system +0.502 s"),
        ({"user": 0.8, "system": 0.2}, 0, ""),
        ({"elapsed": 0.5, "status": 139}, 1, "before-0 with status 0, after-0 with status 139"),
    ],
    ids=["same", "waits", "kernel-time", "moves-to-kernel", "crashes"],
)
def test_gate_judges_run_totals(totals, expected_status, expected_text):
    add_runs("before")
    add_runs("after", **totals)
    result = run_command(*GATE)
    assert result.status == expected_status
    assert expected_text in result.err


def test_gate_sees_a_long_wait_in_single_runs():
    add_runs("before", run_count=1)
    add_runs("after", elapsed=2, run_count=1)
    assert run_command(*GATE).status == 3


def test_gate_says_when_it_cannot_use_run_totals():
    add_runs("before")
    add_runs("after", elapsed=2)
    assert "only a part of each run is selected" in run_checked(*GATE, "-i", "work").err
    opstore.add("after-4", {("main", "work"): 1})
    assert "after-4 has no run totals" in run_checked(*GATE).err


def test_diff_shows_run_totals_apart_from_its_rows():
    add_runs("before", run_count=1)
    add_runs("after", elapsed=3, run_count=1)
    report = read_report("opstore", "diff")
    assert [(row["name"], row["change_percent"]) for row in report["run_totals"]] == [
        ("elapsed", 200),
        ("user", 0),
        ("system", 0),
        ("user+system", 0),
    ]
    assert [row["symbol"] for row in report["rows"]] == ["[total]", "work"]
    assert "3.00 s" in run_checked("opstore", "diff", "--format", "markdown").out


def test_merge_adds_totals_unless_it_filters():
    add_runs("before", run_count=2)
    run_checked("opstore", "merge", "before-*", "--name", "sum")
    assert read_info("sum")["elapsed"] == 2.002
    run_checked("opstore", "merge", "before-*", "image:*", "--name", "part")
    assert "elapsed" not in read_info("part")


def test_identical_noisy_runs_are_rarely_flagged():
    rng = random.Random(1)

    def simulate_runs():
        return [RunTotals(rng.gauss(1, 0.05), rng.gauss(1, 0.05), 0, 0) for _ in range(5)]

    comparisons = [compare_run_totals(simulate_runs(), simulate_runs()) for _ in range(300)]
    for measure in JUDGED_MEASURES:
        assert 1 <= sum(changes[measure].verdict != "same" for changes in comparisons) <= 12


@pytest.mark.parametrize(("status", "expected_status"), [(139, 1), (134, 1), (143, 0), (2, 0)])
def test_gate_does_not_pass_runs_that_all_crashed(status, expected_status):
    add_runs("before", status=status, run_count=2)
    add_runs("after", status=status, run_count=2)
    result = run_command(*GATE)
    assert result.status == expected_status
    assert ("may not have finished" in result.err) == bool(expected_status)
