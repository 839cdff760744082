"""The size of each real input, and a check that opstore and perf count its samples alike."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tools.benchmark.bench import SELF_COST_OPTIONS, Bench, build_perf_report_argv, read_rows
from tools.benchmark.results import Row
from tools.benchmark.timing import capture_output

_INPUT_NAMES = (
    "tiny",
    "everyday",
    "everyday-stacks",
    "dwarf-mixed",
    "flat",
    "flat-again",
    "deep",
    "dwarf",
)
_COUNT_OPTIONS = (*SELF_COST_OPTIONS, "-F", "sample,dso", "-q")


def describe_inputs(bench: Bench) -> Iterator[Row]:
    """Yield the statistics of each input. Exit if the counts by image differ from perf's."""
    yield Row(("input", "MB", "samples", "addresses", "stacks", "processes", "threads"))
    for name in _INPUT_NAMES:
        path = bench.get_input(name)
        bench.reset_store(name)
        perf_counts: Counter[str] = Counter()
        report = capture_output(build_perf_report_argv(path, *_COUNT_OPTIONS, "-w", "20,200"))
        for sample_count, image, *_ in filter(None, map(str.split, report.splitlines())):
            perf_counts[image.replace("kernel.kallsyms", "kernel")] += int(sample_count)
        counts: Counter[str] = Counter()
        for row in read_rows("optime", name):
            counts[os.path.basename(row["image"])] += row["samples"]
        if counts != perf_counts:
            difference = counts - perf_counts, perf_counts - counts
            raise SystemExit(f"opstore and perf disagree on {name}: {difference}")
        script = Path(__file__).with_name("input_statistics.py")
        statistics = capture_output([sys.executable, "-P", script, name]).split()
        size = f"{path.stat().st_size / 1e6:,.2f}"
        yield Row((f"`{name}`", size, f"{counts.total():,}", *statistics))
