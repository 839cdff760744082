"""`--top` from stored first rows equals the first rows of the full report."""

import random

import pytest

import opstore
from opstore.encoding.segment import Segment
from tests.support.commands import read_report, run_checked


@pytest.mark.parametrize(
    "options", [["--top", "1000"], ["--top", "7", "--relative"], ["-t", "0.2"]], ids=str
)
def test_top_rows_need_no_symbol_table(options, monkeypatch):
    rng = random.Random(1)
    names = [f"function_{index}" for index in range(21_000)]
    rng.shuffle(names)
    counts = {(name,): rng.choice([1] * 60 + [2, 500]) for name in names}
    opstore.add("run", counts)
    run_checked("opstore", "verify")
    expected = read_report("opannotate", *options, "-i", "*")
    monkeypatch.delattr(Segment, "read_symbols")
    actual = read_report("opannotate", *options)
    assert actual == expected
    assert sum(row["samples"] for row in actual["rows"] + actual["omitted"]) == sum(counts.values())
