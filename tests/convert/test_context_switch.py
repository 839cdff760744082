"""Off-CPU time from synthetic recordings, against the schedule that they were generated from."""

import random
from collections import Counter

import pytest

from opstore.readers.perfdata.reader import PerfReader
from tests.support import perfdata
from tests.support.commands import (
    list_sessions,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.perfdata import CALLCHAIN, PERIOD, RAW, SECOND, START, Event, Recording

SWITCH, LOST_SAMPLES, HEADER_TRACING_DATA, THREAD_MAP, CPU_MAP = 14, 13, 66, 73, 74
SWITCH_OUT, SWITCH_PREEMPT = 1 << 13, 1 << 14
INHERIT_BIT, CONTEXT_SWITCH_BIT, CPU_COUNT_FEATURE = 1, 26, 7
MILLISECOND = SECOND // 1000
PID, CODE, LIBRARY_SIZE = 10, 0x10000, 0x1000
CS = Event("cs", config=3, fields=CALLCHAIN, period=1)
SCHED_SWITCH = Event("sched:sched_switch", type=2, config=301, fields=CALLCHAIN | RAW, period=1)
# As on a PREEMPT_RT kernel, the fields are 4 bytes later than usual.
SCHED_SWITCH_FORMAT = (
    b"name: sched_switch\nID: 301\nformat:\n"
    b"\tfield:pid_t prev_pid;\toffset:28;\tsize:4;\tsigned:1;\n"
    b"\tfield:long prev_state;\toffset:40;\tsize:8;\tsigned:1;\n"
    b"\tfield:pid_t next_pid;\toffset:64;\tsize:4;\tsigned:1;\n\nprint fmt: \n"
)


class SwitchRecording(Recording):
    """A process whose threads block in /lib0 to /lib3. Times are in ms after `START`."""

    def __init__(self, events=(CS,), order="<", has_switch_records=True, tids=(PID,), cpus=2):
        super().__init__(events, order)
        self._flag_bits = [INHERIT_BIT] + [CONTEXT_SWITCH_BIT] * has_switch_records
        self.add_record(perfdata.HEADER_FEATURE, self.pack("QII", CPU_COUNT_FEATURE, 2, 2))
        entries = b"".join(self.pack("q16x", tid) for tid in tids)
        self.add_record(THREAD_MAP, self.pack("Q", len(tids)) + entries)
        self.add_record(CPU_MAP, self.pack("HxxHH", 2, 0, cpus - 1))
        if SCHED_SWITCH in events:
            data = SCHED_SWITCH_FORMAT + bytes(-len(SCHED_SWITCH_FORMAT) % 8)
            self.add_record(HEADER_TRACING_DATA, self.pack("I4x", len(data)))
            self.records[-1] += data
        for index in range(4):
            self.add_mmap(PID, CODE + index * LIBRARY_SIZE, LIBRARY_SIZE, f"/lib{index}", time=0)
        self.add_exec(PID + 1000, "first", time=START)

    def _encode_attr(self, event):
        attr = super()._encode_attr(event)
        bits = self._flag_bits if self.order == "<" else [63 - bit for bit in self._flag_bits]
        flags = int.from_bytes(attr[40:48], "little" if self.order == "<" else "big")
        return attr[:40] + self.pack("Q", flags | sum(1 << bit for bit in bits)) + attr[48:]

    def add_timed_record(self, record_type, time, tid, body=b"", misc=0):
        sample_id = self.pack("IIQIIQ", PID, tid, START + round(time * MILLISECOND), 0, 0, 700)
        self.add_record(record_type, body + sample_id, misc)

    def switch_out(self, time, tid, library=0, is_preempted=False):
        if library is not None:
            address = CODE + library * LIBRARY_SIZE
            self.add_sample(PID, address, tid=tid, time=START + time * MILLISECOND)
        self.add_timed_record(SWITCH, time, tid, misc=SWITCH_OUT | SWITCH_PREEMPT * is_preempted)

    def switch_in(self, time, tid):
        self.add_timed_record(SWITCH, time, tid)

    def add_task_record(self, record_type, time, tid):
        self.add_timed_record(record_type, time, tid, self.pack("IIIIQ", PID, PID, tid, PID, 0))

    def add_sched_switch(self, time, tid, state, next_tid, library=0):
        raw = self.pack("28xI8xq16xI", tid, state, next_tid)
        address, clock_time = CODE + library * LIBRARY_SIZE, START + time * MILLISECOND
        self.add_sample(PID, address, tid=tid, time=clock_time, raw=raw)
        if not tid:  # `add_sample` takes a tid of 0 to mean the pid.
            self.records[-1] = self.records[-1].replace(self.pack("II", PID, PID), bytes(8), 1)


def read_waits(*selection, keys=("tid", "image", "state")):
    """Return the milliseconds of off-CPU time by `keys`."""
    rows = read_rows("optime", *selection, "event:off-cpu", "--by", ",".join(keys))
    return {key: time / MILLISECOND for key, time in sum_by_key(rows, *keys, of="period").items()}


def read_placeholders(path):
    rows = read_rows("opannotate", path, "event:off-cpu", "image:[[]off-cpu]")
    return {row["symbol"]: row["period"] / MILLISECOND for row in rows}


def generate_schedule(recording, rng):
    """Write 12 threads that migrate between two rings. Return each wait's key, start and end."""
    transitions, waits, end_time = [], [], 600
    for tid in range(PID, PID + 12):
        time = rng.randrange(100)
        transitions.append((time, recording.add_task_record, (perfdata.FORK, time, tid)))
        key = (tid, "[off-cpu]", "preempted")
        while True:
            start_time, time = time, time + rng.choice([1, 2, 5, 20, 150])
            waits.append((key, start_time, min(time, end_time)))
            if time + 10 >= end_time:
                waits[-1] = (key, start_time, end_time)
                break
            transitions.append((time, recording.switch_in, (time, tid)))
            time += rng.randint(1, 9)
            if rng.random() < 0.03:
                transitions.append((time, recording.add_task_record, (perfdata.EXIT, time, tid)))
                transitions.append((time + 1, recording.switch_out, (time + 1, tid)))
                break
            library, is_preempted = rng.choice([0, 1, 2, 3, None]), rng.random() < 0.3
            transitions.append((time, recording.switch_out, (time, tid, library, is_preempted)))
            image = "[off-cpu]" if library is None else f"/lib{library}"
            key = (tid, image, "preempted" if is_preempted else "blocked")
    transitions.append((end_time, recording.add_task_record, (perfdata.EXIT, end_time, 99)))
    rings = [[], []]
    for transition in sorted(transitions, key=lambda transition: transition[0]):
        rng.choice(rings).append(transition)
    for round_time in range(0, end_time + 20, 10):
        for drain_time, ring in zip((round_time, round_time + 5), rings, strict=True):
            while ring and ring[0][0] <= drain_time:
                _, add_records, arguments = ring.pop(0)
                add_records(*arguments)
        recording.end_round()
    return waits


def sum_overlaps(waits, begin_time=0, end_time=10**6):
    totals = Counter()
    for key, start, end in waits:
        totals[key] += max(min(end, end_time) - max(start, begin_time), 0)
    return dict(+totals)


@pytest.mark.parametrize("chunk_bytes", [100, 700, PerfReader.chunk_bytes])
@pytest.mark.parametrize(("seed", "order"), [(1, "<"), (2, ">"), (3, "<")])
def test_waits_match_the_schedule(chunk_bytes, seed, order, monkeypatch):
    monkeypatch.setattr(PerfReader, "chunk_bytes", chunk_bytes)
    recording = SwitchRecording(order=order)
    waits = generate_schedule(recording, random.Random(seed))
    path = recording.write(pipe=seed == 3)
    assert read_waits(path) == sum_overlaps(waits)
    assert sum(row["samples"] for row in read_rows("optime", path, "event:off-cpu")) == len(waits)


def test_import_clips_waits_to_its_range_and_epochs():
    recording = SwitchRecording()
    waits = generate_schedule(recording, random.Random(4))
    options = ["--time", "0.1,0.45", "--epoch-every", "100ms"]
    run_checked("opstore", "import", recording.write(), "--name", "part", *options)
    bounds = [(100, 200), (200, 300), (300, 400), (400, 450)]
    assert [read_waits(name) for name in sorted(list_sessions())] == [
        sum_overlaps(waits, *pair) for pair in bounds
    ]


def test_no_wait_is_inferred_from_an_unpaired_switch_out():
    recording = SwitchRecording()
    recording.switch_out(1, PID, library=0)
    recording.switch_out(5, PID, library=1)
    recording.switch_in(7, PID)
    assert read_waits(recording.write()) == {(PID, "/lib1", "blocked"): 2}


def test_a_direct_switch_ends_the_wait_when_the_previous_thread_stops():
    recording = SwitchRecording()
    recording.switch_out(1, PID)
    recording.switch_out(5, 11)
    recording.switch_in(5.002, PID)
    assert read_waits(recording.write(), f"tid:{PID}", keys=["image"]) == {"/lib0": 4}


def add_busy_rounds(recording, times):
    for time in times:
        recording.switch_out(time, 11, library=3)
        recording.switch_in(time + 1, 11)
        recording.end_round()


def test_no_wait_spans_lost_records():
    recording = SwitchRecording()
    recording.switch_out(1, PID, library=0)
    recording.switch_out(1, 12, library=1)
    add_busy_rounds(recording, [10, 20, 30, 40])
    # Both threads resumed during the loss. One blocked again, and the other never stopped.
    recording.add_timed_record(perfdata.LOST, 100, 11, recording.pack("QQ", 700, 5))
    recording.switch_in(130, PID)
    path = recording.write()
    assert read_waits(path, f"tid:{PID},12") == {
        (PID, "/lib0", "blocked"): 20,
        (12, "/lib1", "blocked"): 20,
        (PID, "[off-cpu]", "unknown"): 30,
    }
    assert read_placeholders(path) == {"[no stack: records were lost]": 30}


def test_a_loss_that_only_the_final_count_reports_ends_open_waits():
    recording = SwitchRecording()
    recording.switch_out(1, PID)
    add_busy_rounds(recording, [10, 20, 30, 40])
    recording.add_record(LOST_SAMPLES, recording.pack("Q24xQ", 5, 700))
    assert read_waits(recording.write(), f"tid:{PID}", keys=["image"]) == {"/lib0": 20}


@pytest.mark.parametrize("has_clock", [False, True])
def test_threads_that_predate_the_recording(has_clock):
    """Thread 11 wakes, 12 never does, 13 runs throughout, and 14 is not a target."""
    events = [CS, Event(fields=PERIOD)] if has_clock else [CS]
    recording = SwitchRecording(events, tids=[11, 12, 13])
    for tid in (11, 12, 13, 14):
        recording.add_comm(PID, "worker", tid, time=0)
    if has_clock:
        recording.add_sample(PID, CODE, tid=13, event=1)
    recording.switch_in(30, 11)
    recording.add_task_record(perfdata.EXIT, 50, 11)
    path = recording.write()
    assert read_waits(path, keys=["tid"]) == ({11: 30, 12: 50} if has_clock else {11: 30})
    assert list(read_placeholders(path)) == ["[no stack: waiting since before the recording]"]


def build_sched_switches(**options):
    recording = SwitchRecording([SCHED_SWITCH], has_switch_records=False, **options)
    recording.add_sched_switch(2, PID, 1, 11, library=0)
    recording.add_sched_switch(5, 11, 0x100, PID, library=1)
    recording.add_sched_switch(9, PID, 2, 0, library=2)
    recording.add_sched_switch(20, 0, 0, 11)
    return recording.write()


@pytest.mark.parametrize("order", "<>")
def test_system_wide_sched_switch_needs_no_switch_records(order):
    assert read_waits(build_sched_switches(tids=[-1], order=order)) == {
        (PID, "/lib0", "blocked"): 3,
        (PID, "/lib2", "blocked"): 11,
        (11, "/lib1", "preempted"): 15,
        (11, "[off-cpu]", "unknown"): 2,
    }


@pytest.mark.parametrize("options", [{"tids": [PID]}, {"tids": [-1], "cpus": 1}])
def test_switches_are_only_counted_if_some_switch_ins_are_unrecorded(options):
    path = build_sched_switches(**options)
    assert {row["event"] for row in read_rows("optime", path)} == {"sched:sched_switch"}
    assert "--switch-events" in run_checked("optime", path).err


def test_a_short_switch_record_is_an_error():
    recording = SwitchRecording()
    recording.add_record(SWITCH, bytes(8))
    assert "switch record has 16 bytes" in run_expecting_error("optime", recording.write())
