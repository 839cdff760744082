"""Reading both layouts of `perf record --off-cpu`."""

import os
from pathlib import Path

import pytest

from opstore.readers.perfdata.reader import PerfReader
from opstore.store.directory import Store
from tests.support.commands import read_rows, run_checked, run_expecting_error, sum_by_key
from tests.support.elf import Binary
from tests.support.off_cpu import OffCpuRecording
from tests.support.perfdata import PERIOD, RAW, SECOND, Event, Recording

BASE_ADDRESS = 0x7000_0000
CHECKSUM_DIGITS = 16
FUNCTIONS = ["main", "compute", "lock", "sleep"]


@pytest.fixture
def binary(project):
    return Binary(project / "app", FUNCTIONS).write()


def build_stack(binary, *functions, base_address=BASE_ADDRESS):
    return [base_address + binary.get_function_offset(name) + 4 for name in functions]


def start_recording(binary, **options):
    recording = OffCpuRecording(**options)
    recording.add_exec(10, "app")
    recording.map_binary(10, binary, BASE_ADDRESS)
    recording.add_fork(10, 10, tid=11)
    recording.add_sample(10, *build_stack(binary, "compute"), count=5)
    return recording


def sum_off_cpu_time(program, *keys, arguments=()):
    rows = read_rows(program, "perf.data", "event:off-cpu", *arguments)
    assert {row["unit"] for row in rows} == {"nanoseconds"}
    return sum_by_key(rows, *keys, of="period")


@pytest.mark.parametrize("is_pipe", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("has_raw_layout", [False, True])
def test_totals_have_their_thread_and_stack(binary, has_raw_layout, order, is_pipe):
    recording = start_recording(binary, has_raw_layout=has_raw_layout, order=order)
    recording.add_total(10, 3 * SECOND, build_stack(binary, "lock", "main"), tid=11)
    recording.add_total(10, SECOND, build_stack(binary, "sleep", "compute", "main"))
    recording.write(pipe=is_pipe)
    assert sum_off_cpu_time("optime", "pid", "tid", "cpu", arguments=["--by", "pid,tid,cpu"]) == {
        (10, 11, None): 3 * SECOND,
        (10, 10, None): SECOND,
    }
    run_checked(
        "opstore", "export", "perf.data", "event:off-cpu", "--to", "folded", "-o", "out.folded"
    )
    folded = Path("out.folded").read_text()
    assert [line.split()[0] for line in folded.splitlines()] == [
        "main;compute;sleep",
        "main;lock",
    ]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("ids", [(10, 11), (11, 10)])
def test_waits_belong_to_the_thread_in_the_raw_field(binary, ids, order):
    recording = start_recording(binary, order=order)
    recording.add_cgroup(77, b"/web")
    recording.add_wait(ids, 2 * SECOND, build_stack(binary, "lock", "main"), cgroup=77)
    recording.add_wait(ids, SECOND, [], cgroup=77)
    recording.add_total(10, 5000, build_stack(binary, "lock", "main"), tid=11)
    recording.write()
    assert sum_off_cpu_time("opannotate", "symbol") == {
        "lock": 2 * SECOND + 5000,
        "[unknown]": SECOND,
    }
    assert sum_off_cpu_time(
        "optime", "pid", "tid", "cgroup", arguments=["--by", "pid,tid,cgroup"]
    ) == {(10, 11, "/web"): 3 * SECOND, (10, 11, ""): 5000}


@pytest.mark.parametrize("has_raw_layout", [False, True])
def test_totals_do_not_change_the_duration_dates_or_input_id(binary, store, has_raw_layout):
    recording = start_recording(binary, has_raw_layout=has_raw_layout)
    recording.add_sample(10, BASE_ADDRESS, time=recording.now + 2 * SECOND)
    descriptions, time_ids = [], set()
    for name in ("without", "with"):
        os.utime(recording.write(), (1_700_000_000, 1_700_000_000))
        run_checked("opstore", "import", "perf.data", "--name", name)
        metadata = Store(str(store)).open_session(name).metadata
        descriptions.append((metadata.started, metadata.ended, metadata.duration))
        time_ids |= {input_id[:-CHECKSUM_DIGITS] for input_id in metadata.inputs}
        recording.add_total(10, 9 * SECOND, build_stack(binary, "lock"))
    assert descriptions == [pytest.approx((1_699_999_998, 1_700_000_000, 2), abs=1e-3)] * 2
    assert len(time_ids) == 1


def test_a_file_with_only_totals_is_read(binary):
    recording = OffCpuRecording()
    recording.map_binary(10, binary, BASE_ADDRESS)
    recording.add_total(10, SECOND, build_stack(binary, "lock"))
    recording.write()
    assert sum_off_cpu_time("opannotate", "symbol") == {"lock": SECOND}


def test_totals_are_named_after_their_process_exits_or_execs(binary, project, monkeypatch):
    monkeypatch.setattr(PerfReader, "chunk_bytes", 4096)
    other = Binary(project / "other", ["poll"]).write()
    recording = start_recording(binary)
    recording.add_fork(10, 20)
    recording.add_exec(20, "other")
    recording.map_binary(20, other, 2 * BASE_ADDRESS)
    recording.add_exit(20)
    for pid in range(100, 900):
        recording.now += SECOND // 10
        recording.add_fork(10, pid)
        recording.add_sample(pid, BASE_ADDRESS)
        recording.add_exit(pid)
        recording.end_round()
    recording.add_total(20, 1, build_stack(binary, "sleep"))
    recording.add_total(20, 2, build_stack(other, "poll", base_address=2 * BASE_ADDRESS))
    recording.write()
    assert sum_off_cpu_time("opannotate", "comm", "symbol", arguments=["--by", "comm"]) == {
        ("app", "sleep"): 1,
        ("other", "poll"): 2,
    }


def test_totals_are_in_no_time_range(binary):
    recording = start_recording(binary)
    recording.add_total(10, SECOND, build_stack(binary, "lock"))
    recording.write()
    run_checked("opstore", "import", "perf.data", "--time", "0,100", "--name", "part")
    result = run_checked("optime", "part")
    assert "off-cpu" not in result.out
    assert "left out perf's off-CPU totals" in result.err
    message = run_expecting_error("opstore", "import", "perf.data", "--epoch-every", "1s")
    assert "without --epoch-every" in message


def test_other_bpf_output_events_are_counts():
    recording = Recording([Event("bpf-output", 1, 10, PERIOD | RAW)])
    recording.add_sample(10, BASE_ADDRESS, period=1)
    [row] = read_rows("optime", recording.write())
    assert (row["event"], row["period"], row["unit"]) == ("bpf-output", 1, "count")


@pytest.mark.parametrize(
    ("duration", "raw_size", "expected_message"),
    [
        (1, 12, "8 bytes of raw data"),
        (1, 36, "a callchain of 2 entries in 32 bytes"),
        (2**63, 52, f"duration {2**63}"),
        (2**62, 52, "inconsistent with its end time"),
    ],
)
def test_invalid_raw_data_is_an_error(binary, duration, raw_size, expected_message):
    recording = start_recording(binary)
    raw = recording.encode_payload((10, 10), duration, [BASE_ADDRESS])
    recording.add_sample(0, 0, event=1, raw=raw[:raw_size])
    assert expected_message in run_expecting_error("optime", recording.write())


def test_a_wait_is_divided_by_time_and_a_total_is_left_out(binary):
    recording = start_recording(binary)
    recording.add_wait((10, 11), 2 * SECOND, build_stack(binary, "lock"))
    run_checked("opstore", "import", recording.write(), "--epoch-every", "1.5s", "--name", "part")
    rows = read_rows("optime", "session:part-*", "event:off-cpu", "--by", "session")
    assert [row["period"] for row in rows] == pytest.approx([1.5e9, 0.5e9], abs=10_000)
    recording.add_total(10, SECOND, build_stack(binary, "sleep"))
    recording.write()
    assert sum_off_cpu_time("opannotate", "symbol", arguments=["--time", "1,1.5"]) == {
        "lock": SECOND // 2
    }
