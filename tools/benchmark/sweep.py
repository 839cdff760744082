"""Every command, format and API call, once each, on every size and shape of input."""

import shutil
import sys
from collections.abc import Iterator

from tools.benchmark.bench import Bench, read_rows
from tools.benchmark.results import (
    Row,
)
from tools.benchmark.timing import Argv, build_argv, run_commands

SYNTHETIC_INPUTS = ("processes", "images", "symbols", "stacks", "maps")
INPUTS = ("everyday", "flat-again", "flat-10x", "deep", *SYNTHETIC_INPUTS)
_API_CALLS = ("totals()", "symbols(top=50)", "addresses(top=50)", "inclusive(top=50)")
_EXPORT_FORMATS = ("pprof", "folded", "callgrind", "parquet", "svg", "speedscope", "otlp")


def iter_commands(bench: Bench, has_stacks: bool) -> Iterator[tuple[str, Argv | None]]:
    """Yield the label and command line of each benchmark, or None where stacks are missing."""
    output_path = bench.store / "out"
    yield "`optime`", build_argv("optime")
    yield "`optime --by pid`", build_argv("optime", "--by", "pid")
    yield "`optime --by time`", build_argv("optime", "--by", "time")
    yield "`opannotate --top 50`", build_argv("opannotate", "--top", "50")
    for name in ("text", "json"):
        yield f"every symbol, {name}", build_argv("opannotate", "--format", name)
    yield "`--by comm --top 50`", build_argv("opannotate", "--by", "comm", "--top", "50")
    top_symbol = read_rows("opannotate", "--top", "1")[0]["symbol"]
    for options in (["-d"], ["--lines"], ["--inline"]):
        yield f"`{options[0]} --top 50`", build_argv("opannotate", *options, "--top", "50")
    yield "`-s -a -i SYMBOL`", build_argv("opannotate", "-s", "-a", "-i", top_symbol)
    for option in ("--inclusive", "-c", "--tree", "--inverted"):
        yield f"`{option}`", build_argv("opannotate", option) if has_stacks else None
    for call in _API_CALLS:
        argv = [sys.executable, "-P", "-c", f"import opstore; list(opstore.open().{call})"]
        yield f"API: `{call}`", argv if has_stacks or "inclusive" not in call else None
    yield "`diff`", build_argv("opstore", "diff", "one", "one", "--top", "50")
    for name in _EXPORT_FORMATS:
        yield (
            f"`export --to {name}`",
            build_argv("opstore", "export", "--to", name, "-o", f"{output_path}.{name}"),
        )
    yield "`view`", build_argv("opstore", "view", "-o", f"{output_path}.html")
    for command in ("info", "verify", "symbolize", "freeze", "gc"):
        yield f"`{command}`", build_argv("opstore", command)
    yield "`archive`", build_argv("opstore", "archive", "-o", f"{output_path}.tar.zst")


def measure_all_commands(bench: Bench) -> Iterator[Row]:
    """Yield the time and peak memory of every command on every input."""
    cells: dict[str, list[str]] = {}
    for name in INPUTS:
        path = bench.get_input(name)
        bench.clear_store()

        def time_command(label: str, argv: Argv | None) -> None:
            measurement = run_commands(argv) if argv else None
            cells.setdefault(label, []).append(
                f"{measurement.seconds:.2f}, {measurement.peak_mb:.0f}" if measurement else ""
            )

        time_command(
            "perf `report --sort dso,sym -g none`",
            ["perf", "report", "-i", path, "--stdio", "--sort", "dso,sym", "-g", "none"],
        )
        time_command("`import`", build_argv("opstore", "import", path, "--name", "one"))
        for label, argv in iter_commands(bench, name in ("deep", "stacks")):
            time_command(label, argv)
        shutil.rmtree(bench.store)
    yield Row(("job", *(f"`{name}`" for name in INPUTS)))
    for label, times in cells.items():
        yield Row((label, *times))
