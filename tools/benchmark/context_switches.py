"""`opstore record --off-cpu` against perf with the same events, at 50,000 switches a second."""

import json
import os
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tools.benchmark.bench import Bench
from tools.benchmark.results import (
    Row,
    format_outcome,
)
from tools.benchmark.timing import Argv, build_argv

_SOURCE = Path(__file__).resolve().parents[2] / "tests" / "programs" / "waits.c"
_SWITCHES_PER_SECOND = 50_000
_CALIBRATION_ROUNDS = 25_000


def run_workload(argv: Argv) -> tuple[int, float, float]:
    """Return the workload's switch count and elapsed seconds, and the peak MB of `argv`."""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        switch_count, elapsed_ns = map(int, process.stdout.read().split())
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, argv)
    return switch_count, elapsed_ns / 1e9, usage.ru_maxrss * 1024 / 1e6


def calibrate_workload(binary: Path, seconds: float) -> Argv:
    """Return a command that switches at the target rate, on one CPU so that the rate is steady."""
    prefix: Argv = ["taskset", "-c", str(min(os.sched_getaffinity(0))), binary, "exchange"]
    work_count = 10_000
    for _ in range(5):
        switch_count, elapsed, _ = run_workload(
            [*prefix, str(_CALIBRATION_ROUNDS), str(work_count)]
        )
        work_count = round(work_count * switch_count / elapsed / _SWITCHES_PER_SECOND)
    return [*prefix, str(round(_CALIBRATION_ROUNDS * seconds / elapsed)), str(work_count)]


def read_lost_count(*selection: str | Path) -> int:
    """Return the `lost` counter of a session or a file."""
    output = subprocess.check_output(build_argv("opstore", "info", *selection, "--format", "json"))
    return next(int(row["value"]) for row in json.loads(output)["rows"] if row["field"] == "lost")


def measure_switches(bench: Bench, seconds: float = 3, run_count: int = 5) -> Iterator[Row]:
    """Yield the medians of `run_count` alternating runs of about `seconds` each."""
    binary, data = bench.directory / "waits", bench.directory / "waits.data"
    bench.clear_store()
    subprocess.run(["gcc", "-O1", "-fno-omit-frame-pointer", _SOURCE, "-o", binary], check=True)
    workload = calibrate_workload(binary, seconds)
    perf_events = ["-e", "cpu-clock/freq=4000/", "-e", "cs/period=1/", "--switch-events", "-g"]
    prefixes: dict[str, Argv] = {
        "none": [],
        "opstore": build_argv("opstore", "record", "--off-cpu", "--"),
        "perf": ["perf", "record", "-N", "--no-bpf-event", *perf_events, "-o", data, "--"],
    }
    runs: dict[str, list[tuple[int, float, float]]] = {name: [] for name in prefixes}
    lost_counts = dict.fromkeys(prefixes, 0)
    for _ in range(run_count):
        for name, prefix in prefixes.items():
            runs[name].append(run_workload([*prefix, *workload]))
        lost_counts["opstore"] += read_lost_count()
        lost_counts["perf"] += read_lost_count(data)
    baseline = statistics.median(elapsed for _, elapsed, _ in runs["none"])
    slowdowns = {
        name: 100 * (statistics.median(elapsed for _, elapsed, _ in results) / baseline - 1)
        for name, results in runs.items()
    }
    yield Row(("recorder", "switches a second", "slowdown", "lost", "peak memory", "target"))
    for name, results in runs.items():
        rate = statistics.median(count / elapsed for count, elapsed, _ in results)
        peak_mb = max(peak for _, _, peak in results)
        outcomes = [
            format_outcome("within 3 points of perf", slowdowns[name] - slowdowns["perf"] <= 3),
            format_outcome("none lost", not lost_counts[name]),
            format_outcome("150 MB", peak_mb <= 150),
        ]
        cells = f"{rate:,.0f}", f"{slowdowns[name]:.1f}%", str(lost_counts[name])
        yield Row(
            (name, *cells, f"{peak_mb:.0f} MB", ", ".join(outcomes) if name == "opstore" else "")
        )
