"""Source, assembly and line reports, with and without cached lines."""

from collections.abc import Iterator

from tools.benchmark.bench import Bench, build_perf_report_argv
from tools.benchmark.results import COMPARISON_HEADER, Row, Target
from tools.benchmark.timing import BARE_PYTHON, build_argv, compare_times

SYMBOL = "_PyEval_EvalFrameDefault"


def measure_listings(bench: Bench) -> Iterator[Row]:
    """Yield the times of listings and of `--lines`."""
    yield COMPARISON_HEADER
    bench.reset_store("flat")
    annotate = ["perf", "annotate", "-i", bench.get_input("flat"), "--stdio", "-s", SYMBOL]
    assembly, source = ([build_argv("opannotate", option, "-i", SYMBOL)] for option in ("-a", "-s"))
    yield compare_times("`-a -i SYMBOL`: `annotate -s`", assembly, [annotate], Target(3))
    peer = [[*annotate, "-l"]]
    yield compare_times(
        "`-s -i SYMBOL`, cold: `annotate -l`", source, peer, Target(2), bench.clear_saved_reports
    )
    yield compare_times("`-s -i SYMBOL`, again: `annotate -l`", source, peer, Target(4))
    bench.reset_store("python")
    lines = [build_argv("opannotate", "--lines")]
    yield compare_times(
        "`--lines`, `python`, cold: `report -s srcline`",
        lines,
        [build_perf_report_argv(bench.get_input("python"), "--sort", "srcline")],
        Target(20),
        bench.clear_saved_reports,
    )
    yield compare_times(
        "`--lines`, `python`, again: `python -c pass`", lines, [BARE_PYTHON], Target(max_slowdown=5)
    )
