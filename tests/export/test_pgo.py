"""Profiles for compilers, each read by its compiler."""

import gzip
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opstore.binary.dwarf.info import DebugInfo
from opstore.binary.elf import Elf
from opstore.proto import pprof
from tests.export.test_export import run_export
from tests.support.binaries import compile_source, write_recording_at
from tests.support.commands import run_checked, run_expecting_error
from tests.support.linked import list_function_ranges
from tests.support.machine import require_program, skip_or_fail
from tests.support.programs import SOURCES, capture_output, record_with_perf

# Each test has a separate HOME, in which Go would rebuild its standard library.
_GO_ENVIRONMENT = {**os.environ, "CGO_ENABLED": "0"}
_CLANG_FLAGS = ("-O2", "-g", "-fdebug-info-for-profiling", "-Wl,--build-id")
_SCRAMBLE, _DIVIDE = "_ZN4hashL8scrambleEm", "_ZN4hash6divideEm"


def find_line(source, text):
    lines = (SOURCES / source).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def run_go(directory, *arguments):
    command = [require_program(os.environ.get("OPSTORE_TEST_GO", "go")), *map(str, arguments)]
    completed = subprocess.run(
        command, cwd=directory, env=_GO_ENVIRONMENT, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    return completed.stdout + completed.stderr


@pytest.fixture(scope="module")
def go_recording(tmp_path_factory, recorded):
    """A recording of a stripped Go binary, beside its source."""
    directory = tmp_path_factory.mktemp("go")
    if int(re.search(r"go1\.(\d+)", run_go(directory, "version"))[1]) < 22:
        skip_or_fail("PGO needs a newer Go: set OPSTORE_TEST_GO to Go 1.22 or later")
    shutil.copy(SOURCES / "hot_calls.go", directory)
    run_go(directory, "build", "-ldflags=-s -w", "hot_calls.go")
    return record_with_perf(directory / "hot_calls", "-g")


def read_pprof(path):
    """Return the message, and each function's name and start line by id."""
    message = pprof.Profile.FromString(gzip.decompress(path.read_bytes()))
    functions = {
        each.id: (message.string_table[each.name].decode(), each.start_line)
        for each in message.function
    }
    return message, functions


def test_go_inlines_and_devirtualizes_the_hot_calls(go_recording):
    profile, directory = run_export("go-pgo", go_recording).resolve(), go_recording.parent
    expected = [
        rf":{find_line('hot_calls.go', '^= scramble')}:\d+: inlining call to scramble",
        r"PGO devirtualizing interface call .* to \(\*shifter\)\.mix",
    ]
    build = ["build", "-gcflags=-m", "-o", os.devnull]
    before = run_go(directory, *build, "hot_calls.go")
    after = run_go(directory, *build, f"-pgo={profile}", "hot_calls.go")
    for pattern in expected:
        assert re.search(pattern, after) and not re.search(pattern, before)


def test_frameless_go_leaf_has_its_real_caller(go_recording):
    message, functions = read_pprof(run_export("go-pgo", go_recording))
    lines = {
        each.id: (functions[each.line[0].function_id][0], each.line[0].line)
        for each in message.location
    }
    stacks = [[lines[id] for id in sample.location_id] for sample in message.sample]
    callers = [stack[1] for stack in stacks if stack[0][0] == "main.scramble"]
    assert ("main.(*shifter).mix", find_line("hot_calls.go", "^= scramble")) in callers


def test_go_accepts_the_pprof_export(go_recording):
    profile = run_export("pprof", go_recording, "--inline").resolve()
    assert ("main.scramble", find_line("hot_calls.go", "func scramble")) in read_pprof(profile)[
        1
    ].values()
    run_go(
        go_recording.parent,
        "build",
        f"-gcflags=-pgoprofile={profile}",
        "-o",
        os.devnull,
        "hot_calls.go",
    )


def test_go_profile_needs_stacks(go_recording, project):
    binary = Path(shutil.copy(go_recording.with_name("hot_calls"), project))
    error = run_expecting_error(
        "opstore", "export", "--to", "go-pgo", "-o", "out", record_with_perf(binary)
    )
    assert "record -g" in error and not Path("out").exists()


@pytest.mark.parametrize(
    ("format_name", "expected"), [("go-pgo", "Go binary"), ("llvm-sample", "no DWARF")]
)
def test_unsuitable_binary_is_refused(project, format_name, expected):
    binary = compile_source("int main(void) { return 0; }", project / "app")
    recording = write_recording_at(binary, {list_function_ranges(binary)["main"].start: 5})
    assert expected in run_expecting_error(
        "opstore", "export", "--to", format_name, "-o", "out", recording
    )


def build_with_clang(directory, *flags, prefix=""):
    source = directory / "hot_calls.cpp"
    source.write_text(prefix + (SOURCES / source.name).read_text())
    capture_output("clang", *_CLANG_FLAGS, *flags, source, "-o", binary := directory / "hot_calls")
    return binary


def read_clang_remarks(profile):
    flags = [*_CLANG_FLAGS, f"-fprofile-sample-use={profile}", "-Rpass-analysis=sample-profile"]
    command = [require_program("clang"), *flags, "hot_calls.cpp"]
    remarks = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "warning" not in remarks
    return remarks


def test_clang_applies_the_samples(project, recorded):
    profile = run_export("llvm-sample", record_with_perf(build_with_clang(project)))
    matches = re.findall(
        r"cpp:(\d+):\d+: remark: Applied (\d+) samples", read_clang_remarks(profile)
    )
    applied = {int(line): int(count) for line, count in matches}
    assert applied[find_line("hot_calls.cpp", "value >> 30")] > 0
    assert applied[find_line("hot_calls.cpp", "result | 3")] > 0
    assert applied[find_line("hot_calls.cpp", "result * result")] == 0
    summary = capture_output("llvm-profdata", "show", "--sample", "--all-functions", profile)
    assert re.search(rf"\b2(\.\d+)?: inlined callee: {_SCRAMBLE}: [1-9]", summary)
    assert re.search(rf"\b3(\.\d+)?: \d+, calls: {_DIVIDE}:[1-9]", summary)


def test_clang_matches_the_discriminators_of_a_loop_header(project):
    binary = build_with_clang(project)
    recording = write_recording_at(binary, dict.fromkeys(list_function_ranges(binary)["main"], 1))
    remarks = read_clang_remarks(run_export("llvm-sample", recording))
    assert re.search(r"Applied [1-9]\d* samples from profile \(offset: 1\.\d+\)", remarks)


def test_builds_are_summed_by_line_offset(project):
    counts = []
    for name, prefix, sample_count in (
        ("old", "", 300),
        ("new", "\n" * 40 + "int f() { return 1; }\n", 600),
    ):
        binary = build_with_clang(project, prefix=prefix)
        recording = write_recording_at(
            binary, {list_function_ranges(binary)[_DIVIDE].start: sample_count}
        )
        run_checked("opstore", "import", recording, "--name", name)
        binary.unlink()
    for selection in ("old", "new", "session:old,new"):
        text = run_export("llvm-sample", selection).read_text()
        counts.append(int(re.fullmatch(rf"{_DIVIDE}:\d+:\d+\n(?: 0: \d+\n)? 1: (\d+)\n", text)[1]))
    assert counts[0] > 0
    assert counts[1:] == pytest.approx([2 * counts[0], 3 * counts[0]], abs=3)


@pytest.mark.parametrize("flags", [(), ("-gdwarf-4",), ("-gline-tables-only",)])
def test_source_frames_equal_those_of_llvm_symbolizer(project, flags):
    binary = build_with_clang(project, *flags)
    addresses = list(list_function_ranges(binary)["main"])
    output = capture_output(
        "llvm-symbolizer",
        "--output-style=JSON",
        "--no-demangle",
        "-e",
        binary,
        *map(hex, addresses),
    )
    keys = ("FunctionName", "Line", "StartLine", "Discriminator")
    expected = [
        [tuple(map(frame.get, keys)) for frame in entry["Symbol"]] for entry in json.loads(output)
    ]
    with Elf.open(str(binary)) as elf:
        actual = DebugInfo(elf, None, lambda _: ()).lookup_source_frames(
            np.array(addresses, np.uint64)
        )
    assert actual == expected
    assert any(frame.discriminator for chain in actual for frame in chain)


def test_pprof_has_start_lines_from_dwarf(project):
    binary = build_with_clang(project)
    recording = write_recording_at(binary, dict.fromkeys(list_function_ranges(binary)["main"], 1))
    assert set(read_pprof(run_export("pprof", recording, "--inline"))[1].values()) == {
        ("main", find_line("hot_calls.cpp", "int main")),
        ("hash::scramble(unsigned long)", find_line("hot_calls.cpp", "long scramble")),
    }
