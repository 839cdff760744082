"""The six formats, and output to pipes and terminals."""

import csv
import io
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.commands import (
    build_command_line,
    count_by_symbol,
    read_rows,
    run_checked,
    run_installed,
    run_on_terminal,
    strip_colour,
)
from tests.support.elf import Binary
from tests.support.machine import DEMO
from tests.support.perfdata import build_binary_recording

FORMATS = ["text", "csv", "tsv", "json", "xml", "markdown"]
COUNTS = {"alpha": 6, "beta": 3, "gamma": 1}
FIXED_COLUMNS = ["samples", "percent", "period", "event", "image"]
SPECIAL_NAMES = [
    'a "b", c',
    "<script>&",
    "=SUM(A1)",
    "x|y",
    "red\x1b[31m",
    "caf\udce9",
    "tab\there",
]
LONG_NAME = "ns::Container<" + ", ".join(["std::vector<std::string>"] * 12) + ">::insert(int)"


@pytest.fixture
def profile(project):
    def import_counts(counts: dict[str, int]) -> None:
        binary = Binary(project / "app", list(counts)).write()
        run_checked(
            "opstore", "import", build_binary_recording(binary, counts).write(), "--name", "s"
        )

    return import_counts


def parse_separated(format_name: str, *command: str) -> list[list[str]]:
    text = run_checked(*command, "--format", format_name).out
    return list(csv.reader(io.StringIO(text), delimiter="," if format_name == "csv" else "\t"))


def parse_xml_rows(*command: str) -> list[dict[str, str]]:
    root = ElementTree.fromstring(run_checked(*command, "--format", "xml").out)
    return [{**row.attrib, **{cell.tag: cell.text for cell in row}} for row in root.iter("row")]


@pytest.mark.parametrize("format_name", ["csv", "tsv"])
def test_separated_formats_start_with_the_fixed_columns(format_name, profile, project):
    profile(COUNTS)
    header, first, *remainder = parse_separated(format_name, "opannotate")
    assert header[:6] == [*FIXED_COLUMNS, "symbol"]
    assert "unit" in header
    assert list(map(float, first[:3])) == [6, 60, 6000]
    assert first[3:6] == ["cpu-clock", str(project / "app"), "alpha"]
    assert [row[5] for row in remainder] == ["beta", "gamma"]
    assert parse_separated(format_name, "optime")[0][:5] == FIXED_COLUMNS
    assert parse_separated(format_name, "opannotate", "-d")[0][5:7] == ["symbol", "address"]


def test_xml_holds_every_row(profile):
    profile(COUNTS)
    assert {row["symbol"]: int(row["samples"]) for row in parse_xml_rows("opannotate")} == COUNTS


def test_markdown_is_a_table_whose_cells_survive_awkward_names(profile):
    profile(dict.fromkeys(SPECIAL_NAMES, 1))
    text = run_checked("opannotate", "--format", "markdown").out
    lines = [line for line in text.splitlines() if line.startswith("|")]
    assert len(lines) == 2 + len(SPECIAL_NAMES)
    assert set(lines[1]) <= set("|-: ")
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1


def test_awkward_names_stay_text_and_can_be_selected(profile):
    profile(dict.fromkeys(SPECIAL_NAMES, 1))
    for format_name in ("text", "markdown", "json", "xml"):
        assert "\x1b" not in run_checked("opannotate", "--format", format_name).out
    assert {row["symbol"] for row in parse_xml_rows("opannotate")} >= set(SPECIAL_NAMES[:4])
    for format_name in ("csv", "tsv"):
        table = parse_separated(format_name, "opannotate")
        assert [len(row) for row in table] == [len(table[0])] * (1 + len(SPECIAL_NAMES))
        assert {"'=SUM(A1)", "<script>&"} <= {row[5] for row in table}
    for name in SPECIAL_NAMES:
        assert list(count_by_symbol("-i", name).values()) == [1]


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_command_writes_every_format(format_name, profile):
    profile(COUNTS)
    for command in (["optime"], ["opannotate", "-d"], ["opstore", "ls"], ["opstore", "info", "s"]):
        assert "app" in run_checked(*command, "--format", format_name).out


def test_piped_text_is_plain_and_whole(profile):
    counts = {LONG_NAME: 50} | {f"function_{n:03}": 1 for n in range(200)}
    profile(counts)
    text = run_installed("opannotate").out
    assert "\x1b" not in text
    assert [name for name in counts if name not in text] == []


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_terminal_gets_colour_bars_and_the_top_rows_fitted_to_it(columns, profile):
    profile({LONG_NAME: 50} | {f"function_{n:03}": 1 for n in range(200)})
    screen = run_on_terminal("opannotate", columns=columns)
    text = strip_colour(screen)
    assert text != screen
    assert columns < 80 or re.search("[\u2588-\u258f]", text)  # Narrow screens go without bars.
    assert max(map(len, text.splitlines())) <= columns
    assert "insert" in text
    output_text = [line for line in text.splitlines() if "function_" in line]
    assert 5 <= len(output_text) < 200
    assert len({line.index("function_") for line in output_text}) == 1
    assert str(200 - len(output_text)) in text.splitlines()[-1]


def test_no_color_is_honoured(profile, monkeypatch):
    profile(COUNTS)
    monkeypatch.setenv("NO_COLOR", "1")
    screen = run_on_terminal("opannotate")
    assert "alpha" in screen
    assert not re.search(r"\x1b\[(\d+;)*[39]\d[;m]", screen)


def test_import_works_on_a_terminal(project):
    data = build_binary_recording(Binary(project / "app", list(COUNTS)).write(), COUNTS).write()
    assert "shown" in run_on_terminal("opstore", "import", data, "--name", "shown")
    assert count_by_symbol() == COUNTS


@pytest.mark.parametrize("format_name", ["text", "csv"])
def test_reader_that_stops_early_causes_no_traceback(format_name, profile):
    profile({f"function_{n}_{'x' * 400}": 1 for n in range(600)})
    command = build_command_line("opannotate", "--format", format_name)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline()
        process.stdout.close()
        errors = process.stderr.read()
    assert not re.search(b"Traceback|Broken ?[Pp]ipe", errors)


@pytest.mark.parametrize("command", ["optime", "opannotate --top 50", "opannotate --format csv"])
def test_piped_reports_load_no_heavy_library(command, project, imported):
    imported(
        "s", build_binary_recording(Binary(project / "app", list(COUNTS)).write(), COUNTS).write()
    )
    traced = [sys.executable, "-X", "importtime", *build_command_line(*command.split())]
    completed = subprocess.run(traced, capture_output=True, text=True, check=True)
    loaded = set(re.findall(r"\| +(\w+)", completed.stderr))
    assert "opstore" in loaded
    assert not loaded & {"numpy", "elftools", "rich", "capstone"}


def test_json_has_numbers_as_numbers(profile):
    profile(COUNTS)
    [row] = read_rows("optime")
    assert [row[column] for column in FIXED_COLUMNS[:4]] == [10, 100, 10_000, "cpu-clock"]


@pytest.mark.parametrize("key", ["depth", "size", "before", "relation", "ip_address"])
def test_a_label_named_like_a_documented_column_is_text(key):
    import_demo = ("import", DEMO / "perf.data", "--label", f"{key}=deep")
    run_checked("opstore", *import_demo)
    assert run_checked("optime", "--by", key).out.splitlines()[-1].split() == [
        "308",
        "100.00%",
        "deep",
    ]
