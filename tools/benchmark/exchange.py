"""Import and export of other tools' formats, and merging compared with pprof."""

import shutil
import sys
from collections.abc import Iterator

from tools.benchmark.bench import Bench
from tools.benchmark.results import (
    COMPARISON_HEADER,
    Row,
    Target,
)
from tools.benchmark.timing import (
    build_argv,
    capture_output,
    compare_times,
    run_commands,
)

PROFILE_COUNT = 1000
EXPORT_SCRIPT = """
import sys, opstore
for name in sys.argv[2:]:
    opstore.open(name).export("pprof", f"{sys.argv[1]}/{name}.pb.gz")
"""


def measure_formats(bench: Bench) -> Iterator[Row]:
    """Yield the timings of folded export, pprof import and `merge`."""
    yield COMPARISON_HEADER
    # `go tool` would first check its build cache, so run pprof itself.
    pprof = capture_output(["go", "tool", "-n", "pprof"]).strip()
    deep_path, output_directory = bench.get_input("deep"), bench.directory / "exports"
    output_directory.mkdir(exist_ok=True)
    import_and_export = [
        bench.build_import_argv("deep"),
        build_argv("opstore", "export", "--to", "folded", "-o", "-"),
    ]
    yield compare_times(
        "`import`, then folded: `perf script`",
        import_and_export,
        [["perf", "script", "-i", deep_path]],
        Target(2),
        bench.clear_store,
    )

    profile = output_directory / "deep.pb.gz"
    run_commands(build_argv("opstore", "export", "--to", "pprof", "-o", profile, "--force"))
    top_argv, report_argv = (
        [pprof, "-top", "-symbolize=none", profile],
        build_argv("opannotate", "--top", "50"),
    )
    import_and_report = [build_argv("opstore", "import", profile), report_argv]
    yield compare_times(
        "`import` of pprof, then top symbols: `pprof -top`",
        import_and_report,
        [top_argv],
        Target(1),
        bench.clear_store,
    )
    yield compare_times("a later report: `pprof -top`", [report_argv], [top_argv], Target(10))

    bench.clear_store()
    run_commands(
        [
            *bench.build_import_argv("flat-10x", "epoch"),
            "--time",
            f"0,{PROFILE_COUNT / 4}",
            "--epoch-every",
            "0.25s",
        ]
    )
    names = sorted(path.stem for path in bench.store.glob("*.opsnap"))
    run_commands([sys.executable, "-P", "-c", EXPORT_SCRIPT, output_directory, *names])
    peer_argv = [
        pprof,
        "-proto",
        "-symbolize=none",
        *(output_directory / f"{name}.pb.gz" for name in names),
    ]
    merge_argv = build_argv("opstore", "merge", "epoch-*", "--name", "merged")
    merged_path = bench.store / "merged.opsnap"
    label = f"`merge` of {len(names):,} snapshots: `pprof -proto`"
    yield compare_times(
        label,
        [merge_argv],
        [peer_argv],
        Target(5, max_peak_mb=300),
        lambda: merged_path.unlink(missing_ok=True),
    )
    shutil.rmtree(output_directory)
