"""`opstore record` compared with `perf record`: accuracy, losses and overhead."""

import os
import re
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tools.benchmark.bench import Bench, build_perf_report_argv, read_rows
from tools.benchmark.inputs import COMPILE, DWARF, build_mixed_argv, build_service_argv
from tools.benchmark.results import (
    COMPARISON_HEADER,
    Row,
    Target,
    format_outcome,
)
from tools.benchmark.timing import (
    Argv,
    Measurement,
    build_argv,
    build_time_row,
    capture_output,
    run_commands,
)

_SPLIT_SOURCE = Path(__file__).resolve().parents[2] / "tests" / "programs" / "split.c"
_EXPECTED_SHARES = {"four": 4 / 7, "two": 2 / 7, "one": 1 / 7}
_CORE_COUNT = len(os.sched_getaffinity(0))


class RecorderCommands:
    """Equivalent opstore and perf command lines. Construction deletes earlier results."""

    def __init__(self, bench: Bench, *options: str | Path, name: str = "run") -> None:
        self.data_path = bench.directory / f"recording-{name}.data"
        self.data_path.unlink(missing_ok=True)
        bench.clear_store()
        self.opstore_argv = build_argv(
            "opstore", "record", "--name", name, "-e", "cpu-clock", *options
        )
        self.perf_argv = ["perf", "record", "-o", self.data_path, "-e", "cpu-clock", *options]


def measure_recording(bench: Bench) -> Iterator[Row]:
    """Yield accuracy, losses, overhead and report latency."""
    yield COMPARISON_HEADER
    split = bench.directory / "split"
    run_commands(["gcc", "-O1", "-g", "-fno-omit-frame-pointer", _SPLIT_SOURCE, "-o", split])
    iterations_per_second = 500 / run_commands([split, "500"]).seconds

    def build_parallel_script(seconds: float) -> str:
        return f"{split} {int(seconds * iterations_per_second) + 1} & " * _CORE_COUNT + "wait"

    yield from _measure_shares(bench, build_parallel_script(3))
    yield _measure_losses(bench, "25 kHz on every core, `-g`", "sh", "-c", build_parallel_script(5))
    process_count, makefile = 3000, bench.directory / "short.mk"
    makefile.write_text(f"all: $(shell seq -f job%g {process_count})\njob%:\n\t@{split} 1\n")
    make = ("make", f"-j{2 * _CORE_COUNT}", "-f", makefile)
    yield _measure_losses(bench, f"25 kHz, `-g`, `make -j` of {process_count:,} processes", *make)
    yield _measure_slowdown(bench, build_parallel_script(2))
    for label, build_workload in (
        ("a service", build_service_argv),
        ("short processes", partial(build_mixed_argv, worker_count=1)),
    ):
        yield _measure_overhead(bench, label, build_workload)
    yield _measure_unwinding(bench)
    yield _measure_report_latency(bench, 15)
    (bench.directory / "recording-run.data").unlink()


def _measure_shares(bench: Bench, script: str) -> Iterator[Row]:
    recorders = RecorderCommands(bench, "-F", "4000", "--", "sh", "-c", script)
    run_commands(recorders.opstore_argv, recorders.perf_argv)
    opstore_counts = Counter(
        {row["symbol"]: row["samples"] for row in read_rows("opannotate", "run")}
    )
    report = capture_output(build_perf_report_argv(recorders.data_path, "-q", "-F", "sample,sym"))
    perf_counts = Counter({name: int(n) for n, name in re.findall(r"(\d+) +\[\.\] (\w+)", report)})
    opstore_total, perf_total = (
        sum(counts[name] for name in _EXPECTED_SHARES) for counts in (opstore_counts, perf_counts)
    )
    for name, share in _EXPECTED_SHARES.items():
        opstore_share, perf_share = (
            opstore_counts[name] / opstore_total,
            perf_counts[name] / perf_total,
        )
        standard_error = (share * (1 - share) * (1 / opstore_total + 1 / perf_total)) ** 0.5
        difference = abs(opstore_share - perf_share) / standard_error
        yield Row(
            (
                f"share of {share:.1%} of the work",
                f"{opstore_share:.1%}",
                f"{perf_share:.1%}",
                f"{difference:.1f} standard errors apart",
                format_outcome("under 2", difference < 2),
            )
        )


def _measure_losses(bench: Bench, label: str, *command: str | Path) -> Row:
    recorders = RecorderCommands(bench, "-F", "25000", "-g", "--", *command)
    run_commands(recorders.opstore_argv, recorders.perf_argv)
    losses, target = _read_losses()
    stats = capture_output(build_perf_report_argv(recorders.data_path, "--stats"))
    sample_count = int(re.findall(r" SAMPLE events: +(\d+)", stats)[0])
    # The first such line counts records. Those beneath each event count samples.
    lost_count = sum(map(int, re.findall(r"LOST_SAMPLES events: +(\d+)", stats)[1:]))
    return Row(
        (f"samples lost: {label}", losses, f"{lost_count:,} of {sample_count:,}", "", target)
    )


def _measure_slowdown(bench: Bench, script: str) -> Row:
    """Return the slowdown, from timestamps that the workload writes to exclude recorder start-up."""
    timestamp_path = bench.directory / "stamps"
    workload = [
        "sh",
        "-c",
        f"date +%s.%N > {timestamp_path}; {script}; date +%s.%N >> {timestamp_path}",
    ]

    def time_workload(argv: Argv) -> float:
        run_commands(argv)
        started, ended = map(float, timestamp_path.read_text().split())
        return ended - started

    trials = []
    for _ in range(7):
        recorders = RecorderCommands(bench, "-F", "4000", "--", *workload)
        trials.append(
            [
                time_workload(argv)
                for argv in (workload, recorders.opstore_argv, recorders.perf_argv)
            ]
        )
    baseline, *recorded = map(statistics.median, zip(*trials, strict=True))
    opstore_percent, perf_percent = (100 * (item / baseline - 1) for item in recorded)
    difference = opstore_percent - perf_percent
    return Row(
        (
            "slowdown at 4 kHz, every core busy",
            f"{opstore_percent:+.1f}%",
            f"{perf_percent:+.1f}%",
            f"{difference:+.1f} points",
            format_outcome("within 2 points", difference <= 2),
        )
    )


def start_process(argv: Argv) -> subprocess.Popen[bytes]:
    """Start `argv` with its output discarded."""
    return subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _read_cpu_seconds(pid: int) -> float:
    """Return the CPU time of process `pid`, using the clock id that clock_getcpuclockid returns."""
    return time.clock_gettime(~pid << 3 | 2)


def read_memory_mb(pid: int, field: str) -> float:
    """Return `field` of the status of process `pid`, in MB."""
    match = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0  # The process has exited.


def _measure_overhead(bench: Bench, label: str, build_workload: Callable[[int], Argv]) -> Row:
    """Measure once the recorder has started and has read the workload's binaries."""
    warmup_seconds, shares, peaks = 5, [], []
    # The recorder's window is long enough to include its infrequent commits.
    for index, seconds in enumerate((60, 10)):
        workload = build_workload(seconds + warmup_seconds + 2)
        recorders = RecorderCommands(bench, "-F", "1000", "-g", "--", *workload)
        with start_process((recorders.opstore_argv, recorders.perf_argv)[index]) as recorder:
            time.sleep(warmup_seconds)
            start_cpu_seconds = _read_cpu_seconds(recorder.pid)
            time.sleep(seconds)
            shares.append((_read_cpu_seconds(recorder.pid) - start_cpu_seconds) / seconds)
            peaks.append(read_memory_mb(recorder.pid, "VmHWM"))
    cells = (f"{share:.2%}, {peak:.0f} MB" for share, peak in zip(shares, peaks, strict=True))
    outcomes = format_outcome("0.5%", shares[0] <= 0.005), format_outcome("150 MB", peaks[0] <= 150)
    return Row(
        (
            f"the recorder's share of a core at 1 kHz, `-g`, {label}",
            *cells,
            "",
            ", ".join(outcomes),
        ),
        is_perf_faster=shares[1] < shares[0],
    )


def _measure_unwinding(bench: Bench) -> Row:
    workload = ["sh", "-c", f"({COMPILE}) & ({COMPILE}); wait"]
    run_commands(RecorderCommands(bench, *DWARF, "-F", "1000", "--", *workload).opstore_argv)
    losses, target = _read_losses()
    return Row(("samples lost: `--call-graph dwarf`, 1 kHz on every core", losses, "", "", target))


def _read_losses() -> tuple[str, str]:
    """Return the cell of the losses of session `run`, and the outcome of losing none."""
    info = {row["field"]: row["value"] for row in read_rows("opstore", "info", "run")}
    lost_count, sample_count = int(info["lost"]), int(info["samples"])
    return f"{lost_count:,} of {sample_count:,}", format_outcome("none", not lost_count)


def _measure_report_latency(bench: Bench, seconds: int) -> Row:
    timestamp_path = bench.directory / "stamps"
    workload = [
        "sh",
        "-c",
        f'"$@"; date +%s.%N > {timestamp_path}',
        "sh",
        *build_mixed_argv(seconds),
    ]
    recorders = RecorderCommands(bench, "-F", "25000", "--", *workload)

    def measure_latency(*commands: Argv) -> float:
        run_commands(*commands)
        return time.time() - float(timestamp_path.read_text())

    opstore_seconds = measure_latency(
        recorders.opstore_argv, build_argv("opannotate", "run", "--top", "50")
    )
    perf_seconds = measure_latency(
        recorders.perf_argv, build_perf_report_argv(recorders.data_path, "--sort", "dso,sym")
    )
    label = f"from the end of {seconds} s at 25 kHz to a symbol report"
    sides = Measurement(opstore_seconds), Measurement(perf_seconds)
    return build_time_row(label, *sides, Target(2), is_perf=True)
