"""One recording counts once, however it arrives. The demo recording has 308 samples."""

import gzip
from pathlib import Path

import pytest

import opstore
from tests.support.commands import count_by_image, run_checked, run_expecting_error, run_installed
from tests.support.machine import DEMO

RECORDING = DEMO / "perf.data"
SNAPSHOT = DEMO.parent / "v1/demo.opsnap"
TIMED_TEXT = "app 1 1.5: 5 cycles: 10 a (/app)\napp 1 2.5: 5 cycles: 20 b (/app)\n"


def count_samples(*selection):
    return sum(count_by_image(*selection).values())


@pytest.mark.parametrize("path", [RECORDING, SNAPSHOT])
def test_a_second_append_is_refused_unless_allowed(path):
    append = ("opstore", "import", path, "--name", "s", "--append")
    run_checked(*append)
    assert "--allow-duplicates" in run_expecting_error(*append)
    assert count_samples("s") == 308
    run_checked(*append, "--allow-duplicates")
    assert count_samples("s") == 616


def test_a_recording_given_twice_is_refused():
    Path("copy.gz").write_bytes(gzip.compress(RECORDING.read_bytes()))
    assert "--allow-duplicates" in run_expecting_error(
        "opstore", "import", RECORDING, "copy.gz", "--name", "s"
    )


def test_imports_copies_and_pipes_of_one_recording_sum_once():
    Path("copy.gz").write_bytes(gzip.compress(RECORDING.read_bytes()))
    run_checked("opstore", "import", RECORDING, "--name", "a", "--root", DEMO / "root")
    assert (
        run_installed("opstore", "import", "-", "--name", "b", stdin=RECORDING.read_bytes()).status
        == 0
    )
    assert count_samples("a", "b", "copy.gz") == 308
    assert "left out" in run_checked("optime", "a", "b").err
    assert count_samples("a", "b", "copy.gz", "--allow-duplicates") == 924
    run_checked("opstore", "merge", "a", "b", "--name", "both")
    assert count_samples("both") == 308


def test_disjoint_time_ranges_add_up_and_overlapping_ones_do_not():
    for name, time_range in {"early": ",0.1", "late": "0.1,", "middle": "0.05,0.15"}.items():
        run_checked("opstore", "import", RECORDING, "--name", name, "--time", time_range)
    assert count_samples("early", "late") == 308
    assert "overlapping" in run_expecting_error("optime", "early", "middle")
    assert "overlapping" in run_expecting_error("optime", "late", RECORDING)


@pytest.mark.parametrize(("text", "expected"), [("main;a 2\n", 4), (TIMED_TEXT, 2)])
def test_equal_text_is_one_recording_only_if_it_has_timestamps(text, expected):
    for name in ("a", "b"):
        Path(f"{name}.txt").write_text(text)
        run_checked("opstore", "import", f"{name}.txt", "--name", name)
    assert count_samples("a", "b") == count_samples("a.txt", "b.txt") == expected


def append_text(name, text, *options, copy_count=1):
    Path("input.txt").write_text(text)
    paths = ["input.txt"] * copy_count
    run_checked("opstore", "import", *paths, "--name", name, "--append", *options)


def measure_description_size(name):
    run_checked("opstore", "freeze", name, "-o", f"{name}.opsnap")
    return int.from_bytes(Path(f"{name}.opsnap").read_bytes()[16:20], "little")


@pytest.mark.parametrize(
    "append_twice",
    [
        lambda name: [append_text(name, "main;a 2\n") for _ in range(2)],
        lambda name: append_text(name, "main;a 2\n", copy_count=2),
        lambda name: append_text(name, TIMED_TEXT, "--allow-duplicates", copy_count=2),
        lambda name: [opstore.add(name, {("main", "a"): 2}) for _ in range(2)],
    ],
    ids=["folded", "several-paths", "timestamps", "api"],
)
def test_repeated_appends_do_not_grow_the_header(append_twice):
    append_twice("few")
    for _ in range(10):
        append_twice("many")
    assert count_samples("many") == 40
    assert count_samples("few", "many") == 44
    # An id for each append would take 18 * 21 bytes. Counts and dates vary in length.
    assert measure_description_size("many") < measure_description_size("few") + 40


def test_an_earlier_copy_of_repeated_appends_counts_once():
    append_text("s", "main;a 2\n", copy_count=3)
    run_checked("opstore", "merge", "s", "--name", "earlier")
    append_text("s", "main;a 2\n")
    assert count_samples("earlier", "s") == 8
    run_checked("opstore", "freeze", "earlier", "-o", "earlier.opsnap")
    assert "already holds" in run_expecting_error(
        "opstore", "import", "earlier.opsnap", "--name", "s", "--append"
    )


def test_equal_appends_to_two_copies_are_different_samples():
    for name in ("a", "b"):
        run_checked("opstore", "import", SNAPSHOT, "--name", name, "--append")
        append_text(name, "main;a 2\n")
    assert "more than one" in run_expecting_error("optime", "a", "b")
