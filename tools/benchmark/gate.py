"""The rates at which `bench` fails identical programs, and finds a real slowdown."""

import json
import statistics
import subprocess
import time
from collections.abc import Iterator

from tools.benchmark.bench import Bench
from tools.benchmark.results import (
    Row,
)
from tools.benchmark.timing import build_argv, run_commands

# About 0.2 s. EXTRA lengthens `parse`, which has 30% of the work.
_SOURCE = """
static volatile unsigned long sink;
static inline __attribute__((always_inline)) void spin(long count) {
    unsigned long x = sink;
    for (long i = 0; i < count * 2000000; i++) x = x * x + i;
    sink = x;
}
#define STEP(name, count) __attribute__((noinline)) void name(void) { spin(count); }
STEP(load, 20) STEP(parse, 30 + EXTRA) STEP(render, 40) STEP(save, 10)
int main(void) { load(); parse(); render(); save(); }
"""
_STATUS_NAMES = {0: "passed", 3: "failed", 1: "not judged"}


def measure_gate(bench: Bench, comparison_count: int = 20) -> Iterator[Row]:
    """Yield the outcomes of `bench --fail-above 5` on real runs."""
    source_path = bench.directory / "gate.c"
    source_path.write_text(_SOURCE)
    for name, extra in (("base", 0), ("same", 0), ("slower", 15)):
        run_commands(["gcc", "-O1", f"-DEXTRA={extra}", source_path, "-o", bench.directory / name])
    yield Row(
        ("after", *_STATUS_NAMES.values(), "`parse` first", "median runs a side", "median time")
    )
    for label, name in (("identical", "same"), ("15% slower", "slower")):
        statuses, run_counts, durations, named_count = [], [], [], 0
        sides = ("--before", bench.directory / "base", "--after", bench.directory / name)
        argv = build_argv("opstore", "bench", *sides, "--fail-above", "5", "--format", "json")
        for _ in range(comparison_count):
            bench.clear_store()
            start_time = time.monotonic()
            completed = subprocess.run(argv, capture_output=True, text=True)
            durations.append(time.monotonic() - start_time)
            report = json.loads(completed.stdout)
            statuses.append(completed.returncode)
            run_counts.append(len(report["sessions"]) // 2)
            named_count += report["rows"][1]["symbol"] == "parse"
        yield Row(
            (
                label,
                *(str(statuses.count(status)) for status in _STATUS_NAMES),
                str(named_count),
                f"{statistics.median(run_counts):g}",
                f"{statistics.median(durations):.0f} s",
            )
        )
