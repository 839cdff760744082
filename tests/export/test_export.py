"""Each exported file is read by the tool that it is meant for."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import opstore
from tests.support.binaries import compile_source, write_recording_at
from tests.support.commands import (
    count_by_symbol,
    read_rows,
    run_checked,
    run_expecting_error,
    run_installed,
    sum_by_key,
)
from tests.support.elf import Binary
from tests.support.linked import build_recording_at, list_function_ranges, run_addr2line
from tests.support.machine import require_program
from tests.support.perfdata import Recording
from tests.support.profiles import build_random_recording
from tests.support.programs import capture_output, compile_program
from tests.support.stacks import START, add_session, build_stack_recording

STACKS = {"main;parse;read": 300, "main;parse": 20, "main;walk;walk;read": 4, "main": 1}
SELF_COUNTS = {"read": 304, "parse": 20, "main": 1}
INCLUSIVE_COUNTS = {"main": 325, "parse": 320, "read": 304, "walk": 4}
ESCAPED_NAMES = {
    "a\nfn=b 7": r"a\nfn=b 7",
    "(1)": "(1)",
    "\x1b[2J\udcff": r"\x1b[2J\xff",
    "=<b>, 'c'": "=<b>, 'c'",
}
"""Symbol names and their escaped forms."""
FILE_FORMATS = ("pprof", "folded", "callgrind", "gmon")
_GO_CACHE = os.environ.get("GOCACHE") or str(Path.home() / ".cache/go-build")


def run_export(format_name: str, *arguments: object) -> Path:
    run_checked(
        "opstore", "export", "--to", format_name, "-o", f"out.{format_name}", "--force", *arguments
    )
    return Path(f"out.{format_name}")


def export_folded_counts(*arguments: object) -> dict[str, int]:
    lines = [
        line.rpartition(" ") for line in run_export("folded", *arguments).read_text().splitlines()
    ]
    assert len({stack for stack, _, _ in lines}) == len(lines)
    return {stack: int(count) for stack, _, count in lines}


@pytest.fixture(scope="session")
def pprof() -> str:
    """Return the path of Go's pprof. It is built on first use, so reuse the user's build cache."""
    command, environment = (
        [require_program("go"), "tool", "-n", "pprof"],
        os.environ | {"GOCACHE": _GO_CACHE},
    )
    return subprocess.check_output(command, env=environment, text=True).strip()


def run_pprof_top(
    pprof: str, file: Path, *options: str, index: str = "samples"
) -> tuple[dict, dict]:
    """Return the nonzero flat and cumulative values by function."""
    text = capture_output(
        pprof, "-top", "-nodefraction=0", f"-sample_index={index}", *options, file
    )
    matches = re.findall(r"(?m)^ *(\d+)\w* +\S+% +\S+% +(\d+)\w* +\S+% +(.*)$", text)
    return tuple(
        {row[2]: int(row[column]) for row in matches if int(row[column])} for column in (0, 1)
    )


def run_callgrind_annotate(
    file: Path, *options: str, show: str = "cpu_clock_samples"
) -> dict[str, int]:
    options = ("--auto=no", "--threshold=100", "--show-percs=no", f"--show={show}", *options)
    matches = re.findall(
        r"(?m)^ *([\d,]+) +<.*?>:(.*?)(?: \[[^ ]*\])?$",
        capture_output("callgrind_annotate", *options, file),
    )
    return {name: int(count.replace(",", "")) for count, name in matches if count != "0"}


def run_gprof(binary: Path, file: Path) -> dict[str, tuple[float, int]]:
    """Return each function's self cost and call count."""
    lines = map(str.split, capture_output("gprof", "-b", "-p", binary, file).splitlines())
    table = [fields for fields in lines if fields and fields[0][0].isdigit()]
    return {
        fields[-1]: (float(fields[2]), int(fields[3]) if len(fields) > 4 else 0) for fields in table
    }


def test_folded_stacks_equal_perf_scripts(recorded):
    binary, recording_path = recorded("calls.c", options=("-g",))
    expected = Counter()
    for sample in (
        capture_output("perf", "script", "-i", recording_path, "-F", "ip,sym", "--no-inline")
        .strip()
        .split("\n\n")
    ):
        expected[
            ";".join(line.split(None, 1)[1] for line in sample.strip().splitlines()[::-1])
        ] += 1

    def mask_library_frames(stacks: dict[str, int]) -> Counter:
        """The C library's names depend on which debug files each tool finds."""
        # The dynamic loader has a _start too, whose call perf credits to the symbol after it.
        program_functions, counts = set(list_function_ranges(binary)) - {"_start"}, Counter()
        for stack, count in stacks.items():
            counts[
                ";".join(name if name in program_functions else "?" for name in stack.split(";"))
            ] += count
        return counts

    assert any("main;outer;descend;descend;spin" in stack for stack in expected)
    assert mask_library_frames(export_folded_counts(recording_path)) == mask_library_frames(
        expected
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), STACKS),
        (("--focus", "walk"), {"main;walk;walk;read": 4}),
        (("--ignore", "read"), {"main;parse": 20, "main": 1}),
        (("--hide", "parse", "--hide", "walk"), {"main;read": 304, "main": 21}),
    ],
)
def test_folded_stacks_follow_the_selection(imported, options, expected):
    imported("one", build_stack_recording(STACKS).write())
    assert export_folded_counts(*options) == expected


def test_folded_stacks_of_two_builds_share_lines():
    add_session("one", {"main;read": 2})
    add_session("two", {"main;write": 3, "main;read": 5})
    assert export_folded_counts("one", "two") == {"main;read": 7, "main;write": 3}


@pytest.mark.parametrize("format_name", ["folded", "pprof"])
def test_export_round_trips_through_import(format_name):
    run_checked(
        "opstore",
        "import",
        run_export(format_name, build_stack_recording(STACKS).write()),
        "--name",
        "back",
    )
    assert count_by_symbol("back") == SELF_COUNTS
    assert export_folded_counts("back") == STACKS


def test_special_characters_in_names_are_escaped(pprof):
    recording_path = build_stack_recording({f"main;{name}": 3 for name in ESCAPED_NAMES}).write()
    expected = dict.fromkeys(ESCAPED_NAMES.values(), 3)
    assert export_folded_counts(recording_path) == {f"main;{name}": 3 for name in expected}
    assert run_pprof_top(pprof, run_export("pprof", recording_path))[0] == expected
    assert run_callgrind_annotate(run_export("callgrind", recording_path)) == expected


def test_a_semicolon_does_not_split_a_frame(project):
    recording = Recording()
    recording.map_binary(10, Binary(project / "app", ["Ljava/Map;::get"]).write(), START)
    recording.add_sample(10, START, count=2)
    assert export_folded_counts(recording.write()) == {"Ljava/Map:::get": 2}


def test_pprof_has_the_stacks_of_several_sessions(pprof):
    add_session("one", STACKS)
    add_session("two", {"main;other": 7})
    assert run_pprof_top(pprof, run_export("pprof", "one")) == (SELF_COUNTS, INCLUSIVE_COUNTS)
    assert run_pprof_top(pprof, run_export("pprof", "one", "two"))[1] == INCLUSIVE_COUNTS | {
        "main": 332,
        "other": 7,
    }


def test_pprof_has_mappings_addresses_and_labels(pprof, project):
    binary, recording = Binary(project / "app", ["first", "second"]).write(), Recording()
    recording.add_exec(10, "app")
    recording.map_binary(10, binary, START)
    recording.add_sample(10, START + 0x44, count=3, period=2**40)
    text = capture_output(pprof, "-raw", run_export("pprof", recording.write()))
    assert re.search(rf"\b3 +{3 * 2**40}: 1", text)
    assert "0x401044 M=1 second" in text
    assert f"0x401000/0x401100/0x1000 {binary.path} {binary.build_id.hex()}" in text
    assert all(label in text for label in ("comm:[app]", "pid:[10", "tid:[10", "cpu:[0"))


def test_events_are_exported_separately(pprof, project):
    recording_path = build_random_recording(project).write()
    for event, column in (("cpu-clock", "cpu_clock"), ("faults", "faults")):
        table = read_rows("opannotate", recording_path, f"event:{event}", "pid:11")
        periods = sum_by_key(table, "symbol", of="period")
        unit = ["-unit=ns"] * (event == "cpu-clock")
        assert (
            run_pprof_top(pprof, run_export("pprof", recording_path, "pid:11"), *unit, index=event)[
                0
            ]
            == periods
        )
        file = run_export("callgrind", recording_path, "pid:11")
        symbolized_periods = {
            name: period for name, period in periods.items() if name != "[unknown]"
        }
        assert run_callgrind_annotate(file, show=column).items() >= symbolized_periods.items()
        assert sum(export_folded_counts(recording_path, f"event:{event}").values()) == 30
    for format_name in ("folded", "gmon"):
        assert "event:faults" in run_expecting_error(
            "opstore", "export", "--to", format_name, "-o", "x", recording_path
        )


def test_inlined_frames_match_addr2line(pprof, project):
    binary = compile_program("calls.c", project)
    chains = run_addr2line(binary, list_function_ranges(binary)["outer"])
    address, chain = next((address, chain) for address, chain in chains.items() if len(chain) == 2)
    recording_path = build_recording_at(binary, [address]).write()
    text = capture_output(pprof, "-raw", run_export("pprof", recording_path, "--inline"))
    assert re.findall(r"(\w+) (/\S+\.c):(\d+)", text) == [
        (function, file, str(line)) for function, file, line in chain
    ]
    assert export_folded_counts(recording_path, "--inline") == {"outer;wrapper": 1}
    assert run_callgrind_annotate(run_export("callgrind", recording_path, "--inline")) == {
        "wrapper": 1
    }
    assert run_pprof_top(
        pprof, run_export("pprof", recording_path, "--inline", "--hide", "wrapper")
    )[0] == {"outer": 1}


def test_callgrind_has_self_and_inclusive_costs():
    file = run_export("callgrind", build_stack_recording(STACKS).write())
    assert run_callgrind_annotate(file) == SELF_COUNTS
    assert run_callgrind_annotate(file, "--inclusive=yes") == INCLUSIVE_COUNTS
    assert "325,000" in capture_output("callgrind_annotate", file).partition("PROGRAM TOTALS")[0]


def test_gprof_counts_past_16_bits_and_at_odd_boundaries(project):
    source = "void a(void) {} void b(void) {} void c(void) {} int main(void) { return 0; }"
    binary = compile_source(
        source, project / "app", "-fcf-protection=none", "-O0", "-falign-functions=1"
    )
    function_ranges = list_function_ranges(binary)
    counts = {"a": 70_000, "b": 30, "c": 20, "main": 10}
    recording_path = write_recording_at(
        binary, {function_ranges[name][-1]: count for name, count in counts.items()}
    )
    # Each sample represents 1 µs, so set the rate to 1 Hz to fit gprof's two decimals.
    file = run_export("gmon", recording_path)
    file.write_bytes(file.read_bytes().replace(b"\x40\x42\x0f\0seconds", b"\1\0\0\0seconds"))
    assert run_gprof(binary, file) == {name: (count, 0) for name, count in counts.items()}


def test_gprof_has_seconds_and_calls(project):
    binary = compile_program("calls.c", project)
    recording = build_recording_at(binary, [], build_stack_recording({"x;y": 0}))
    addresses = {name: 0x1000_0000 + span[2] for name, span in list_function_ranges(binary).items()}
    recording.add_sample(
        10,
        addresses["spin"],
        callers=[addresses["outer"], addresses["main"]],
        count=30,
        period=10**7,
    )
    recording.add_sample(
        10, addresses["outer"], callers=[addresses["main"]], count=12, period=10**7
    )
    recording.add_sample(10, 0x10, period=10**7)
    recording_path = recording.write()
    assert f"image:{binary}" in run_expecting_error(
        "opstore", "export", "--to", "gmon", "-o", "x", recording_path
    )
    assert run_gprof(binary, run_export("gmon", recording_path, "image:calls")) == {
        "spin": (0.3, 30),
        "outer": (0.12, 42),
    }


@pytest.mark.parametrize("format_name", FILE_FORMATS)
def test_overwrite_requires_force_and_a_nonempty_selection(format_name):
    add_session("one", STACKS)
    file = Path(f"out.{format_name}")
    file.write_text("existing")
    command = ("opstore", "export", "--to", format_name, "-o", file)
    assert "--force" in run_expecting_error(*command)
    assert "no samples" in run_expecting_error(*command, "--force", "--ignore", "main")
    assert "parse" in run_expecting_error(*command, "--force", "--hide", "prase")
    assert file.read_text() == "existing"
    written = run_export(format_name).read_bytes()
    opstore.open("one").export(format_name, "api")
    assert Path("api").read_bytes() == written != b"existing"


def test_a_dash_is_stdout():
    recording_path = build_stack_recording({"main;read": 2}).write()
    assert (
        run_installed("opstore", "export", "--to", "folded", "-o", "-", recording_path).out
        == "main;read 2\n"
    )


def test_a_missing_library_is_named(monkeypatch):
    add_session("one", STACKS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "opstore.export.parquet", raising=False)
    assert "pip install pyarrow" in run_expecting_error(
        "opstore", "export", "--to", "parquet", "-o", "fleet"
    )
