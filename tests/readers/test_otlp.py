"""OpenTelemetry profiles, built with opentelemetry-proto."""

import json
import sys
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.profiles.v1development.profiles_pb2 import ProfilesData

from tests.support.commands import (
    count_by_symbol,
    read_info,
    read_rows,
    run_command,
    run_expecting_error,
    sum_by_key,
)

START = 1_700_000_000 * 10**9
STRINGS = ["", "samples", "count", "cpu", "nanoseconds", "main", "work", "app.c", "thread.id"]


def build_message():
    data = ProfilesData()
    dictionary = data.dictionary
    dictionary.string_table.extend(STRINGS)
    for table in ("mapping", "location", "function", "attribute", "stack"):
        getattr(dictionary, f"{table}_table").add()
    for index in (1, 2):
        dictionary.function_table.add(name_strindex=4 + index, filename_strindex=7)
        dictionary.location_table.add().lines.add(function_index=index, line=10 * index)
        dictionary.stack_table.add(location_indices=range(index, 0, -1))
        dictionary.attribute_table.add(key_strindex=8).value.int_value = 100 + index
    resource = data.resource_profiles.add()
    for key, value in {
        "service.name": "web",
        "host.name": "a",
        "process.command_line": "x",
    }.items():
        resource.resource.attributes.add(key=key).value.string_value = value
    profile = resource.scope_profiles.add().profiles.add(
        time_unix_nano=START, duration_nano=10**9, period=50
    )
    profile.sample_type.type_strindex, profile.sample_type.unit_strindex = 1, 2
    profile.period_type.type_strindex, profile.period_type.unit_strindex = 3, 4
    times = [START + 10**8 * index for index in (1, 2, 9)]
    profile.samples.add(stack_index=2, attribute_indices=[1], timestamps_unix_nano=times)
    profile.samples.add(
        stack_index=1, attribute_indices=[2], timestamps_unix_nano=times[2:], values=[4]
    )
    return data, profile


def write_message(data) -> Path:
    (path := Path("in")).write_bytes(data.SerializeToString())
    return path


def test_samples_have_threads_lines_times_and_labels():
    path = write_message(build_message()[0])
    assert sum_by_key(read_rows("opannotate", path, "event:cpu"), "symbol", of="period") == {
        "work": 150,
        "main": 200,
    }
    assert count_by_symbol(path, "tid:101", "label:service.name=web") == {"work": 3}
    assert count_by_symbol(path, "--time", "0.5,") == {"work": 1, "main": 4}
    assert sum_by_key(read_rows("opannotate", path, "--lines"), "line") == {20: 3, 10: 4}
    assert read_info(path)["host"] == "a"
    assert run_command("optime", path, "--by", "process.command_line").status


@pytest.mark.parametrize("encoding", ["json", "proto"])
def test_each_message_of_a_collector_file_is_read(encoding):
    data = build_message()[0]
    if encoding == "json":
        record = json.dumps(MessageToDict(data)).encode() + b"\n"
    else:
        record = data.ByteSize().to_bytes(4) + data.SerializeToString()
    Path("in").write_bytes(2 * record)
    assert count_by_symbol("in") == {"work": 6, "main": 8}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stack_index": 3, "values": [1]}, "lacks the stack 3"),
        ({"attribute_indices": [7], "values": [1]}, "lacks the attribute 7"),
        ({"values": [1, 2], "timestamps_unix_nano": [START]}, "2 values and 1 timestamps"),
        ({"values": [-1]}, "negative"),
    ],
)
def test_invalid_sample_is_refused(fields, message):
    data, profile = build_message()
    profile.samples.add(**fields)
    assert message in run_expecting_error("optime", write_message(data))


def test_sample_of_another_revision_is_refused():
    data, profile = build_message()
    profile.samples[0].MergeFromString(b"\x1a\x01\x01")  # Field 3 as a packed list.
    assert "revision" in run_expecting_error("optime", write_message(data))


def test_missing_package_is_named(monkeypatch):
    path = write_message(build_message()[0])
    monkeypatch.setitem(
        sys.modules, "opentelemetry.proto.profiles.v1development.profiles_pb2", None
    )
    monkeypatch.delitem(sys.modules, "opstore.readers.otlp", raising=False)
    assert "pip install opentelemetry-proto" in run_expecting_error("optime", path)
