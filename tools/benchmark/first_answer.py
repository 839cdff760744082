"""The first report on a recording, and its import."""

import sys
from collections.abc import Iterator

from tools.benchmark.bench import SYMBOL_REPORT_OPTIONS, Bench, build_perf_report_argv
from tools.benchmark.results import COMPARISON_HEADER, Row, Target
from tools.benchmark.timing import build_argv, compare_times, run_commands

_MIN_REPORT_RATIOS = {
    "tiny": None,
    "everyday": 1,
    "everyday-stacks": 1,
    "flat": 5,
    "deep": 1.5,
    "dwarf-mixed": 0.7,
}
_IMPORT_TARGETS = {
    "everyday": Target(),
    "flat": Target(2, max_peak_mb=200),
    "flat-10x": Target(2, max_peak_mb=200),
    "deep": Target(max_peak_mb=500),
    "processes": Target(1),
    "images": Target(1),
    "stacks": Target(1),
    "dwarf-mixed": Target(2, max_peak_mb=300),
    "dwarf": Target(2, max_peak_mb=300),
    "dwarf-2gb": Target(2, max_peak_mb=300),
}


def measure_first_reports(bench: Bench) -> Iterator[Row]:
    """Yield the times of `opannotate FILE`: with an empty cache, with its binaries, and again."""
    yield COMPARISON_HEADER
    for name, min_ratio in _MIN_REPORT_RATIOS.items():
        path = bench.get_input(name)
        report = [build_argv("opannotate", path, "--top", "50")]
        peer = [build_perf_report_argv(path, *SYMBOL_REPORT_OPTIONS)]
        label = f"first report, `{name}`"
        yield compare_times(f"{label}, empty cache", report, peer, prepare=bench.clear_cache)
        # Touching the recording makes it new to the cache, which keeps only the binaries' entries.
        yield compare_times(label, report, peer, Target(min_ratio), path.touch)
        if name == "tiny":
            numpy = [[sys.executable, "-c", "import numpy"]]
            target = Target(max_slowdown=1.5)
            yield compare_times(f"{label}: `import numpy`", report, numpy, target, path.touch)
        run_commands(*report)
        yield compare_times(f"second report, `{name}`", report, peer)


def measure_imports(bench: Bench) -> Iterator[Row]:
    """Yield the times of `opstore import` into an empty store."""
    yield COMPARISON_HEADER
    for name, target in _IMPORT_TARGETS.items():
        path = bench.get_input(name)
        # An import keeps the stacks, so its peer reads them too: `--no-children` would skip them.
        peer = build_perf_report_argv(path, "--sort", "dso,sym", "-g", "none")
        label = f"`import`, `{name}`"
        if name.startswith("dwarf"):
            peer, label = ["perf", "script", "--no-inline", "-i", path], f"{label}: `script`"
        bench.reset_store(name)
        argv = bench.build_import_argv(name)
        yield compare_times(label, [argv], [peer], target, bench.clear_store)
