"""`perf script` text, folded stacks and bpftrace's maps."""

import csv
import gzip
from pathlib import Path

import pytest

from opstore.readers import text
from opstore.readers.folded import FoldedReader
from opstore.readers.perfscript import PerfScriptReader
from tests.support.children import assert_no_faults
from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    read_info,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.machine import get_corpus_file
from tests.support.programs import capture_output, count_perf_symbols
from tests.test_fuzz import SEEDS, check_import, mutate_bytes

SCRIPT = """\
# hostname : box
Web Content 2 10/11 [003] 5.000000:  100 cpu-clock:uppp:
\tffffffff81000010 leaf+0x10 ([kernel.kallsyms])
\t          401000 tiny+0x1 (inlined)
\t          401000 root(int (*)(char)) const+0x4 (/opt/my app (deleted))

dd 12/12 [000] 7.500000:  30 cpu-clock:uppp:
\t          401000 root(int (*)(char)) const+0x4 (/opt/my app (deleted))

dd 12/12 [000] 7.250000:  1 page-faults:
"""
FOLDED = "main;wait for it;café 2\nmain 3\nmain;wait for it;café 5\n"
BPFTRACE = """\
Attaching 1 probe...
^C

@[
    leaf+12
    do_syscall_64+7
,
    0x7f00deadbeef
    root+99
, bash]: 5
@[, , bash]: 2
@waits[
\tffffffff81000010 idle+3
]: 4
"""
TEXTS = {
    "script": (SCRIPT, {"leaf": 1, "root(int (*)(char)) const": 1, "[unknown]": 1}),
    "folded": (FOLDED, {"café": 7, "main": 3}),
    "bpftrace": (BPFTRACE, {"leaf": 5, "bash": 2, "idle": 4}),
}
ENCODERS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "stray spaces": lambda text: (" " + text.replace("\n", " \t\n ")).encode(),
    "trimmed": lambda text: "\n".join(map(str.strip, text.splitlines())).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def write_input(input_text: str) -> str:
    Path("f.txt").write_text(input_text)
    return "f.txt"


def read_inclusive_counts(*arguments: object) -> dict[str, int]:
    return sum_by_key(
        read_rows("opannotate", *arguments, "--inclusive"), "symbol", of="total_samples"
    )


def test_perf_script_corpus_has_expected_counts():
    with get_corpus_file("perf-script/expected.tsv").open() as table:
        expected = {
            row["file"]: int(row["samples"]) for row in csv.DictReader(table, delimiter="\t")
        }
    assert {
        name: sum(count_by_image(get_corpus_file(f"perf-script/{name}")).values())
        for name in expected
    } == expected


@pytest.mark.parametrize("options", [(), ("-g",)])
def test_field_sets_agree_with_perf_report(options, recorded):
    binary, data = recorded("spin.c", options=options)
    expected = count_perf_symbols(data, binary)
    for fields in ("+pid", "-period", "-time", "-event", "-comm", "-tid", "-event,-period"):
        script = write_input(
            capture_output("perf", "script", "-i", data, "-F", fields, "--show-mmap-events")
        )
        assert count_by_symbol(script, f"image:{binary}") == expected, fields


def test_sample_fields_are_parsed(imported):
    imported("s", write_input(SCRIPT))
    keys = ("event", "unit", "comm", "pid", "tid", "cpu", "image")
    table = read_rows("optime", "s", "--by", ",".join(keys[2:]))
    assert {tuple(str(row[key]) for key in keys): row["period"] for row in table} == {
        ("cpu-clock:u", "nanoseconds", "Web Content 2", "10", "11", "3", "[kernel]"): 100,
        ("cpu-clock:u", "nanoseconds", "dd", "12", "12", "0", "/opt/my app (deleted)"): 30,
        ("page-faults", "count", "dd", "12", "12", "0", "[unknown]"): 1,
    }
    assert read_inclusive_counts("s", "event:cpu-clock:u") == {
        "leaf": 1,
        "root(int (*)(char)) const": 2,
    }
    assert read_info("s")["host"] == "box"


def test_py_spy_frames_keep_their_lines_but_not_the_command(imported):
    imported(
        "s",
        write_input(
            'process 7:"python a.py --key=x;y";<module> (a.py:9);work (b (1).py:4) 6\n 1\n'
        ),
    )
    assert read_inclusive_counts("s") == {
        "process 7": 6,
        "<module> (a.py)": 6,
        "work (b (1).py)": 6,
        "[unknown]": 1,
    }
    assert sum_by_key(read_rows("opannotate", "s", "--lines", "-i", "work"), "file", "line") == {
        ("b (1).py", 4): 6
    }


def test_async_profiler_suffixes_are_stripped():
    path = write_input("a/B.run_[j];a/B.f_[i] 2\na/B.run_[0];a/B.f_[j] 3\na/B.run_[1];read_[k] 4\n")
    assert read_inclusive_counts(path) == {"a/B.run": 9, "a/B.f": 5, "read": 4}
    assert count_by_image(path) == {"[unknown]": 5, "[kernel]": 4}


def test_bpftrace_keys_are_the_outermost_frames():
    expected = {"bash": 7, "root": 5, "[unknown]": 5, "do_syscall_64": 5, "leaf": 5}
    assert read_inclusive_counts(write_input(BPFTRACE), "event:samples") == expected
    assert "line 1 " in run_expecting_error("optime", write_input("@[\n  a+1\n@[\n  b+1\n]: 1\n"))


@pytest.mark.parametrize("format_name", TEXTS)
def test_encoding_and_whitespace_do_not_change_counts(format_name):
    input_text, expected = TEXTS[format_name]
    for encoder_name, encode in ENCODERS.items():
        Path("f").write_bytes(encode(input_text))
        assert count_by_symbol("./f") == expected, encoder_name


@pytest.mark.parametrize("format_name", TEXTS)
def test_small_batches_give_the_same_counts(format_name, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_BYTES", 7)
    monkeypatch.setattr(FoldedReader, "batch_characters", 1)
    monkeypatch.setattr(PerfScriptReader, "batch_lines", 1)
    input_text, expected = TEXTS[format_name]
    run_checked("opstore", "import", write_input(input_text * 3), "--name", "s")
    assert count_by_symbol("s") == {name: 3 * count for name, count in expected.items()}


@pytest.mark.parametrize("format_name", TEXTS)
def test_invalid_lines_and_time_options_are_rejected(format_name):
    input_text = TEXTS[format_name][0]
    line_number = input_text.count("\n") + 1
    assert f"line {line_number} " in run_expecting_error(
        "opstore", "import", write_input(input_text + "main;x 1,5\n")
    )
    assert "line 1 " in run_expecting_error(
        "opstore", "import", write_input("My profile\n" + input_text)
    )
    for option in (("--time", "0,1"), ("--epoch-every", "1s")):
        assert option[0] in run_expecting_error(
            "opstore", "import", write_input(input_text), *option
        )


@pytest.mark.parametrize("format_name", TEXTS)
def test_fuzzed_text_does_not_crash(format_name, store):
    data = TEXTS[format_name][0].encode()

    def check_seed(seed: int) -> None:
        # Odd seeds stay printable, or the input would rarely be detected as text.
        mutated_data = mutate_bytes(data, seed)
        Path("f").write_bytes(
            mutated_data.translate(b"9 .:;[]()@\n/,+-#" * 2 + bytes(range(32, 256)))
            if seed % 2
            else mutated_data
        )
        check_import(store, "f")

    assert_no_faults(check_seed, SEEDS)
