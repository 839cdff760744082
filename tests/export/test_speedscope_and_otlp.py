"""The speedscope and otlp exports, read by speedscope itself and by opentelemetry-proto."""

import json
from collections import Counter
from pathlib import Path

import pytest
from opentelemetry.proto.profiles.v1development.profiles_pb2 import ProfilesData

from tests.support.browser import browser  # noqa: F401
from tests.support.commands import read_rows, run_checked, run_expecting_error
from tests.support.machine import DEMO
from tests.support.programs import capture_output

# The thread, start in ms and stack of each sample. Each lasts 10 ms.
SAMPLES = [(7, 0, "main;zip"), (8, 10, "run"), (7, 10, "main;add"), (7, 50, "main;zip")]


@pytest.fixture(autouse=True)
def import_samples(store):
    lines = []
    for tid, start, stack in SAMPLES:
        lines.append(f"app 7/{tid} 5.{start:03}000: 10000000 cpu-clock:")
        lines += [*(f"\t10 {name} (/opt/app)" for name in reversed(stack.split(";"))), ""]
    Path("in.txt").write_text("\n".join(lines) + "\n")
    run_checked("opstore", "import", "in.txt", "--name", "one")


def test_speedscope_shows_each_thread_in_time_order(browser, project):  # noqa: F811
    run_checked("opstore", "export", "--to", "speedscope", "-o", "out.json", "one")
    capture_output("npm", "install", "--prefix", project, "--ignore-scripts", "speedscope@1.25.0")
    page = browser.new_page()
    page.goto((project / "node_modules/speedscope/dist/release/index.html").as_uri())
    page.set_input_files("input[type=file]", "out.json")
    with page.expect_download() as download:
        page.get_by_text("Export").click()
    document = json.loads(download.value.path().read_text())
    names = [frame["name"] for frame in document["shared"]["frames"]]
    events = {
        profile["name"]: " ".join(
            f"{event['type']}:{names[event['frame']]}:{event['at'] // 10**6}"
            for event in profile["events"]
        )
        for profile in document["profiles"]
    }
    assert events == {
        "app 7, cpu-clock": "O:main:0 O:zip:0 C:zip:10 O:add:10 C:add:20 C:main:20 "
        "O:main:50 O:zip:50 C:zip:60 C:main:60",
        "app 8, cpu-clock": "O:run:10 C:run:20",
    }


def test_otlp_has_each_stack_with_its_thread():
    run_checked("opstore", "export", "--to", "otlp", "-o", "out.pb", "one")
    data = ProfilesData.FromString(Path("out.pb").read_bytes())
    tables, strings = data.dictionary, data.dictionary.string_table
    assert not any(
        table[0].ByteSize() for field, table in tables.ListFields() if field.message_type
    )
    totals = Counter()
    for profile in data.resource_profiles[0].scope_profiles[0].profiles:
        for sample in profile.samples:
            indexes = reversed(tables.stack_table[sample.stack_index].location_indices)
            lines = (tables.location_table[index].lines[0] for index in indexes)
            stack = ";".join(
                strings[tables.function_table[line.function_index].name_strindex] for line in lines
            )
            attributes = (tables.attribute_table[index] for index in sample.attribute_indices)
            tid = {strings[entry.key_strindex]: entry.value.int_value for entry in attributes}[
                "thread.id"
            ]
            totals[strings[profile.sample_type.unit_strindex], tid, stack] += sum(sample.values)
    expected = Counter()
    for tid, _, stack in SAMPLES:
        expected.update({("count", tid, stack): 1, ("nanoseconds", tid, stack): 10**7})
    assert totals == expected


@pytest.mark.parametrize("format_name", ["speedscope", "otlp"])
@pytest.mark.parametrize("selection", ["one", "folded.txt", "demo"])
def test_import_of_an_export_has_the_same_counts(format_name, selection):
    Path("folded.txt").write_text('main;"a\\ 3\nmain 2\n')
    run_checked("opstore", "import", DEMO / "perf.data", "--root", DEMO / "root", "--name", "demo")
    run_checked("opstore", "export", "--to", format_name, "-o", "out", selection)
    for command in (("optime", "--by", "comm,pid,tid"), ("opannotate", "--inclusive")):
        actual, expected = (
            Counter(
                json.dumps(row | {"symbol_address": 0, "build": 0}, sort_keys=True)
                for row in read_rows(*command, name)
            )
            for name in ("out", selection)
        )
        assert actual == expected


@pytest.mark.parametrize("format_name", ["speedscope", "otlp"])
def test_empty_selection_writes_no_file(format_name):
    command = ("opstore", "export", "--to", format_name, "-o", "out", "--ignore", "*")
    assert "no samples" in run_expecting_error(*command)
    assert not Path("out").exists()
