"""Selecting and grouping by time, against counts that are computed from the samples' timestamps."""

import gzip
import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import opstore
from opstore.encoding.segment import Segment
from opstore.model.time_axis import TimeAxis
from opstore.profile.timeline import build_timeline
from opstore.proto import pprof
from opstore.readers.perfdata.reader import PerfReader
from tests.support.commands import (
    count_by_symbol,
    read_info,
    read_report,
    read_rows,
    run_checked,
    run_expecting_error,
    run_on_terminal,
    strip_colour,
    sum_by_key,
)
from tests.support.elf import Binary
from tests.support.machine import REPOSITORY
from tests.support.perfdata import CALLCHAIN, PERIOD, SECOND, START, Event, Recording

MILLISECOND = 1_000_000
ORIGIN = START + SECOND
BASE = 0x7000_0000
FUNCTIONS = ["main", "parse", "render", "spike"]


def write_samples(samples, path="perf.data", end_time=None):
    """Write samples of (offset in ns, tid, function, period). `main` calls each function."""
    binary = Binary(Path("app").absolute(), FUNCTIONS)
    if not binary.path.exists():
        binary.write()
    recording = Recording([Event(fields=PERIOD | CALLCHAIN)])
    recording.add_exec(10, "app")
    recording.map_binary(10, binary, BASE)
    recording.add_fork(10, 10, tid=11)
    for index, (offset, tid, function, period) in enumerate(samples):
        address, caller = (
            BASE + binary.get_function_offset(name) + 4 for name in (function, "main")
        )
        recording.add_sample(
            10, address, tid=tid, time=ORIGIN + offset, period=period, callers=[caller]
        )
        if index % 100 == 99:
            recording.end_round()
    recording.write(path)
    if end_time:
        os.utime(path, (end_time, end_time))
    return path


@pytest.fixture
def samples(monkeypatch):
    """20 s of samples in perf.data, which is read in many batches and stored in several segments."""
    monkeypatch.setattr(PerfReader, "chunk_bytes", 1 << 16)
    monkeypatch.setattr("opstore.profile.merge.MAX_BLOCK_ROWS", 900)
    rng = random.Random(1)
    offsets = [0, *sorted(rng.randrange(20 * SECOND) for _ in range(4000))]
    samples = [
        (
            offset,
            rng.choice([10, 11]),
            rng.choice(FUNCTIONS[1:]),
            rng.choice([1000, 1000, 7, 2**33]),
        )
        for offset in offsets
    ]
    write_samples(samples)
    return samples


def sum_periods(samples, start, end, get_key):
    sums = Counter()
    for offset, tid, function, period in samples:
        if round(start * SECOND) <= offset < round(end * SECOND):
            sums[get_key(offset, tid, function)] += period
    return sums


@pytest.mark.parametrize(
    "options", [[], ["-d"], ["--inclusive"], ["--focus", "main"], ["--inline"]], ids=str
)
def test_range_has_the_samples_of_the_intervals_that_it_states(samples, imported, options):
    imported("run", "perf.data")
    expected = sum_periods(samples, 3, 7.04, lambda _offset, _tid, function: function)
    for selector in ("run", "perf.data"):
        report = read_report("opannotate", selector, "--time", "3.01,7.03", *options)
        assert report["time_range"] == [3, 7.04]
        assert +Counter(sum_by_key(report["rows"], "symbol", of="period")) == expected
        assert sum(row["percent"] for row in report["rows"]) == pytest.approx(100)


def test_adjacent_ranges_add_up_to_the_whole(samples, imported):
    imported("run", "perf.data")
    total = Counter()
    for time_range in (",0.333", "0.333,5.02", "5.02,19.9", "19.9,"):
        total.update(count_by_symbol("--time", time_range))
    assert total == Counter(function for _, _, function, _ in samples)


def test_range_may_be_in_perf_timestamps(samples):
    absolute = count_by_symbol(
        "perf.data", "--time", f"{ORIGIN / SECOND + 2},{ORIGIN / SECOND + 4}"
    )
    assert absolute == Counter(s[2] for s in samples if 2 * SECOND <= s[0] < 4 * SECOND)


@pytest.mark.parametrize("program", ["optime", "opannotate"])
def test_rows_by_time_and_thread(samples, imported, program):
    imported("run", "perf.data")
    rows = read_rows(program, "--by", "time,tid", "--interval", "2s", "--time", "1,")
    expected = sum_periods(
        samples, 1, 20, lambda offset, tid, _: (1 + (offset - SECOND) // (2 * SECOND) * 2, tid)
    )
    assert sum_by_key(rows, "time", "tid", of="period") == expected


def test_interval_is_rounded_to_whole_stored_intervals(samples):
    result = run_checked("optime", "perf.data", "--by", "time", "--interval", "90ms")
    assert "--interval uses 80 ms" in result.err
    assert "--by time" in run_expecting_error("optime", "perf.data", "--interval", "1s", status=2)


def test_every_interval_has_a_row():
    write_samples([(0, 10, "parse", 1), (35 * MILLISECOND, 10, "parse", 1)])
    rows = read_rows("optime", "perf.data", "--by", "time")
    assert [(row["time"], row["samples"]) for row in rows] == [
        (0, 1),
        (0.01, 0),
        (0.02, 0),
        (0.03, 1),
    ]


@pytest.mark.parametrize(
    ("length", "options", "expected_resolution"),
    [
        (5119, [], "10 ms"),
        (5120, [], "20 ms"),
        (60_000, [], "160 ms"),
        (60_000, ["--time-resolution", "1ms"], "1 ms"),
    ],
)
def test_resolution_is_doubled_to_fit(length, options, expected_resolution):
    write_samples([(0, 10, "parse", 1), (length * MILLISECOND, 10, "parse", 1)])
    run_checked("opstore", "import", "--name", "run", *options)
    assert read_info("run")["time_resolution"] == expected_resolution


def test_other_reports_read_no_times(samples, imported, monkeypatch):
    imported("run", "perf.data")
    part_names, read_part = set(), Segment.read_part
    monkeypatch.setattr(
        Segment, "read_part", lambda self, name: part_names.add(name) or read_part(self, name)
    )
    run_checked("opannotate", "--tree", "tid:11")
    assert "facts" in part_names
    assert not [name for name in part_names if name.startswith("time")]


def test_cached_conversion_without_times_is_not_used_for_time(samples):
    count_by_symbol("perf.data")
    assert sum(count_by_symbol("perf.data", "--time", ",1").values()) == sum(
        s[0] < SECOND for s in samples
    )


def test_epochs_share_one_axis(samples):
    run_checked("opstore", "import", "--name", "run", "--epoch-every", "5s")
    assert read_info("run-0002")["time_resolution"] == "500 ms"
    for selector, start in (("run-*", 0), ("run-0002,run-0003", 5), ("run-0003", 10)):
        expected = Counter(
            s[2] for s in samples if 2 * SECOND <= s[0] - start * SECOND < 4.5 * SECOND
        )
        assert count_by_symbol(selector, "--time", "2,4.5") == expected
    run_checked("opstore", "merge", "run-*", "tid:11", "--name", "sum")
    rows = read_rows("optime", "sum", "--by", "time", "--interval", "4s")
    thread_samples = [sample for sample in samples if sample[1] == 11]
    assert sum_by_key(rows, "time", of="period") == sum_periods(
        thread_samples, 0, 20, lambda offset, *_: offset // (4 * SECOND) * 4
    )


def test_separate_runs_count_from_their_own_starts():
    for name, end_time in (("first", 1e9), ("second", 2e9)):
        path = write_samples(
            [(0, 10, "parse", int(end_time)), (SECOND, 10, "render", 1)], f"{name}.data", end_time
        )
        run_checked("opstore", "import", path, "--name", name)
    assert count_by_symbol("first", "second", "--time", "0.5,") == {"render": 2}
    assert "start of each session" in run_checked("optime", "first", "second", "--by", "time").err


def test_appends_are_placed_by_their_dates():
    for end_time, function in ((1e9 + 101, "render"), (1e9 + 1, "parse")):
        path = write_samples([(0, 10, function, 1), (SECOND, 10, function, 1)], end_time=end_time)
        run_checked("opstore", "import", path, "--name", "run", "--append")
    Path("stacks.txt").write_text("main;spike 5\n")
    run_checked("opstore", "import", "stacks.txt", "--name", "run", "--append")
    for command in ("verify", "freeze", "verify"):
        run_checked("opstore", command, "run")
        assert count_by_symbol("run", "--time", "0,50") == {"parse": 2}
        assert count_by_symbol("run", "--time", "99,102") == {"render": 2}
        assert (
            "leaves out 5 samples with no time"
            in run_checked("optime", "run", "--time", "0,50").err
        )
        assert sum_by_key(read_rows("optime", "run", "--by", "time"), "time")[None] == 5


def test_archive_and_symbolize_keep_times(samples):
    run_checked("opstore", "import", "--name", "run")
    run_checked("opstore", "symbolize", "run")
    run_checked("opstore", "archive", "run", "-o", "run.tar.zst")
    assert count_by_symbol("run.tar.zst", "--time", "18,") == Counter(
        s[2] for s in samples if s[0] >= 18 * SECOND
    )


def test_exports_and_the_api_take_a_range(samples):
    run_checked("opstore", "import", "--name", "run")
    expected = sum(2 * SECOND <= sample[0] < 5 * SECOND for sample in samples)
    profile = opstore.open("run", time=(2, 5))
    assert sum(profile.totals("time", interval=1).columns["samples"]) == expected
    profile.export("pprof", "run.pb.gz")
    message = pprof.Profile.FromString(gzip.decompress(Path("run.pb.gz").read_bytes()))
    assert (sum(sample.value[0] for sample in message.sample), message.duration_nanos) == (
        expected,
        3 * SECOND,
    )
    profile.export("parquet", "dataset")
    columns = pq.read_table("dataset").to_pydict()
    assert (sum(columns["samples"]), set(columns["duration"])) == (expected, {3})
    assert "another selection" in run_expecting_error(
        "opstore", "export", "--to", "parquet", "-o", "dataset", "run"
    )


def test_perf_script_text_has_times():
    lines = [
        f"app 1 {time}: 1 cycles: 10 {name} (/app)\n"
        for time, name in [("7.000", "a"), ("7.000", "a"), ("7.500", "b")]
    ]
    Path("script.txt").write_text("".join(lines))
    assert count_by_symbol("script.txt", "--time", ",0.2") == {"a": 2}
    assert count_by_symbol("script.txt", "--time", "7.2,") == {"b": 1}


def test_missing_axis_and_empty_range_name_their_causes(samples):
    snapshot = REPOSITORY / "fixtures/v1/demo.opsnap"
    assert "stored by an older release" in run_expecting_error("optime", snapshot, "--time", "0,1")
    run_checked("opstore", "import", "--name", "run", "--time-resolution", "none")
    assert "--time-resolution none" in run_expecting_error("optime", "run", "--by", "time")
    assert "run from 0 s to 19.9" in run_expecting_error("optime", "perf.data", "--time", "30,40")


def test_wait_is_divided_among_its_intervals():
    times, periods = np.array([105, 131]), np.array([20, 4])
    timeline = build_timeline(TimeAxis(10, clock_start=100), times, periods, are_waits=True)
    entries = zip(timeline.row, timeline.interval, timeline.samples, timeline.period, strict=True)
    assert list(entries) == [(0, 0, 1, 5), (0, 1, 0, 10), (0, 2, 0, 5), (1, 3, 1, 4)]


def test_terminal_draws_threads_with_gaps_and_names_peaks():
    background = [(ms * MILLISECOND, 10, "parse", MILLISECOND) for ms in range(0, 20_000, 10)]
    spike = [(ms * MILLISECOND, 11, "spike", MILLISECOND) for ms in range(12_000, 12_300)]
    write_samples(sorted(background + spike))
    lines = strip_colour(
        run_on_terminal("optime", "perf.data", "--by", "time", columns=82)
    ).splitlines()
    assert lines[3].endswith("% " + "▁" * 50)
    assert lines[4].endswith("% " + " " * 30 + "▆")
    assert lines[-1].split() == ["app", "11", "12,12.4", "100%", "spike"]


def test_diff_compares_a_range_with_the_rest_per_second():
    background = [(ms * MILLISECOND, 10, "parse", MILLISECOND) for ms in range(0, 4001, 2)]
    spike = [(ms * MILLISECOND, 11, "spike", MILLISECOND) for ms in range(1000, 1300)]
    write_samples(sorted(background + spike))
    run_checked("opstore", "import", "--name", "run", "--epoch-every", "1s")
    rows = read_rows("opstore", "diff", "perf.data", "--time", "1,1.3")
    assert [(row["symbol"], row["after"], row["verdict"]) for row in rows[1:]] == [
        ("spike", SECOND, "slower"),
        ("parse", SECOND // 2, "same"),
    ]
    assert rows[2]["before"] == pytest.approx(SECOND / 2, rel=0.001)
    table = opstore.open("run-*", time="1,1.3").diff()
    assert list(table.columns["after"]) == [row["after"] for row in rows]
    assert "covers the whole" in run_expecting_error("opstore", "diff", "perf.data", "--time", "0,")
