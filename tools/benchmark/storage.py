"""A store with a month of epochs, freezing, and archives."""

from collections.abc import Iterator
from pathlib import Path

from tools.benchmark.bench import Bench
from tools.benchmark.results import (
    COMPARISON_HEADER,
    Row,
    Target,
    build_latency_row,
    compare_sizes,
)
from tools.benchmark.timing import (
    BARE_PYTHON,
    build_argv,
    compare_times,
    measure_alternately,
    run_commands,
)

EPOCH_COUNT = 4320


def measure_storage(bench: Bench) -> Iterator[Row]:
    """Yield the times of commands on `EPOCH_COUNT` sessions, and of `freeze` and `archive`."""
    yield COMPARISON_HEADER
    bench.clear_store()
    # Distinct sessions with real images: the large input, split into EPOCH_COUNT epochs.
    epoch_options = ["--time", "0,540", "--epoch-every", f"{540 / EPOCH_COUNT}s"]
    run_commands([*bench.build_import_argv("flat-10x", "epoch"), *epoch_options])
    epochs = f"{len(list(bench.store.glob('*.opsnap'))):,} epochs"
    for label, argv, max_slowdown in (
        (f"`ls` of {epochs}", build_argv("opstore", "ls"), 30),
        ("`optime` over them all", build_argv("optime", "session:*"), 30),
        ("`optime` on the last", build_argv("optime"), None),
    ):
        target = Target(max_slowdown=max_slowdown)
        yield compare_times(f"{label}: `python -c pass`", [argv], [BARE_PYTHON], target)
    page_options = ("-o", bench.directory / "epochs.html", "--force")
    for label, argv, max_seconds in (
        ("opannotate --top 50", build_argv("opannotate", "session:*", "--top", "50"), None),
        ("view", build_argv("opstore", "view", "session:*", *page_options), 3),
    ):
        [result] = measure_alternately([[argv]])
        yield build_latency_row(f"`{label}` of {epochs}", result.seconds, max_seconds)

    yield compare_times(
        "`freeze`, `flat`: our `import`",
        [build_argv("opstore", "freeze", "flat")],
        [bench.build_import_argv("flat", "again")],
        Target(1),
        lambda: bench.reset_store("flat"),
    )
    flat_path, archive = bench.get_input("flat"), bench.directory / "flat.tar.zst"
    yield compare_times(
        "`archive`, `flat`: `perf archive`",
        [build_argv("opstore", "archive", "flat", "-o", archive, "--force")],
        [["perf", "archive", flat_path]],
        Target(2),
    )
    perf_archive = Path(f"{flat_path}.tar.bz2")
    sizes = archive.stat().st_size, perf_archive.stat().st_size + flat_path.stat().st_size
    yield compare_sizes("that archive: perf's, with the perf.data", *sizes, Target(1))
    archive.unlink()
    perf_archive.unlink()
