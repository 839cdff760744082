"""The benchmark's fixed workloads, each recorded once with perf."""

import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parent / "programs"


def build_mixed_argv(seconds: int, worker_count: int = 2) -> list[str]:
    """Return the command line that runs the mixed workload for `seconds`."""
    return ["sh", str(PROGRAMS / "mixed.sh"), str(seconds), str(worker_count), sys.executable]


def build_service_argv(seconds: int) -> list[str]:
    """Return the command line of one Python process that works for `seconds`."""
    return [sys.executable, str(PROGRAMS / "service.py"), str(seconds)]


COMPILE = f"for i in 1 2 3 4 5 6; do g++ -O2 -c {PROGRAMS / 'catalog.cpp'} -o /dev/null; done"
# Two workers at 5 kHz for 25 s give 250,000 samples, of 8.4 kB each.
PARALLEL_COMPILE = (
    "for worker in 1 2; do timeout 25 sh -c "
    f"'while :; do g++ -O2 -pipe -S {PROGRAMS / 'catalog.cpp'} -o /dev/null; done' & done; wait"
)
NODE_SERVICE = [
    "node",
    "--perf-basic-prof",
    "--no-logfile-per-isolate",
    "--logfile=/dev/null",
    str(PROGRAMS / "orders.js"),
]
DWARF = ["--call-graph", "dwarf"]
WORKLOADS = {
    "tiny": ["-F", "1000", "--", sys.executable, str(PROGRAMS / "words.py")],
    "everyday": ["-F", "4000", "--", *build_mixed_argv(5, worker_count=1)],
    "everyday-stacks": ["-g", "-F", "10000", "--", *build_mixed_argv(5)],
    "dwarf-mixed": [*DWARF, "-F", "4000", "-m", "16M", "--", *build_mixed_argv(5, worker_count=1)],
    "node-service": ["-g", "-F", "1000", "--", *NODE_SERVICE],
    "short-processes": ["-F", "1000", "--", *build_mixed_argv(600, worker_count=1)],
    "flat": ["-F", "20000", "--", *build_mixed_argv(56)],
    "flat-again": ["-F", "20000", "--", *build_mixed_argv(56)],
    "flat-10x": ["-F", "20000", "--", *build_mixed_argv(560)],
    "python": ["-F", "20000", "--", sys.executable, str(PROGRAMS / "words.py")],
    "deep": ["-g", "-F", "10000", "--", "go", "build", "-a", "std"],
    "dwarf": [*DWARF, "-F", "4000", "-m", "16M", "--", "sh", "-c", COMPILE],
    "dwarf-2gb": [*DWARF, "-F", "5000", "-m", "128M", "--", "sh", "-c", PARALLEL_COMPILE],
}


def get_or_record_input(directory: Path, name: str) -> Path:
    """Return the path of input `name` in `directory`, recording it if it is missing."""
    path = directory / f"{name}.data"
    if not path.exists() and name not in WORKLOADS:
        # Another process builds it, because children inherit this one's peak memory.
        builder = [sys.executable, "-m", "tools.benchmark.synthetic_inputs", directory, name]
        subprocess.run(builder, check=True)
    if not path.exists():
        print(f"recording {name} ...", file=sys.stderr)
        partial_path = path.with_suffix(".partial")
        command = [
            "perf",
            "record",
            "-q",
            "-e",
            "cpu-clock",
            "-o",
            str(partial_path),
            *WORKLOADS[name],
        ]
        subprocess.run(command, check=True, cwd=directory, stdout=subprocess.DEVNULL)
        partial_path.rename(path)
    return path
