"""Fractional folded counts, and pprof profiles with negative values."""

from pathlib import Path

import pytest

from opstore.proto.pprof import Profile
from opstore.readers.pprof import PprofReader
from tests.support.commands import (
    count_by_symbol,
    read_info,
    read_rows,
    run_expecting_error,
    sum_by_key,
)


def test_fractional_counts_keep_their_shares():
    Path("in").write_text("main;a 0.5\nmain;b 0.25\nmain;a 1\nmain 2.5e-01\n")
    shares = sum_by_key(read_rows("opannotate", "in"), "symbol", of="percent")
    assert shares == {"a": 75, "b": 12.5, "main": 12.5}


def test_whole_counts_with_a_decimal_point_are_samples():
    Path("in").write_text("main;a 3.0\nmain;b 1.00\n")
    assert count_by_symbol("in", "event:samples") == {"a": 3, "b": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [("main;a 3\nElapsed 2.5\n", "line 2 is not a stack"), ("a;b 0.0000004\n", "too small")],
)
def test_doubtful_fraction_is_refused(text, message):
    Path("in").write_text(text)
    assert message in run_expecting_error("optime", "in")


def test_type_that_is_negative_in_any_batch_is_omitted(monkeypatch):
    monkeypatch.setattr(PprofReader, "batch_samples", 1)
    strings = ["", "count", "bytes", "alloc_objects", "alloc_space", "inuse_objects", "inuse_space"]
    profile = Profile(string_table=[text.encode() for text in strings])
    for index in range(4):
        profile.sample_type.add(type=3 + index, unit=1 + index % 2)
    profile.sample.add(value=[2, 4096, 2, 4096])
    profile.sample.add(value=[0, 0, -1, -1024])
    Path("in").write_bytes(profile.SerializeToString())
    totals = sum_by_key(read_rows("optime", "in", "event:*"), "event", of="period")
    assert totals == {"alloc_objects": 2, "alloc_space": 4096}
    assert "inuse_objects, inuse_space" in read_info("in")["incomplete"]
