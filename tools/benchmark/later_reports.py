"""Flat reports on stored sessions, and `diff`."""

import os
from collections.abc import Iterator

from tools.benchmark.bench import (
    SELF_COST_OPTIONS,
    SYMBOL_REPORT_OPTIONS,
    Bench,
    build_perf_report_argv,
    read_rows,
)
from tools.benchmark.results import COMPARISON_HEADER, NO_TARGET, Row, Target, format_outcome
from tools.benchmark.timing import (
    BARE_PYTHON,
    build_argv,
    capture_output,
    compare_times,
    run_commands,
)

# Our command line, the sort keys of perf's report of the same thing, and targets by input.
_REPORTS = (
    ("optime", "dso", {"flat": Target(30)}),
    ("opannotate --top 50", "dso,sym", {"flat": Target(40)}),
    ("opannotate --format csv", "dso,sym", {"flat": Target(20)}),
    ("opannotate --by comm --top 50", "comm,sym", dict.fromkeys(("flat", "deep"), Target(20))),
    ("opannotate -d --top 50", "dso,sym,addr", dict.fromkeys(("flat", "deep"), Target(20))),
)
_MAX_READ_KIB = 64


def measure_later_reports(bench: Bench) -> Iterator[Row]:
    """Yield the times of reports on the newest session of a store."""
    yield COMPARISON_HEADER
    for name in ("deep", "flat"):
        bench.reset_store(name)
        for command, keys, targets in _REPORTS:
            peer = build_perf_report_argv(bench.get_input(name), *SELF_COST_OPTIONS, "-s", keys)
            yield compare_times(
                f"`{command}`, `{name}`: `report -s {keys}`",
                [build_argv(*command.split())],
                [peer],
                targets.get(name, NO_TARGET),
            )
        yield from _measure_time_range(bench, name)
    yield _measure_bytes_read(bench)
    for command, max_slowdown in (("optime", 2.2), ("opannotate --top 50", 3.5)):
        yield _compare_with_start_up(command, "flat", max_slowdown)
    run_commands(bench.build_import_argv("flat-again"))
    yield compare_times(
        "`diff`, `flat` and `flat-again`: `perf diff`",
        [build_argv("opstore", "diff", "flat", "flat-again")],
        [["perf", "diff", bench.get_input("flat"), bench.get_input("flat-again")]],
        Target(20),
    )
    bench.reset_store("symbols")
    yield _compare_with_start_up("opannotate --top 50", "symbols", 6)
    for output_format in ("text", "csv", "json"):
        yield compare_times(
            f"every symbol as {output_format}, `symbols`: `report -s dso,sym`",
            [build_argv("opannotate", "--format", output_format)],
            [build_perf_report_argv(bench.get_input("symbols"), *SYMBOL_REPORT_OPTIONS)],
            Target(max_peak_mb=250),
        )


def _compare_with_start_up(command: str, name: str, max_slowdown: float) -> Row:
    return compare_times(
        f"`{command}`, `{name}`: `python -c pass`",
        [build_argv(*command.split())],
        [BARE_PYTHON],
        Target(max_slowdown=max_slowdown),
    )


def _measure_time_range(bench: Bench, name: str) -> Iterator[Row]:
    """Yield the times of reports on the fifth tenth of input `name`."""
    duration = read_rows("optime", "--by", "time")[-1]["time"]
    time_option = ("--time", f"{0.4 * duration:.1f},{0.5 * duration:.1f}")
    reports = [("", SYMBOL_REPORT_OPTIONS)]
    if name == "deep":
        reports.append((" --inclusive", ("--children", "--no-inline", "-g", "none")))
    for option, peer_options in reports:
        yield compare_times(
            f"`opannotate --time{option} --top 50`, `{name}`: `report --time`",
            [build_argv("opannotate", *time_option, *option.split(), "--top", "50")],
            [build_perf_report_argv(bench.get_input(name), *peer_options, "--time", "10%/5")],
            Target(10),
        )


def _measure_bytes_read(bench: Bench) -> Row:
    """Evict the session `flat` from the page cache, and return how much of it `optime` reads."""
    path = bench.store / "flat.oplive/data.mdb"
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    run_commands(build_argv("optime"))
    read_kib = int(capture_output(["fincore", "-b", "-n", "-o", "RES", path])) // 1024
    target = format_outcome(f"{_MAX_READ_KIB} KiB", read_kib <= _MAX_READ_KIB)
    return Row(("`optime`, `flat`: bytes read", f"{read_kib} KiB", "", "", target))
