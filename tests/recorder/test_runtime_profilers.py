"""Shares by function agree with each runtime's own profiler, which samples the same run."""

import json
import sys
from collections import Counter
from math import sqrt
from pathlib import Path

import pytest

from tests.support.commands import read_rows, run_installed
from tests.support.machine import require_program
from tests.support.recorders import require_sampling

PYTHON_SOURCE = """
import json, time
def add_squares():
    total = 0
    for index in range(60_000):
        total += index * index
def encode_rows():
    for _ in range(25):
        repr(ROWS)
def sort_rows():
    for _ in range(12):
        sorted(ROWS * 3, key=str)
ROWS = [{"id": index} for index in range(100)]
while time.process_time() < 1.5:
    add_squares(); encode_rows(); sort_rows()
"""
JAVASCRIPT_SOURCE = """
function addRoots() { let sum = 0; for (let i = 0; i < 1e6; i++) sum += Math.sqrt(i); return sum; }
function parseRows() { for (let i = 0; i < 20; i++) JSON.parse(text); }
function addSines() { let sum = 0; for (let i = 0; i < 1e5; i++) sum += Math.sin(i); return sum; }
const text = JSON.stringify(Array.from({ length: 1000 }, (_, id) => ({ id })));
for (const end = Date.now() + 1500; Date.now() < end; ) { addRoots(); parseRows(); addSines(); }
"""


def record_self_counts(*command):
    """Return the self samples by function, without its file, under --hide-native."""
    require_sampling()
    result = run_installed(
        "opstore", "record", "--runtime-symbols", "-e", "cpu-clock", "--", *command
    )
    assert result.status == 0, result.err
    counts = Counter()
    for row in read_rows("opannotate", "--hide-native"):
        counts[row["symbol"].partition(" (")[0]] += row["samples"]
    return counts


def assert_equal_shares(actual, expected, functions):
    """Allow four standard errors, and 3 points for the time that a busy machine takes unevenly."""
    actual_total, expected_total = (
        sum(counts[name] for name in functions) for counts in (actual, expected)
    )
    for name in functions:
        share = expected[name] / expected_total
        standard_error = sqrt(share * (1 - share) * (1 / actual_total + 1 / expected_total))
        assert share > 0.05
        assert actual[name] / actual_total == pytest.approx(share, abs=4 * standard_error + 0.03), (
            name
        )


def test_python_agrees_with_profiling_sampling():
    Path("app.py").write_text(PYTHON_SOURCE)
    profiler = ["-m", "profiling.sampling", "run", "--collapsed", "-o", "stacks.txt"]
    actual = record_self_counts(sys.executable, *profiler, "app.py")
    expected = Counter()
    for line in Path("stacks.txt").read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        frames = [frame for frame in stack.split(";") if frame.startswith("app.py:")]
        expected[frames[-1].split(":")[1] if frames else ""] += int(count)
    assert_equal_shares(actual, expected, ["add_squares", "encode_rows", "sort_rows"])


def test_node_agrees_with_cpu_prof():
    Path("app.js").write_text(JAVASCRIPT_SOURCE)
    # --cpu-prof shows an inlined function as a frame, and a stack does not have it.
    options = [
        "--no-turbo-inlining",
        "--no-maglev-inlining",
        "--cpu-prof",
        "--cpu-prof-name=app.cpuprofile",
    ]
    actual = record_self_counts(require_program("node"), *options, "app.js")
    profile = json.loads(Path("app.cpuprofile").read_text())
    names = {node["id"]: node["callFrame"]["functionName"] for node in profile["nodes"]}
    expected = Counter(names[node_id] for node_id in profile["samples"])
    assert_equal_shares(actual, expected, ["addRoots", "parseRows", "addSines"])
