"""`opstore bench`, and its sequential test. `OPSTORE_LONG_TESTS=1 pytest -s` prints the rates."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import opstore
from opstore.reports.diff.sequential import ALPHA, estimate_paired_change
from tests.support.binaries import compile_source
from tests.support.children import scale_iterations
from tests.support.commands import list_sessions, read_report, run_command, run_expecting_error
from tests.support.recorders import require_sampling

SOURCE = """
static volatile unsigned long sink;
__attribute__((noinline)) void parse(void) { for (long i = 0; i < COUNT; i++) sink = sink * 3 + i; }
int main(void) { parse(); }
"""


def simulate_pairs(rng, ratio, noise, has_bursts):
    """Return 100 runs a side, on a machine whose speed drifts by 3% from pair to pair."""
    speeds = np.exp(rng.normal(0, 0.03, 100).cumsum()).clip(0.7, 1.4)
    runs = speeds * rng.lognormal(0, noise, (2, 100))
    runs *= 1 + has_bursts * (rng.random((2, 100)) < 0.1) * rng.exponential(0.2, (2, 100))
    return runs[0].tolist(), (runs[1] * ratio).tolist()


def iter_looks(before, after):
    return (estimate_paired_change(before[:count], after[:count]) for count in range(4, 101))


@pytest.mark.parametrize(("noise", "has_bursts"), [(0.02, False), (0.05, False), (0.02, True)])
def test_looking_after_each_pair_keeps_the_error_rates(noise, has_bursts):
    rng, trial_count = np.random.default_rng(1), scale_iterations(100, 1000)
    miss_count = sum(
        any(
            change.verdict != "same"
            for change in iter_looks(*simulate_pairs(rng, 1, noise, has_bursts))
        )
        for _ in range(trial_count)
    )
    outcomes = {1: Counter(), 1.15: Counter()}
    for ratio, counts in outcomes.items():
        for _ in range(trial_count):
            looks = iter_looks(*simulate_pairs(rng, ratio, noise, has_bursts))
            decisive_looks = (change for change in looks if not change.low <= 1.05 < change.high)
            change = next(decisive_looks, None)
            counts["undecided" if not change else "failed" if change.low > 1.05 else "passed"] += 1
    print(noise, has_bursts, miss_count / trial_count, outcomes)
    assert miss_count <= ALPHA * trial_count
    assert outcomes[1]["passed"] >= (0.8 if has_bursts else 0.95) * trial_count
    assert outcomes[1]["failed"] <= 0.01 * trial_count
    assert outcomes[1.15]["failed"] >= 0.98 * trial_count


def test_slowdown_fails_and_names_its_function():
    require_sampling()
    for name, count in (("old", 10_000_000), ("new", 60_000_000)):
        compile_source(SOURCE, Path(name).absolute(), "-O1", f"-DCOUNT={count}")
    sides = ("--before", "./old", "--after", "./new && echo output", "--max-runs", "40")
    result = run_command(
        "opstore", "bench", *sides, "--fail-above", "20", "--label", "pr=7", "--format", "markdown"
    )
    assert result.status == 3, result.err
    assert "the result is decisive" in result.err
    assert "parse (new) is" in result.err
    assert (
        result.out.index("FAILED at 20%")
        < result.out.index("`elapsed`")
        < result.out.index("`parse`")
    )
    sessions = list_sessions()
    assert list(sessions)[:4] == [
        f"bench-1-{name}" for name in ("before-001", "after-001", "after-002", "before-002")
    ]
    assert sessions["bench-1-after-002"]["labels"] == "pr=7 bench=bench-1 side=after"


def test_limits_end_the_runs():
    require_sampling()
    compile_source(SOURCE, Path("app").absolute(), "-O1", "-DCOUNT=10000000")
    sides = ("opstore", "bench", "--before", "./app", "--after", "./app", "--name", "pair")
    result = run_command(*sides, "--max-time", "1ms", "--fail-above", "5")
    assert (result.status, len(list_sessions())) == (1, 2)
    assert "NOT JUDGED" in result.out
    assert "Choose another --name" in run_expecting_error(*sides)
    report = read_report(*sides[:-1], "other", "--max-runs", "2", "--warmup", "0")
    assert len(report["sessions"]) == 4
    assert "no upper bound" in run_command(*sides[:-1], "third", "--max-runs", "2").err


@pytest.mark.parametrize("warmup", ["0", "1"])
def test_failing_command_is_not_judged(warmup):
    require_sampling()
    command = "echo '# session: 1' >&2; echo no such input >&2; exit 7"
    sides = ("--before", command, "--after", "true", "--warmup", warmup)
    message = run_expecting_error("opstore", "bench", *sides).rstrip()
    assert message.endswith("--before ended with status 7: # session: 1 | no such input")


def test_recorder_error_is_reported():
    sides = ("--before", "true", "--after", "true", "-e", "no-such-event")
    assert "no-such-event" in run_expecting_error("opstore", "bench", *sides)


def test_diff_passes_a_wide_interval_that_excludes_the_limit():
    opstore.add("before", {("work",): 1000})
    opstore.add("after", {("work",): 900})
    result = run_command("opstore", "diff", "--fail-above", "5")
    [total, _] = read_report("opstore", "diff")["rows"]
    assert total["change_percent"] - total["low"] > 5 > total["high"]
    assert result.status == 0
