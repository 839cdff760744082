"""Real recordings over perf's options: perf.data and `perf script` text must give perf's counts."""

import os
import random
import re
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.children import scale_iterations
from tests.support.commands import read_rows
from tests.support.programs import capture_output
from tests.support.recorders import build_pages

# Each list is one dimension. The first seeds cover every value, and later ones are random.
EVENTS = [
    "-e cpu-clock -F 5000",
    "-e page-faults:u -c 7",
    "-e cpu-clock:u,task-clock -c 200000",
    "-e {cpu-clock,page-faults} -F 3000",
    "-e {cpu-clock,page-faults}:S -c 200000 --no-inherit",
    "-e cpu-clock/period=300000/,minor-faults/period=11,call-graph=fp/",
    "-e page-faults -F 4000",
]
STACKS = ["", "-g", "--call-graph dwarf,1024", "--call-graph fp,4"]
OUTPUTS = ["", "-z", "-o -", "--threads", "-z -o -"]
FLAGS = [
    *("-d", "--sample-cpu", "--switch-events", "-T", "-P", "-k monotonic", "--buildid-mmap"),
    *("-s", "--sample-identifier", "-W", "--user-regs", "--intr-regs", "--all-cgroups"),
    *("--namespaces", "--running-time", "--data-page-size", "--code-page-size", "--transaction"),
]
WORKLOAD = ["touch", "3000", "thread", "1500", "fork", "1500"]
SEED_COUNT = scale_iterations(10, 150)
_SAMPLE_LINE = re.compile(r" *(\d+) +(\d+) +(\S+): +[0-9a-f]+ (.*) \((.*)\)")


class Totals(NamedTuple):
    """Samples and periods by event and tid, and samples by event and symbol of the workload."""

    samples: Counter
    periods: Counter
    symbols: Counter


def generate_options(seed: int) -> list[str]:
    """Return the `perf record` options of `seed`."""
    rng = random.Random(seed)
    options = [
        values[seed % len(values)] if seed < len(EVENTS) else rng.choice(values)
        for values in (EVENTS, STACKS, OUTPUTS)
    ]
    options += [
        flag
        for index, flag in enumerate(FLAGS)
        if index % len(EVENTS) == seed or rng.random() < 0.15
    ]
    return " ".join(options).split()


def strip_modifiers(event: str) -> str:
    return re.split("[:/]", event)[0]


def record_workload(binary: Path, options: list[str]) -> Path:
    """Record `binary` with `options`, and return the path of the recording."""
    command = ["perf", "record", "-N", "--no-bpf-event", "-o", "perf.data", *options]
    command += ["--", binary, *WORKLOAD]
    completed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    assert completed.returncode == 0, completed.stderr
    if "-o" in options:
        Path("perf.data").write_bytes(completed.stdout)
    return Path("perf.data")


def read_perf_totals(path: Path, binary: Path) -> Totals:
    """Return the totals of the samples that perf lists."""
    totals = Totals(Counter(), Counter(), Counter())
    text = capture_output("perf", "script", "-i", path, "-G", "-F", "tid,period,event,ip,sym,dso")
    for line in text.splitlines():
        tid, period, event, symbol, image = _SAMPLE_LINE.match(line).groups()
        event = strip_modifiers(event)
        totals.samples[event, int(tid)] += 1
        totals.periods[event, int(tid)] += int(period)
        totals.symbols[event, symbol] += image == str(binary) and symbol in ("touch", "fault")
    return totals


def read_opstore_totals(path: Path) -> Totals:
    """Return the totals that opstore reports for `path`."""
    totals = Totals(Counter(), Counter(), Counter())
    for row in read_rows("opannotate", path, "--by", "tid"):
        event = strip_modifiers(row["event"])
        totals.samples[event, row["tid"]] += row["samples"]
        totals.periods[event, row["tid"]] += row["period"]
        if row["symbol"] in ("touch", "fault"):
            totals.symbols[event, row["symbol"]] += row["samples"]
    return totals


@pytest.fixture(scope="module")
def binary(tmp_path_factory, recorded):
    return build_pages(tmp_path_factory.mktemp("pages"))


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_a_recording_and_its_text_give_perfs_counts(seed, binary, subtests):
    options = generate_options(seed)
    data_path = record_workload(binary, options)
    expected = read_perf_totals(data_path, binary)
    assert expected.samples.total() > 10
    text_path = Path("script.txt")
    text_path.write_bytes(os.fsencode(capture_output("perf", "script", "-i", data_path)))
    for path in (data_path, text_path):
        with subtests.test(f"{path}: {' '.join(options)}"):
            assert read_opstore_totals(path) == expected
