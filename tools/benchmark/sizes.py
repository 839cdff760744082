"""The sizes of snapshots, against the recordings that they replace."""

import sys
from collections.abc import Iterator
from pathlib import Path

from tools.benchmark.bench import Bench
from tools.benchmark.results import COMPARISON_HEADER, Row, Target, compare_sizes
from tools.benchmark.timing import build_argv, run_commands

_APPEND_COUNT = 1000
_APPEND_SCRIPT = """import sys
from opstore.cli.main import main
for _ in range(int(sys.argv[2])):
    assert not main("opstore", ["import", sys.argv[1], "--append", "--name", "appended"])"""


def measure_sizes(bench: Bench) -> Iterator[Row]:
    """Yield the size of each input's snapshot."""
    yield COMPARISON_HEADER
    compressed_path = bench.directory / "compressed.zst"
    for name, options, min_ratio in (
        ("flat", "", 8),
        ("flat", "--time-resolution none", 20),
        ("deep", "", 3.5),
    ):
        run_commands(["zstd", "-3", "-f", bench.get_input(name), "-o", compressed_path])
        yield compare_sizes(
            f"`{name}`{options and f', `{options}`'}: its perf.data with zstd -3",
            _measure_snapshot_size(bench, bench.get_input(name), *options.split()),
            compressed_path.stat().st_size,
            Target(min_ratio),
        )
    compressed_path.unlink()
    for name, min_ratio in (("dwarf", 500), ("node-service", 100), ("short-processes", 100)):
        path = bench.get_input(name)
        sizes = _measure_snapshot_size(bench, path), path.stat().st_size
        yield compare_sizes(f"`{name}`: its perf.data", *sizes, Target(min_ratio))
    yield _measure_appends(bench)


def _measure_snapshot_size(bench: Bench, path: Path, *options: str) -> int:
    bench.clear_store()
    run_commands(build_argv("opstore", "import", path, "--name", "one", *options))
    return _freeze_session(bench, "one")


def _freeze_session(bench: Bench, name: str) -> int:
    """Freeze session `name` and return its size in bytes."""
    run_commands(build_argv("opstore", "freeze", name))
    return (bench.store / f"{name}.opsnap").stat().st_size


def _measure_appends(bench: Bench) -> Row:
    path = bench.directory / "profile.folded"
    source = bench.get_input("everyday-stacks")
    run_commands(build_argv("opstore", "export", source, "--to", "folded", "-o", path, "--force"))
    single_size = _measure_snapshot_size(bench, path)
    run_commands([sys.executable, "-P", "-c", _APPEND_SCRIPT, path, str(_APPEND_COUNT)])
    label = f"{_APPEND_COUNT:,} appends of one folded profile: the snapshot of one"
    sizes = _freeze_session(bench, "appended"), single_size
    return compare_sizes(label, *sizes, Target(max_slowdown=2))
