"""Compiles the programs in tests/programs, records them with perf, and asks perf about them."""

import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from tests.support.machine import require_program, skip_or_fail

SOURCES = Path(__file__).resolve().parents[1] / "programs"
_COMPILERS = {".c": "gcc", ".cpp": "g++"}


def capture_output(program: str, *arguments: object, cwd: Path | None = None) -> str:
    command = [require_program(program), *map(str, arguments)]
    completed = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True)
    assert completed.returncode == 0, completed.stderr.decode(errors="replace")
    return os.fsdecode(completed.stdout)


def compile_program(source: str, directory: Path, *flags: str) -> Path:
    """Copy a source into the directory, and build it there."""
    copy = Path(shutil.copy(SOURCES / source, directory))
    compiler, binary = _COMPILERS[copy.suffix], copy.with_suffix("")
    options = ["-O1", "-g", "-fno-omit-frame-pointer", "-Wl,--build-id", *flags]
    capture_output(compiler, *options, copy, "-o", binary, cwd=directory)
    return binary


def record_with_perf(binary: Path, *options: str, events: str = "cpu-clock:u") -> Path:
    data = binary.parent / "perf.data"
    common = ["--no-buildid-cache", "--no-bpf-event", "-F", "5000", "-e", events]
    capture_output("perf", "record", *common, *options, "-o", data, "--", binary)
    return data


def run_perf_report(data: Path, *keys: str) -> dict[tuple[str, ...], int]:
    """Return perf's sample counts by those sort keys, with names left mangled."""
    options = ["--stdio", "--no-children", "--no-demangle", "-g", "none", "-t", "\t"]
    fields = ["--sort", ",".join(keys), "-F", ",".join(["sample", *keys])]
    counts = Counter()
    for line in capture_output("perf", "report", "-i", data, *options, *fields).splitlines():
        if line.strip() and not line.startswith("#"):
            samples, *cells = (cell.strip() for cell in line.split("\t"))
            counts[tuple(cell.removeprefix("[.] ") for cell in cells)] += int(samples)
    return dict(counts)


def count_perf_symbols(data: Path, binary: Path) -> dict[str, int]:
    counts = run_perf_report(data, "dso", "sym")
    return {symbol: count for (image, symbol), count in counts.items() if image == binary.name}


class Recorder:
    """Builds and records each variant of a program once. Tests must not change the results."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._made: dict[tuple, tuple[Path, Path]] = {}
        probe = [
            require_program("perf"),
            "record",
            "-N",
            "-e",
            "cpu-clock:u",
            "-o",
            "probe.data",
            "true",
        ]
        completed = subprocess.run(probe, cwd=directory, capture_output=True, text=True)
        if completed.returncode:
            skip_or_fail(f"perf cannot record here: {completed.stderr.strip()}")

    def __call__(
        self,
        source: str,
        flags: tuple[str, ...] = (),
        options: tuple[str, ...] = (),
        events: str = "cpu-clock:u",
    ) -> tuple[Path, Path]:
        """Return the binary and its recording."""
        key = (source, flags, options, events)
        if key not in self._made:
            directory = self._directory / str(len(os.listdir(self._directory)))
            directory.mkdir()
            binary = compile_program(source, directory, *flags)
            self._made[key] = binary, record_with_perf(binary, *options, events=events)
        return self._made[key]
