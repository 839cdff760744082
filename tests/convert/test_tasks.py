"""Batches of forks, comms, maps and exits, applied to the task state."""

import numpy as np
import pytest

from opstore.convert.tasks import Tasks
from opstore.errors import FormatError
from opstore.model.host import RecordingHost
from opstore.perf.framing import split_records
from opstore.perf.sideband_table import SidebandDecoder, is_sideband
from tests.support.perfdata import Event, Recording

SECOND = 10**9


def apply_records(records, order="<"):
    """Return the state after `records`, which are one second apart."""
    split, _ = split_records(memoryview(b"".join(records)), order)
    rows = np.flatnonzero(is_sideband(split.types))
    tasks = Tasks(RecordingHost(), lambda _: [])
    tasks.apply_table(SidebandDecoder(True).decode_records(split, rows, rows * SECOND))
    return tasks


@pytest.mark.parametrize("order", "<>")
def test_chain_of_forks_inherits_the_state_at_each_fork(order):
    recording = Recording([Event("cpu-clock")], order=order)
    recording.add_exec(100, "first")
    recording.add_mmap(100, 0x1000, 0x1000, "/lib/a.so", 0)
    for pid in range(100, 140):
        recording.add_fork(pid, pid + 1)
    recording.add_comm(100, "second", 100)
    recording.add_mmap(100, 0x2000, 0x1000, "/lib/b.so", 0)
    tasks = apply_records(recording.records, order)
    pids = np.array([100, 101, 140])
    assert tasks.comms.get_latest_values(pids).tolist() == ["second", "first", "first"]
    images = tasks.mapped_images.images
    assert [
        [images[image_id].name for image_id in space.copy_mappings()["image"]]
        for space in tasks.spaces.get_latest_values(pids)
    ] == [["/lib/a.so", "/lib/b.so"], ["/lib/a.so"], ["/lib/a.so"]]


def test_exited_processes_are_discarded_unless_their_pid_is_reused():
    recording = Recording([Event("cpu-clock")])
    recording.add_exec(100, "shell")
    for pid in range(200, 1200):
        recording.add_fork(100, pid)
        for _ in range(4):
            recording.add_comm(pid, "child", pid)
            recording.add_mmap(pid, 0x1000, 0x1000, "/lib/a.so", 0)
            recording.add_mmap(pid, 0x2000, 0x1000, "/lib/b.so", 0)
        recording.add_exit(pid)
    recording.add_fork(100, 200)
    tasks = apply_records(recording.records)
    tasks.discard_before((len(recording.records) + 10) * SECOND)
    assert tasks.comms.list_keys() == tasks.spaces.list_keys() == [100, 200]
    assert tasks.comms.get_latest_values(np.array([200])).tolist() == ["shell"]


def test_exited_threads_are_discarded_although_each_has_only_two_records():
    recording = Recording([Event("cpu-clock")])
    recording.add_exec(100, "server")
    for tid in range(200, 1200):
        recording.add_fork(100, 100, tid=tid)
        recording.add_exit(100, tid)
    tasks = apply_records(recording.records)
    tasks.discard_before((len(recording.records) + 10) * SECOND)
    assert tasks.comms.list_keys() == [100]


@pytest.mark.parametrize("record_type", [1, 3, 4, 7, 10])
def test_record_without_fields_is_rejected(record_type):
    record = record_type.to_bytes(4, "little") + bytes([2, 0, 8, 0])
    with pytest.raises(FormatError, match=f"type {record_type} and size 8 is shorter"):
        apply_records([record])
