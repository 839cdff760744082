"""Tracepoint names in pipe recordings that have tracing data and no event descriptions."""

import pytest

from opstore.readers.perfdata.tracing_data import parse_tracepoint_names
from tests.support.commands import read_rows
from tests.support.perfdata import Event, Recording

HEADER_TRACING_DATA = 66


def encode_tracing_data(recording):
    def encode_section(text):
        return recording.pack("Q", len(text)) + text

    data = b"\x17\x08Dtracing0.5\0" + bytes([recording.order == ">", 8]) + recording.pack("I", 4096)
    data += b"header_page\0" + encode_section(b"page") + b"header_event\0" + encode_section(b"")
    data += recording.pack("I", 1) + encode_section(b"name: print\nID: 5\nformat:\n")
    data += recording.pack("I", 1) + b"sched\0" + recording.pack("I", 2)
    data += encode_section(b"name: sched_wakeup\nID: 300\nformat:\n")
    data += encode_section(b"name: sched_switch\nID: 301\nformat:\n") + bytes(8)
    return data + bytes(-len(data) % 8)


@pytest.mark.parametrize("order", "<>")
def test_tracepoints_are_named_from_tracing_data(order):
    recording = Recording([Event("", 2, 301), Event("", 2, 5)], order)
    data = encode_tracing_data(recording)
    recording.add_record(HEADER_TRACING_DATA, recording.pack("I", len(data)))
    recording.records[-1] += data
    recording.add_sample(10, 0x1000, count=3)
    recording.add_sample(10, 0x1000, count=2, event=1)
    rows = read_rows("optime", recording.write(pipe=True))
    assert {row["event"]: row["samples"] for row in rows} == {
        "sched:sched_switch": 3,
        "ftrace:print": 2,
    }


def test_truncated_tracing_data_gives_no_wrong_name():
    data = encode_tracing_data(Recording())
    expected = {5: "ftrace:print", 300: "sched:sched_wakeup", 301: "sched:sched_switch"}
    for size in range(len(data)):
        assert parse_tracepoint_names(data[:size]).items() <= expected.items()
