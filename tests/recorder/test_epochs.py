"""Continuous recording: epochs, their expiry, and concurrent commands."""

import os
import pty
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import (
    build_command_line,
    list_sessions,
    run_checked,
    run_expecting_error,
    run_installed,
    strip_colour,
)
from tests.support.recorders import (
    FAULTS,
    build_pages,
    count_touches,
    start_process,
    start_recorder,
    wait_until,
)
from tests.support.stacks import add_session

EPOCH_OPTIONS = (*FAULTS, "--name", "host", "--epoch-every")


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return build_pages(tmp_path_factory.mktemp("pages"))


def end_epoch(*arguments):
    return run_checked("opstore", "epoch", *arguments).out.strip()


def test_epoch_contains_exactly_the_preceding_samples(pages):
    steps = ("touch", 10, "pause", "touch", 200, "pause", "touch", 3000)
    with start_recorder(*FAULTS, "--name", "s", "--", pages, *steps) as process:
        for name, label in (("s", "warm-up"), ("s-0002", "load=high")):
            process.read_line()
            assert end_epoch(label) == name
            process.resume()
        assert process.finish() == 0
    actual = {
        name: (row["state"], row["labels"], count_touches(name))
        for name, row in list_sessions().items()
    }
    assert actual == {
        "s": ("frozen", "epoch=warm-up", 10),
        "s-0002": ("frozen", "load=high", 200),
        "s-0003": ("live", "", 3000),
    }


def test_no_sample_is_lost_or_counted_twice_between_epochs(pages, store):
    with start_recorder(*EPOCH_OPTIONS, "0.1s", "--", pages, "stream") as process:
        while len(list(store.glob("*.opsnap"))) < 12:
            end_epoch()
        wait_until(lambda: len(list(store.glob("*.opsnap"))) > 15)
        process.resume()
        total = int(process.read_line())
        assert process.finish() == 0
    assert {row["state"] for row in list_sessions().values()} == {"frozen"}
    assert count_touches("session:host-*") == total


@pytest.mark.parametrize("limit", [("--keep", "0.001s"), ("--max-size", "1")])
def test_only_epochs_written_by_the_recorder_expire(pages, limit):
    add_session("host-0001", {"imported": 1})
    steps = ("touch", 10, "pause") * 3
    with start_recorder(*EPOCH_OPTIONS, "1h", *limit, "--", pages, *steps, "touch", 40) as process:
        for labels in (["pinned=yes"], [], []):
            process.read_line()
            name = end_epoch(*labels)
            if name == "host-0003":
                run_checked("opstore", "merge", name, "--name", "host-0")
            process.resume()
        assert process.finish() == 0
    assert set(list_sessions()) == {"host-0", "host-0001", "host-0002", "host-0005"}
    assert count_touches("host-0005") == 40
    run_checked("opstore", "verify")


def test_restarted_recorder_continues_numbering_and_expires_orphaned_epochs(pages):
    arguments = (*EPOCH_OPTIONS, "1h", "--keep", "0.001s", "--", pages, "touch", 10)
    with start_recorder(*arguments, "pause") as process:
        wait_until(lambda: count_touches("host-0001") == 10)
        second_result = run_installed("opstore", "record", *arguments)
        assert (second_result.status, "host is running" in second_result.err) == (125, True)
        process.kill()
        process.finish()
    assert "no recorder is running" in run_expecting_error("opstore", "epoch")
    with start_recorder(*arguments) as process:
        assert process.finish() == 0
    assert set(list_sessions()) == {"host-0002"}


def test_binary_removed_by_gc_is_stored_again(pages, store, project):
    other_binary = build_pages(project / "other", "other")
    script = f"{pages} touch 10 pause; {other_binary} touch 20 pause; {pages} touch 30"
    with start_recorder(*EPOCH_OPTIONS, "1h", "--", "sh", "-c", script) as process:
        process.read_line()
        run_checked("opstore", "rm", end_epoch())
        process.resume()
        wait_until(lambda: count_touches("session:host-0002", symbol="other") == 20)
        run_checked("opstore", "gc")
        assert pages.read_bytes() not in map(Path.read_bytes, (store / "kept").iterdir())
        assert "being recorded" in run_expecting_error("opstore", "rm", "host-0002")
        process.resume()
        assert process.finish() == 0
    blobs = [path.read_bytes() for path in (store / "kept").iterdir()]
    assert pages.read_bytes() in blobs and other_binary.read_bytes() in blobs
    assert count_touches("host-0002") == 30


def test_epoch_requires_a_name_with_several_recorders(pages):
    command = ("--", pages, "touch", 10, "pause")
    with (
        start_recorder(*FAULTS, "--name", "a", *command),
        start_recorder(*FAULTS, "--name", "b", *command) as second_recorder,
    ):
        second_recorder.read_line()
        assert "running: a, b" in run_expecting_error("opstore", "epoch")
        assert end_epoch("--name", "b") == "b"


def test_top_waits_for_a_recorder_and_follows_it(pages):
    master_descriptor, slave_descriptor = pty.openpty()
    screen_text = ""

    def is_displayed(text):
        nonlocal screen_text
        screen_text = screen_text[-4000:] + os.read(master_descriptor, 1 << 16).decode(
            errors="replace"
        )
        return text in strip_colour(screen_text)

    argv = build_command_line("opstore", "top", "--interval", "0.05s")
    environment = os.environ | {"TERM": "xterm-256color"}
    with start_process(
        *argv, stdin=subprocess.DEVNULL, stdout=slave_descriptor, env=environment
    ) as top:
        os.close(slave_descriptor)
        wait_until(lambda: is_displayed("waiting"))
        steps = ("touch", 700, "pause", "touch", 77, "pause")
        with start_recorder(*FAULTS, "--", pages, *steps) as process:
            wait_until(lambda: is_displayed(" 700 "))
            process.resume()
            wait_until(lambda: is_displayed(" 777 "))
        assert top.poll() is None
    os.close(master_descriptor)
    assert "touch" in run_checked("opstore", "top").out
    assert "touch" not in run_checked("opstore", "top", "--by", "image").out
    assert "more rows" in run_checked("opstore", "top", "--top", "1").out
