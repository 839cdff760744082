"""Call graphs on the deep input."""

from collections.abc import Iterator

from tools.benchmark.bench import Bench, build_perf_report_argv
from tools.benchmark.results import COMPARISON_HEADER, Row, Target
from tools.benchmark.timing import build_argv, compare_times

SYMBOL = "runtime.mallocgc"
# Our options, those of perf's fastest report of the same thing, and the target ratio.
_REPORTS = (
    ("--inclusive", "--children -g none", 50),
    ("-c -i SYMBOL", "--children -g none", 50),
    ("--inclusive --focus SYMBOL", "--children -g none -p SYMBOL -x", 20),
    ("--tree", "--no-children -s comm -g caller", 20),
    ("--inverted", "--no-children -s sym -g callee", 20),
)


def measure_call_graphs(bench: Bench) -> Iterator[Row]:
    """Yield the times of call-graph reports."""
    yield COMPARISON_HEADER
    path = bench.get_input("deep")
    yield compare_times(
        "`import`, then `-c`: `report` with its graph",
        [bench.build_import_argv("deep"), build_argv("opannotate", "-c")],
        [build_perf_report_argv(path, "--no-inline")],
        Target(10, max_peak_mb=500),
        bench.clear_store,
    )
    for options, peer_options, min_ratio in _REPORTS:
        ours, peer = (text.replace("SYMBOL", SYMBOL).split() for text in (options, peer_options))
        yield compare_times(
            f"`{options}`: `report {peer_options}`",
            [build_argv("opannotate", *ours)],
            [build_perf_report_argv(path, "--no-inline", *peer)],
            Target(min_ratio),
        )
