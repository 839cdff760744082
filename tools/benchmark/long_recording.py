"""The memory of a recorder that sees many processes and ends many epochs."""

import sys
import time
from collections.abc import Iterator

from tools.benchmark.bench import Bench, read_rows
from tools.benchmark.recording import RecorderCommands, read_memory_mb, start_process
from tools.benchmark.results import COMPARISON_HEADER, Row, format_outcome

_SPAWN_SCRIPT = """import os, sys, time
count, seconds, started = int(sys.argv[1]), float(sys.argv[2]), time.monotonic()
for n in range(count):
    os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)
    time.sleep(max(started + seconds * n / count - time.monotonic(), 0))"""


def measure_long_recording(
    bench: Bench, seconds: int = 150, epoch_count: int = 500, process_count: int = 100_000
) -> Iterator[Row]:
    """Yield the recorder's peak memory in each quarter of a recording."""
    yield COMPARISON_HEADER
    workload = [sys.executable, "-c", _SPAWN_SCRIPT, str(process_count), str(seconds)]
    options = ["-F", "1000", "--epoch-every", f"{seconds / epoch_count}s", "--", *workload]
    readings = []
    with start_process(RecorderCommands(bench, *options).opstore_argv) as recorder:
        while recorder.poll() is None:
            readings.append(read_memory_mb(recorder.pid, "VmRSS"))
            time.sleep(seconds / 200)
    if recorder.returncode:
        raise SystemExit("the recorder of epochs failed")
    peaks = [max(readings[len(readings) * n // 4 : len(readings) * (n + 1) // 4]) for n in range(4)]
    frozen_count = len(read_rows("opstore", "ls"))
    label = f"memory in each quarter of {frozen_count:,} epochs and {process_count:,} processes"
    cell = ", ".join(f"{peak:.0f}" for peak in peaks) + " MB"
    yield Row((label, cell, "", "", format_outcome("150 MB", max(peaks) <= 150)))
