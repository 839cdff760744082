"""The false-positive rate of `diff` on real runs of the same program."""

import json
import random
import subprocess
from collections import Counter
from collections.abc import Iterator

from tools.benchmark.bench import Bench
from tools.benchmark.results import (
    Row,
)
from tools.benchmark.timing import build_argv, run_commands

# About half a second in all, in functions whose costs fall off as 1/n.
_FUNCTION_COUNT = 40
_ITERATION_COUNT = 200_000_000
_REGRESSION_STATUS = 3


def _generate_source() -> str:
    lines = ["static volatile unsigned long sink;"]
    for index in range(1, _FUNCTION_COUNT + 1):
        loop = f"for (long i = 0; i < {_ITERATION_COUNT // index}; i++) sink = sink * 3 + i;"
        lines.append(f"__attribute__((noinline)) void step{index}(void) {{ {loop} }}")
    calls = " ".join(f"step{index}();" for index in range(1, _FUNCTION_COUNT + 1))
    return "\n".join([*lines, f"int main(void) {{ {calls} }}\n"])


def _record_runs(bench: Bench, run_count: int) -> list[str]:
    program, data_path = bench.directory / "steady", bench.directory / "steady.data"
    program.with_suffix(".c").write_text(_generate_source())
    run_commands(["gcc", "-O1", program.with_suffix(".c"), "-o", program])
    bench.clear_store()
    names = [f"run-{index}" for index in range(run_count)]
    options = ["-N", "--no-bpf-event", "-e", "cpu-clock:u", "-F", "10000", "-o", data_path]
    for name in names:
        run_commands(
            ["perf", "record", *options, "--", program],
            build_argv("opstore", "import", data_path, "--name", name),
        )
    return names


def _classify_diff(before: list[str], after: list[str]) -> Counter[str]:
    selectors = (f"session:{','.join(names)}" for names in (before, after))
    argv = build_argv("opstore", "diff", *selectors, "--fail-above", "5", "--format", "json")
    result = subprocess.run(argv, capture_output=True, text=True)
    if not result.stdout:
        raise SystemExit(result.stderr)
    return Counter(
        flagged=any(row["verdict"] != "same" for row in json.loads(result.stdout)["rows"]),
        tripped=result.returncode == _REGRESSION_STATUS,
        undecided=result.returncode == 1,
    )


def measure_false_positives(
    bench: Bench, recording_count: int = 20, comparison_count: int = 60
) -> Iterator[Row]:
    """Yield how often `diff` reports a change between random groups of identical runs."""
    names, rng = _record_runs(bench, recording_count), random.Random(0)
    yield Row(("runs a side", "flag anything", "trip a 5% gate", "cannot be judged"))
    for group_size in (1, 3, 5):
        counts: Counter[str] = Counter()
        for _ in range(comparison_count):
            sampled_names = rng.sample(names, 2 * group_size)
            counts += _classify_diff(sampled_names[:group_size], sampled_names[group_size:])
        shares = (counts[name] / comparison_count for name in ("flagged", "tripped", "undecided"))
        yield Row((str(group_size), *(f"{share:.0%}" for share in shares)))
