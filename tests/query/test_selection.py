"""The selection syntax and the reports' options. Counts are powers of two, so sums are unique."""

import pytest

from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    read_report,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.elf import Binary
from tests.support.perfdata import KERNEL_TEXT, Event, Recording, build_process_recording

PAIR = "pair<int, int>::swap"


@pytest.fixture
def shop(project, imported):
    server = Binary(project / "server", ["parse", "operator*", "operator*=", PAIR]).write()
    library = Binary(project / "libz.so", ["inflate"]).write()
    recording = Recording([Event(), Event("page-faults", config=2)])
    recording.map_kernel()
    recording.add_exec(10, "server")
    recording.map_binary(10, server, 0x10000)
    recording.map_binary(10, library, 0x20000)
    recording.add_fork(10, 10, tid=11)
    recording.add_comm(10, "worker", tid=11)
    recording.add_fork(10, 20)
    recording.add_comm(20, "backup")
    recording.add_sample(10, 0x10000, count=1)
    recording.add_sample(10, 0x10040, count=2, cpu=1)
    recording.add_sample(10, 0x10080, count=4, tid=11, cpu=1)
    recording.add_sample(10, 0x100C0, count=8, tid=11, cpu=2)
    recording.add_sample(20, 0x20000, count=16, cpu=2)
    recording.add_sample(20, KERNEL_TEXT + 8, count=32, cpu=3)
    recording.add_sample(20, 0x10008, count=64, cpu=3)
    recording.add_sample(10, 0x20008, count=128, event=1)
    imported("shop", recording.write())


@pytest.fixture
def three_sessions(imported):
    imported(
        "b-old", build_process_recording(1).write(), "--label", "branch=main", "--label", "os=linux"
    )
    imported(
        "c-mid", build_process_recording(2).write(), "--label", "branch=fix", "--label", "os=linux"
    )
    imported("a-new", build_process_recording(4).write(), "--label", "branch=main")


def count_by_selection(program: str, selections) -> dict[str, int]:
    return {
        arguments: sum(row["samples"] for row in read_rows(program, *arguments.split()))
        for arguments in selections
    }


@pytest.mark.parametrize("program", ["optime", "opannotate"])
def test_tags_select_samples(program, shop, project):
    expected = {
        "": 255,
        f"image:{project}/server": 79,
        "image:server": 79,
        "libz.so": 144,
        "image:*.so": 144,
        "image:[kernel]": 32,
        "image:server,[kernel]": 111,
        "image-exclude:server": 176,
        "image-exclude:*.so,[kernel]": 79,
        "event:page-faults": 128,
        "event:cpu-*": 127,
        "comm:worker": 12,
        "comm:work*,backup": 124,
        "pid:10": 143,
        "tgid:20": 112,
        "tid:11": 12,
        "tid:11,20": 124,
        "cpu:1,2": 30,
        "pid:10 cpu:2": 8,
        "shop image:server comm:backup event:cpu-clock": 64,
    }
    assert count_by_selection(program, expected) == expected


def test_tags_select_sessions(three_sessions):
    expected = {
        "": 4,
        "b-old": 1,
        "b-old c-mid": 3,
        "session:b-old,a-new": 5,
        "session:b-old,b-*": 1,
        "session:*": 7,
        "session:* session-exclude:c-*": 5,
        "label:branch=main": 5,
        "label:branch=main label:os=linux": 1,
        "since:2001-01-01": 7,
        "until:2200-01-01": 7,
    }
    assert count_by_selection("optime", expected) == expected
    assert run_expecting_error("optime", "until:2001-01-01")
    assert run_expecting_error("optime", "since:2200-01-01")


def test_report_lists_its_sessions(three_sessions):
    assert sorted(read_report("optime", "label:os=linux")["sessions"]) == ["b-old", "c-mid"]
    assert "a-new" in run_checked("optime").out


def test_by_groups_by_session_and_label(three_sessions):
    table = read_rows("optime", "session:*", "--by", "session")
    assert sum_by_key(table, "session") == {"b-old": 1, "c-mid": 2, "a-new": 4}
    assert sum_by_key(read_rows("optime", "session:*", "--by", "branch"), "branch") == {
        "main": 5,
        "fix": 2,
    }


def test_by_keys_replace_the_image_column(shop):
    table = read_rows("optime", "event:cpu-clock", "--by", "comm,cpu")
    assert list(table[0])[:6] == ["samples", "percent", "period", "event", "comm", "cpu"]
    assert sum_by_key(table, "comm", "cpu") == {
        ("server", 0): 1,
        ("server", 1): 2,
        ("worker", 1): 4,
        ("worker", 2): 8,
        ("backup", 2): 16,
        ("backup", 3): 96,
    }


def test_unmatched_pattern_error_suggests_the_nearest_name(shop):
    assert "shop" in run_expecting_error("optime", "session:shoq")
    assert "libz.so" in run_expecting_error("optime", "image:libx.so")
    assert "worker" in run_expecting_error("optime", "comm:wroker")
    assert "page-faults" in run_expecting_error("optime", "event:page-fault")
    assert "999" in run_expecting_error("optime", "pid:999")
    assert "inflate" in run_expecting_error("opannotate", "-i", "inflat")


def test_symbols_match_literally_first_and_are_not_split_at_commas(shop):
    assert count_by_symbol("-i", "operator*") == {"operator*": 2}
    assert count_by_symbol("-i", "oper*") == {"operator*": 2, "operator*=": 4}
    assert count_by_symbol("-i", PAIR) == {PAIR: 8}
    assert count_by_symbol("-i", "parse", "-i", PAIR) == {"parse": 65, PAIR: 8}
    assert count_by_symbol("image:server", "-e", "oper*", "-e", "parse") == {PAIR: 8}


def test_details_give_link_time_addresses(shop):
    table = read_rows("opannotate", "-d", "-i", "parse")
    assert sum_by_key(table, "address") == {"401008": 64, "401000": 1}


def test_percent_is_of_the_event_unless_relative(shop):
    [absolute] = read_rows("optime", "image:[kernel]")
    [relative] = read_rows("optime", "image:[kernel]", "--relative")
    assert absolute["percent"] == pytest.approx(100 * 32 / 127, abs=0.01)
    assert relative["percent"] == 100


def test_rows_are_sorted_by_event_and_then_period(shop):
    assert [row["samples"] for row in read_rows("opannotate")] == [65, 32, 16, 8, 4, 2, 128]


def test_top_and_threshold_keep_the_largest_rows_of_each_event(shop):
    assert [row["samples"] for row in read_rows("opannotate", "--top", 2)] == [65, 32, 128]
    assert [row["samples"] for row in read_rows("opannotate", "-t", 10)] == [65, 32, 16, 128]
    [omitted] = read_report("opannotate", "--top", 2)["omitted"]
    assert omitted["samples"] == 30
    assert (
        "30"
        in run_checked("opannotate", "event:cpu-clock", "--top", 2).out.splitlines()[-1].split()
    )


def test_long_commands_are_the_same_reports(shop):
    assert read_rows("opstore", "time") == read_rows("optime")
    assert read_rows("opstore", "annotate") == read_rows("opannotate")


def test_idle_samples_are_dropped_only_with_no_idle():
    recording = build_process_recording(3)
    recording.map_kernel()
    recording.add_sample(0, KERNEL_TEXT + 8, count=5)
    assert count_by_image(recording.write()) == {"[kernel]": 5, "/opt/app": 3}
    assert count_by_image("perf.data", "--no-idle") == {"/opt/app": 3}


@pytest.mark.parametrize(
    "arguments",
    ["optime --colour-me", "optime --format yaml", "opannotate --top many", "opstore frobnicate"],
)
def test_wrong_usage_exits_with_2(arguments):
    assert run_expecting_error(*arguments.split(), status=2)


def test_report_on_an_empty_store_points_to_import():
    assert "import" in run_expecting_error("optime")


def test_an_image_is_selected_by_any_path_to_it(shop, project, monkeypatch):
    monkeypatch.chdir(project)
    (project / "current").symlink_to("server")
    for selector in ("./server", "image:./current", f"../{project.name}/server"):
        assert sum(count_by_image(selector).values()) == 79
