"""Titles, footers and messages in folded stacks and bpftrace maps, and demangling."""

from pathlib import Path

import pytest

from opstore.proto.pprof import Profile
from tests.readers.test_stack_text import read_inclusive_counts, write_input
from tests.support.commands import count_by_symbol, read_info, run_expecting_error

STACKS = "main;a 10\nmain;b 5\n"


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("CPU profile of build 4711\n" + STACKS, 1),
        (STACKS + "Total 15\n", 3),
        (STACKS + "Page 1 of 2\n", 3),
        (STACKS + "Error: cannot attach to 77\n" + STACKS, 3),
        (STACKS + "Lost 12 events\n" + STACKS, 3),
        (STACKS + "main;", 3),
        ("main;a 1 2\nmain;b 3 4\nmain;c 5", 3),
        ("@[\n    a+1\nWARNING: no symbols\n    b+1\n]: 1\n", 3),
        ("@[1, a]: 1\n@[2, b, c]: 1\n", 2),
    ],
)
def test_lines_outside_the_dialect_are_rejected(text, line_number):
    assert f"line {line_number} " in run_expecting_error("optime", write_input(text))


@pytest.mark.parametrize(
    "text", ["Notes\nSee chapter 3\nand page 12\n", "1 2 3\n4 5 6\n", "12:00 request took 12\n"]
)
def test_other_text_is_not_a_profile(text):
    assert "not a profile" in run_expecting_error("optime", write_input(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("main 3\nf(int, int) const 4\n", {"main": 3, "f(int, int) const": 4}),
        ("Web Content 3\nWeb Content;a 4\n", {"Web Content": 3, "a": 4}),
        ("main;a 1\nGC Thread 3\nmain;a 1\n", {"GC Thread": 3, "a": 2}),
        ("main;a 1\nTotal; 3\n", {"Total": 3, "a": 1}),
        ("main;worker 1 3\nmain;a 4\nmain;a 1\n", {"worker 1": 3, "a": 5}),
    ],
)
def test_frames_that_resemble_titles_or_counts_are_kept(text, expected):
    assert count_by_symbol(write_input(text)) == expected


@pytest.mark.parametrize(
    ("text", "expected", "note"),
    [
        ("main;a;f 10 20\nmain;b;f 7 10\nmain 0 4\n", {"f": 30, "main": 4}, "second count"),
        ("@[\n    a+1\nLost 12 events\n    b+1\n]: 3\n", {"a": 3}, "Lost 12 events"),
        ("main;a 10\nmain;b 1", {"a": 10, "b": 1}, "line 2 has no line terminator"),
    ],
)
def test_omissions_are_noted(text, expected, note, imported):
    imported("s", write_input(text))
    assert count_by_symbol("s") == expected
    assert note in read_info("s")["incomplete"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@[std::map<int, int>::find, 7]: 3\n", {"std::map<int, int>::find": 3, "7": 3}),
        ("@[a,b]: 3\n", {"a,b": 3}),
        ("@[\n    f+1\n, a, b]: 3\n@[\n    f+1\n, c]: 1\n", {"f": 4, "a, b": 3, "c": 1}),
    ],
)
def test_bpftrace_keys_can_hold_commas(text, expected):
    assert read_inclusive_counts(write_input(text)) == expected


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("main;_ZN4shop3runEi 1\n", "shop::run(int)"),
        ("main;__ZN4shop3runEi 1\n", "shop::run(int)"),
        ("main;_Zebra 1\n", "_Zebra"),
        ("@[\n    _ZN4shop3runEi+4\n]: 1\n", "shop::run(int)"),
        ("app 1 1.0: 1 cycles: 10 _ZN4shop3runEi@plt+0x4 (/app)\n", "shop::run(int)@plt"),
    ],
)
def test_names_in_text_are_demangled(text, name):
    assert count_by_symbol(write_input(text)) == {name: 1}


def test_names_in_pprof_are_demangled():
    profile = Profile(string_table=[b"", b"samples", b"count", b"_ZN4shop3runEi"])
    profile.sample_type.add(type=1, unit=2)
    profile.function.add(id=1, name=3)
    profile.location.add(id=1).line.add(function_id=1)
    profile.sample.add(location_id=[1], value=[1])
    Path("input.pb").write_bytes(profile.SerializeToString())
    assert count_by_symbol("input.pb") == {"shop::run(int)": 1}
