"""Runs commands alternately, and compares their times."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.benchmark.results import NO_TARGET, Row, Target, format_milliseconds, format_time_ratio

type Argv = Sequence[str | Path]
BIN_DIRECTORY = Path(sys.executable).parent
BARE_PYTHON = [sys.executable, "-c", "pass"]
_MIN_RUN_COUNT, _MAX_RUN_COUNT = 5, 31
_MIN_SECONDS, _MAX_SECONDS = 2, 8


@dataclass
class Measurement:
    """The elapsed time and peak resident memory of a command sequence."""

    seconds: float
    peak_mb: float = 0


def build_argv(program: str, *arguments: str | Path) -> Argv:
    """Return the command line of `program` in this interpreter's environment."""
    return [BIN_DIRECTORY / program, *arguments]


def capture_output(argv: Argv) -> str:
    """Run `argv` and return its stdout. Raise an error if it fails."""
    return subprocess.run(argv, check=True, capture_output=True, text=True, errors="replace").stdout


def run_commands(*commands: Argv) -> Measurement:
    """Run `commands` sequentially with their output discarded. Exit if one fails."""
    redirections = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    start_time, peak = time.perf_counter(), 0
    for argv in commands:
        pid = os.posix_spawnp(argv[0], list(argv), os.environ, file_actions=redirections)
        _, status, usage = os.wait4(pid, 0)
        if status:
            raise SystemExit(f"failed: {' '.join(map(str, argv))}")
        peak = max(peak, usage.ru_maxrss)
    return Measurement(time.perf_counter() - start_time, peak * 1024 / 1e6)


def measure_alternately(
    sides: Sequence[Sequence[Argv]], prepare: Callable[[], object] = lambda: None
) -> list[Measurement]:
    """Return each side's median time and highest peak. `prepare` precedes each run of the first.

    Quick sides run more than `_MIN_RUN_COUNT` times, and a side stops after `_MAX_SECONDS`.
    """
    runs: list[list[Measurement]] = [[] for _ in sides]
    deadline = time.monotonic() + _MIN_SECONDS
    for run_index in range(_MAX_RUN_COUNT):
        if run_index >= _MIN_RUN_COUNT and time.monotonic() > deadline:
            break
        for commands, results in zip(sides, runs, strict=True):
            if sum(result.seconds for result in results) < _MAX_SECONDS:
                if results is runs[0]:
                    prepare()
                results.append(run_commands(*commands))
    return [
        Measurement(
            statistics.median(result.seconds for result in results),
            max(result.peak_mb for result in results),
        )
        for results in runs
    ]


def compare_times(
    label: str,
    opstore_commands: Sequence[Argv],
    peer_commands: Sequence[Argv],
    target: Target = NO_TARGET,
    prepare: Callable[[], object] = lambda: None,
) -> Row:
    """Return the row of two median times. `prepare` runs, untimed, before each opstore run."""
    ours, peer = measure_alternately([opstore_commands, peer_commands], prepare)
    return build_time_row(label, ours, peer, target, is_perf=peer_commands[0][0] == "perf")


def build_time_row(
    label: str, ours: Measurement, peer: Measurement, target: Target, is_perf: bool
) -> Row:
    """Return the row of two measurements. A `peak_mb` of 0 is not shown."""
    ratio = peer.seconds / ours.seconds
    cells = (
        format_milliseconds(side.seconds) + (f", {side.peak_mb:,.0f} MB" if side.peak_mb else "")
        for side in (ours, peer)
    )
    return Row(
        (label, *cells, format_time_ratio(ratio), target.format_outcome(ratio, ours.peak_mb)),
        is_perf_faster=is_perf and ratio < 1,
    )
