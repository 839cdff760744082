"""Reports that skip the sample rows, or most names, give the counts that were recorded."""

import random
from collections import Counter
from pathlib import Path

import pytest

from opstore.encoding.segment import Segment
from tests.support.commands import read_report, read_rows, run_checked, sum_by_key
from tests.support.elf import Binary
from tests.support.perfdata import PERIOD, Event, Recording
from tests.support.stacks import START

EVENTS = ("cpu-clock", "faults")
COMMAND_BY_PID = {10: "make", 11: "cc", 12: "ld", 13: "cc"}


@pytest.fixture
def samples():
    """Import a session, and return the event, pid, function and offset of each sample."""
    rng, binary = random.Random(1), Binary(Path("app").absolute(), list("abcdef")).write()
    recording = Recording([Event(name, 1, 2 * (name == "faults"), PERIOD) for name in EVENTS])
    for pid, command in COMMAND_BY_PID.items():
        recording.add_exec(pid, command)
        recording.map_binary(pid, binary, START)
    samples = [
        (rng.randrange(2), rng.choice([*COMMAND_BY_PID]), rng.choice("aabcdef"), rng.randrange(8))
        for _ in range(400)
    ]
    for event, pid, function, offset in samples:
        address = START + binary.get_function_offset(function) + offset
        recording.add_sample(pid, address, event=event, period=3)
    run_checked("opstore", "import", recording.write("run.data"))
    run_checked("opstore", "verify")
    return samples


def test_symbols_by_command_need_no_sample_rows(samples, monkeypatch):
    monkeypatch.delattr(Segment, "read_block")
    expected = Counter(
        (EVENTS[event], COMMAND_BY_PID[pid], name) for event, pid, name, _ in samples
    )
    rows = read_rows("opannotate", "--by", "comm")
    assert sum_by_key(rows, "event", "comm", "symbol") == expected
    assert len(rows) == len(expected)
    assert sum_by_key(read_rows("opannotate", "comm:cc"), "event", "symbol") == {
        (event, name): count
        for (event, command, name), count in expected.items()
        if command == "cc"
    }


def test_a_process_is_told_apart_from_others_of_its_command(samples):
    expected = Counter(("cc", name) for _, pid, name, _ in samples if pid == 13)
    assert (
        sum_by_key(read_rows("opannotate", "pid:13", "--by", "comm"), "comm", "symbol") == expected
    )


@pytest.mark.parametrize("state", ["live", "frozen"])
@pytest.mark.parametrize("options", [[], ["--relative"], ["event:faults"]], ids=str)
def test_top_addresses_and_the_omitted_rows_add_up(samples, state, options):
    if state == "frozen":
        run_checked("opstore", "freeze")
    report = read_report("opannotate", "-d", "--top", "5", *options)
    assert report == read_report("opannotate", "-d", "--top", "5", "-i", "*", *options)
    for omitted in report["omitted"]:
        counts = Counter(sample[2:] for sample in samples if EVENTS[sample[0]] == omitted["event"])
        expected = sorted(counts.values(), reverse=True)
        shown = [row["samples"] for row in report["rows"] if row["event"] == omitted["event"]]
        assert shown == expected[:5]
        assert (omitted["rows"], omitted["samples"]) == (len(expected) - 5, sum(expected[5:]))
    assert len(report["omitted"]) == (1 if "event:faults" in options else 2)
