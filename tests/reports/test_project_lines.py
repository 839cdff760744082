"""Inlined library code is charged to the project's calling line. Chains are llvm-addr2line's."""

# ruff: noqa: F811 (fixtures are imported)

import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

import opstore
from tests.reports.test_listings import SampledProgram, count_by_line, parse_line_counts
from tests.support.browser import browser, read_cells, view  # noqa: F401
from tests.support.commands import (
    count_by_symbol,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.linked import build_recording_at, list_function_ranges, run_addr2line
from tests.support.programs import SOURCES, capture_output

_RUSTUP_HOME = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))
_GO_CACHE = os.environ.get("GOCACHE", str(Path.home() / ".cache" / "go-build"))
_BUILD_COMMANDS = {
    "rs": ("rustc", "-O", "-g"),
    "cpp": ("g++", "-O2", "-g"),
    "go": ("go", "build", "-ldflags=-B 0x" + "5a" * 20),
}


class LibraryCaller:
    """A program with a sample on each byte of the functions that have code of its source file."""

    def __init__(self, suffix: str) -> None:
        self.source = Path(shutil.copy(SOURCES / f"library_calls.{suffix}", ".")).absolute()
        binary, path = Path("app").absolute(), str(self.source)
        capture_output(*_BUILD_COMMANDS[suffix], "-o", binary, self.source)
        self.chains = {}
        for name, span in list_function_ranges(binary).items():
            if re.search(r"^main(\.main)?$|library_calls4main|^_ZN.*9quicksort17|introsort", name):
                self.chains |= run_addr2line(binary, span, "llvm-addr2line")
        self.data = build_recording_at(binary, self.chains).write()
        self.hot_line = next(
            number
            for number, text in enumerate(self.source.read_text().splitlines(), 1)
            if text.endswith("// hot")
        )
        project_lines = (
            [line for _, file, line in chain if file == path] for chain in self.chains.values()
        )
        self.line_counts = Counter(lines[0] for lines in project_lines if lines)

    def count_reported_lines(self, *arguments: object) -> dict[int, int]:
        rows = read_rows("opannotate", *arguments)
        assert sum(row["samples"] for row in rows) == len(self.chains)
        rows = [row for row in rows if row["file"] == str(self.source) and row["samples"]]
        return sum_by_key(rows, "line")


@pytest.fixture(autouse=True)
def toolchain_environment(monkeypatch):
    monkeypatch.setenv("RUSTUP_HOME", _RUSTUP_HOME)
    monkeypatch.setenv("GOCACHE", _GO_CACHE)


@pytest.mark.parametrize("suffix", _BUILD_COMMANDS)
def test_library_code_is_charged_to_the_calling_project_line(suffix):
    program = LibraryCaller(suffix)
    run_checked("opstore", "import", program.data, "--name", "run")
    hot_count = program.line_counts[program.hot_line]
    assert program.count_reported_lines("--lines").get(program.hot_line, 0) < hot_count
    for arguments in (
        ["--project-lines"],
        ["--project-lines", "--inline"],
        ["--project-lines", "--by", "comm"],
        [program.data, "--project-lines"],
        ["-s", "-t", "0.001"],
    ):
        assert program.count_reported_lines(*arguments) == program.line_counts, arguments
    assert count_by_symbol("--project-lines") == count_by_symbol()
    assert list(opstore.open("run").project_lines()) == read_rows("opannotate", "--project-lines")

    text = run_checked("opannotate", "-s", "-t", "0.001").out
    margin_counts = re.findall(r"(?m)^ +(\d+) +[\d.]+% ", text)
    assert sum(map(int, margin_counts)) == len(program.chains)
    for listing in text.split("\n\n")[:-1]:
        headings = re.findall(r"(?m)^ {18,}(/\S+)$", listing)
        assert str(program.source) not in headings[1:]
        assert len(headings) <= 7
        assert len(re.findall(r"(?m) \d+$", listing)) <= 6
    assert re.search(rf"(?m)^ +{hot_count} .* {program.hot_line}  .*// hot$", text)

    main = next(name for name in count_by_symbol() if name.endswith("main"))
    mixed_text = run_checked("opannotate", "-s", "-a", "-i", main).out
    assert re.search(rf" {program.hot_line}  .*// hot\n.*: .*  # \S+:\d+\n", mixed_text)
    assert "was not kept" not in mixed_text


def test_footer_gives_the_share_of_each_library_file():
    program = LibraryCaller("cpp")
    run_checked("opstore", "import", program.data)
    main = list_function_ranges(Path("app"))["main"]
    files = Counter(program.chains[address][0][1] for address in main)
    del files[str(program.source)]
    text = run_checked("opannotate", "-s", "-i", "main").out
    assert f"{files.total() / len(main):.2%} of this function's cpu-clock is inlined" in text
    for path, count in files.most_common(3):
        assert f"{count / len(main):.2%}  {path}\n" in text
    assert f"%  {len(files) - 3} more files\n" in text


def test_without_kept_sources_the_functions_own_file_is_charged(project):
    program = LibraryCaller("cpp")
    (moved := project.parent / "moved").mkdir()
    shutil.move(program.source, moved)
    run_checked("opstore", "import", program.data)
    result = run_checked("opannotate", "--project-lines")
    assert "--source-map" in result.err
    counts = program.count_reported_lines("--project-lines")
    assert counts[program.hot_line] == program.line_counts[program.hot_line]
    # The comparator is inlined into a function of the library, so only a map identifies it.
    assert counts != program.line_counts
    source_map = ("--source-map", f"{project}={moved}")
    assert program.count_reported_lines("--project-lines", *source_map) == program.line_counts


def test_project_header_is_not_library_code():
    Path("scale.h").write_text("static inline int scale(int x) {\n  return x * x / 7;\n}\n")
    source = b'#include "scale.h"\n\n\nint main(int argc) {\n  return scale(argc);\n}\n'
    program = SampledProgram(source).import_session()
    assert 2 in (expected := program.count_lines())
    assert count_by_line("--project-lines") == expected
    assert parse_line_counts(run_checked("opannotate", "-s").out) == expected
    assert "--project-lines" not in run_checked("opannotate", "--lines").err


def test_lines_led_by_library_code_name_the_option():
    program = LibraryCaller("cpp")
    address = next(key for key, chain in program.chains.items() if "/usr/" in chain[0][1])
    run_checked("opstore", "import", build_recording_at(Path("app").absolute(), [address]).write())
    assert "--project-lines" in run_checked("opannotate", "--lines").err


@pytest.mark.parametrize("option", ["-s", "--call-lines", "--tree"])
def test_project_lines_conflicts_with_other_reports(option):
    error = run_expecting_error("opannotate", "--project-lines", option, status=2)
    assert "--project-lines do not go together" in error


def test_code_view_charges_library_code_to_the_project_line(view):
    program = LibraryCaller("cpp")
    run_checked("opstore", "import", program.data)
    page = view(fragment="view=code")
    page.click(".listed a:text-is('main')")
    rows = read_cells(page, "#pane-source tr.source")
    (hot_row,) = [row for row in rows if row[-1].endswith("// hot")]
    assert hot_row[1] == str(program.line_counts[program.hot_line])
    assert page.locator("#pane-source tr.heading").all_inner_texts() == [str(program.source)]
    assert "is inlined library code" in page.locator("#pane-source tr.footer").first.inner_text()


def test_hidden_samples_are_not_reported_as_lacking_debug_information():
    SampledProgram().import_session()
    result = run_checked("opannotate", "--project-lines", "--hide", "main")
    assert "[hidden]" in result.out
    assert "build with -g" not in result.err
