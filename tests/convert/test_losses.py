"""Imports of recordings with LOST and LOST_SAMPLES records."""

import pytest

from opstore.convert.losses import LossTimeline
from opstore.perf.sideband import LossRecord
from tests.support.commands import count_by_image, list_sessions, read_info, run_checked
from tests.support.perfdata import (
    CALLCHAIN,
    PERIOD,
    SECOND,
    START,
    Event,
    Recording,
    build_process_recording,
)

LOST_SAMPLES = 13
FIXED_ADDRESS, LIBC_ADDRESS, UNMAPPED_ADDRESS = 0x401000, 0x7F00_0000_0000, 0x7F55_0000_0000


def add_read_back_count(recording, count):
    recording.add_record(LOST_SAMPLES, recording.pack("Q32x", count))


def import_lost_count(recording):
    run_checked("opstore", "import", recording.write(), "--name", "s")
    return int(read_info("s")["lost"])


def import_counts_by_image(recording):
    run_checked("opstore", "import", recording.write(), "--name", "s")
    return count_by_image()


def build_fixed_address_recording(fields=PERIOD):
    recording = Recording([Event(fields=fields)])
    recording.add_exec(10, "alpha")
    recording.add_mmap(10, FIXED_ADDRESS, 0x1000, "/opt/alpha")
    recording.add_mmap(10, LIBC_ADDRESS, 0x1000, "/opt/libc.so")
    recording.add_sample(10, FIXED_ADDRESS, count=5)
    return recording


@pytest.mark.parametrize(
    ("event", "read_back_count", "expected"),
    [
        (Event(), 6, 0),
        (Event("task-clock", config=1), 6, 0),
        (Event(), 10, 4),
        (Event(fields=0), 6, 6),
        (Event("page-faults", config=2, fields=PERIOD), 6, 6),
    ],
    ids=["cpu-clock", "task-clock", "overflow-too", "no-period-field", "not-a-clock"],
)
def test_ticks_in_a_period_are_not_lost(event, read_back_count, expected):
    recording = build_process_recording(5, events=[event])
    recording.add_sample(10, 0x10010, count=2, period=4000)
    add_read_back_count(recording, read_back_count)
    assert import_lost_count(recording) == expected


def test_an_overflow_is_counted_once():
    recording = build_process_recording(5)
    recording.add_lost(30)
    recording.add_sample(10, 0x10010, period=3000)
    add_read_back_count(recording, 32)
    assert import_lost_count(recording) == 30


def test_losses_are_reported_by_time():
    timeline = LossTimeline()
    timeline.add_loss(100, LossRecord("lost_in_ring", 3))
    timeline.add_loss(200, LossRecord("lost_in_ring", 4))
    assert [timeline.get_counters(time)["lost"] for time in (99, 100, 199, 200)] == [0, 3, 3, 7]


def test_a_lost_exec_invalidates_the_fixed_address_executable():
    recording = build_fixed_address_recording()
    recording.add_lost(100)
    recording.add_sample(10, FIXED_ADDRESS, count=7)
    recording.add_sample(10, UNMAPPED_ADDRESS)
    recording.add_sample(10, FIXED_ADDRESS, count=2)
    assert import_counts_by_image(recording) == {"/opt/alpha": 5, "[lost]": 9, "[unknown]": 1}


def test_an_overflow_alone_invalidates_nothing():
    recording = build_fixed_address_recording()
    recording.add_lost(100)
    recording.add_sample(10, FIXED_ADDRESS, count=7)
    assert import_counts_by_image(recording) == {"/opt/alpha": 12}


def test_a_lost_library_mapping_invalidates_nothing():
    recording = build_fixed_address_recording()
    recording.add_lost(100)
    for address in (UNMAPPED_ADDRESS, LIBC_ADDRESS, FIXED_ADDRESS):
        recording.add_sample(10, address)
    assert import_counts_by_image(recording) == {"/opt/alpha": 6, "/opt/libc.so": 1, "[unknown]": 1}


@pytest.mark.parametrize(
    ("earlier_caller", "expected"),
    [(LIBC_ADDRESS + 8, {"/opt/alpha": 8, "[lost]": 7}), (UNMAPPED_ADDRESS, {"/opt/alpha": 15})],
    ids=["frame-pointers", "no-frame-pointers"],
)
def test_callers_are_evidence_only_if_they_were_mapped_before(earlier_caller, expected):
    recording = build_fixed_address_recording(PERIOD | CALLCHAIN)
    recording.add_sample(10, FIXED_ADDRESS, count=3, callers=[earlier_caller])
    recording.add_lost(100)
    recording.add_sample(10, FIXED_ADDRESS, count=7, callers=[UNMAPPED_ADDRESS])
    assert import_counts_by_image(recording) == expected


def test_a_loss_is_charged_to_its_own_epoch():
    recording = build_process_recording(5)
    recording.add_sample(10, 0x10010, time=START + SECOND * 3 // 2)
    recording.add_lost(30)
    recording.add_sample(10, 0x10010)
    recording.add_sample(10, 0x10010, time=START + SECOND * 5 // 2)
    run_checked("opstore", "import", recording.write(), "--name", "s", "--epoch-every", "1s")
    assert [int(read_info(name)["lost"]) for name in sorted(list_sessions())] == [0, 30, 0]
