"""Real recordings, with `--call-graph dwarf`, of programs that have no frame pointers."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support.commands import read_rows, run_checked, run_installed, sum_by_key
from tests.support.machine import skip_or_fail
from tests.support.programs import SOURCES, capture_output, record_with_perf
from tests.support.unwound import count_matching_stacks, read_perf_stacks, read_stacks

FLAGS = ("-O2", "-fomit-frame-pointer")
DWARF = ("--call-graph", "dwarf", "-m", "4M")
_RUSTUP_HOME = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))


def assert_agrees_with_perf(data: Path) -> None:
    complete, identical = count_matching_stacks(data)
    assert complete > 50
    assert identical >= 0.99 * complete


@pytest.mark.parametrize("source", ["frames.c", "throws.cpp"])
def test_stacks_match_perf(source, recorded):
    assert_agrees_with_perf(recorded(source, FLAGS, DWARF)[1])


@pytest.mark.usefixtures("recorded")
def test_rust_stacks_match_perf(project, monkeypatch):
    monkeypatch.setenv("RUSTUP_HOME", _RUSTUP_HOME)
    capture_output(
        "rustc", "-O", "-Cforce-frame-pointers=no", SOURCES / "sorting.rs", "-o", "sorting"
    )
    assert_agrees_with_perf(record_with_perf(project / "sorting", *DWARF))


def test_each_kind_of_frame_leads_to_its_callers(recorded):
    binary, data = recorded("frames.c", FLAGS, DWARF)
    paths = Counter()
    for stack, count in read_stacks(data).items():
        symbols = [frame.symbol for frame in stack.frames if frame.image in (str(binary), "[vdso]")]
        if stack.frames[0].image == "[vdso]" and "tells_time" in symbols:
            symbols = ["vdso", *symbols[symbols.index("tells_time") :]]
        paths[" ".join(symbols), stack.is_truncated] += count
    assert {path for path in paths if path[0].startswith(("burn", "vdso"))} == {
        ("burn work handler interrupted main _start", False),
        ("burn work realigned main _start", False),
        ("burn work threaded", False),
        ("burn work too_large", True),
        ("vdso tells_time main _start", False),
    }


def test_kernel_frames_are_innermost(recorded):
    probe = ["perf", "record", "-N", "-e", "cpu-clock:k", "-o", "probe.data", "true"]
    if subprocess.run(probe, capture_output=True).returncode:
        skip_or_fail("the kernel may not be sampled here")
    data = recorded("frames.c", FLAGS, DWARF, "cpu-clock")[1]
    assert any(
        stack[0].offset >> 63 and "in_kernel" in {frame.symbol for frame in stack}
        for stack in read_perf_stacks(data)
    )
    assert_agrees_with_perf(data)


def test_opstore_record_unwinds(recorded):
    binary = recorded("frames.c", FLAGS, DWARF)[0]
    options = ("--call-graph", "dwarf", "-e", "cpu-clock:u", "-F", 2000, "--name", "s")
    result = run_installed("opstore", "record", *options, "--", binary)
    assert result.status == 0, result.err
    for function in ("handler", "realigned", "tells_time", "sorts"):
        table = read_rows("opannotate", "s", "--inclusive", "--focus", function)
        totals = sum_by_key(table, "symbol", of="total_samples")
        assert totals["main"] == totals[function] > 5


def test_snapshot_is_far_too_small_to_hold_stack_memory(recorded, store):
    data = recorded("frames.c", FLAGS, DWARF)[1]
    run_checked("opstore", "import", data, "--name", "s")
    run_checked("opstore", "freeze", "s")
    assert (store / "s.opsnap").stat().st_size < data.stat().st_size / 100
