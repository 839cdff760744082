"""Labelling, renaming, removing, collecting, merging and verifying sessions."""

import hashlib
import json
import os
import random
import struct
import sys
import time
import zlib
from collections import Counter
from itertools import permutations
from pathlib import Path

import pytest

from tests.encoding.test_format import read_facts, read_snapshot
from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    list_sessions,
    read_files,
    read_report,
    read_rows,
    run_checked,
    run_command,
    run_expecting_error,
    sum_by_key,
)
from tests.support.elf import Binary
from tests.support.perfdata import (
    CALLCHAIN,
    PERIOD,
    Event,
    Recording,
    build_binary_recording,
    build_process_recording,
)
from tests.support.programs import capture_output

DAY = 86400


@pytest.fixture
def session_factory(imported):
    def add_session(name: str, sample_count: int = 5, *options: str) -> None:
        imported(name, build_process_recording(sample_count).write(), *options)

    return add_session


def count_by_session() -> dict[str, int]:
    return {name: row["samples"] for name, row in list_sessions().items()}


def read_blobs(store: Path) -> set[bytes]:
    return set(read_files(store / "kept").values())


def run_verify(*arguments: object) -> tuple[int, list[dict]]:
    result = run_command("opstore", "verify", *arguments, "--format", "json")
    return result.status, json.loads(result.out)["rows"]


def edit_header(path: Path, edit) -> None:
    """Apply `edit` to a snapshot's metadata and totals, and recompute its checksum."""
    data = path.read_bytes()
    metadata, totals, _ = read_snapshot(data)
    *lengths, index_length, body_length = struct.unpack_from("<3IQ", data, 16)
    edit(metadata, totals)
    sections = [json.dumps(section).encode() for section in (metadata, totals)]
    remainder = data[36 + sum(lengths) :]
    header = struct.pack("<4IQ", 1, *map(len, sections), index_length, body_length)
    header += b"".join(sections) + remainder[:index_length]
    path.write_bytes(
        data[:8] + struct.pack("<I", zlib.crc32(header)) + header + remainder[index_length:]
    )


def test_labels_are_set_changed_and_removed(session_factory):
    session_factory("run", 5, "--label", "old=1", "--label", "branch=dev")
    state = list_sessions()["run"]["state"]
    run_checked("opstore", "label", "run", "branch=main", "flags=-O2=x", "--remove", "old")
    after = list_sessions()["run"]
    assert (set(after["labels"].split()), after["state"]) == ({"branch=main", "flags=-O2=x"}, state)
    assert count_by_image("label:branch=main") == {"/opt/app": 5}


def test_label_and_rename_do_not_make_a_session_the_latest(session_factory):
    session_factory("first", 1)
    session_factory("second", 2)
    run_checked("opstore", "label", "first", "a=b")
    run_checked("opstore", "rename", "first", "renamed")
    assert read_report("optime")["sessions"] == ["second"]
    assert count_by_session() == {"renamed": 1, "second": 2}


def test_rename_and_merge_do_not_take_a_name_in_use(session_factory):
    session_factory("one", 1)
    session_factory("two", 2)
    session_factory("three", 3)
    assert "two" in run_expecting_error("opstore", "rename", "one", "two")
    assert "three" in run_expecting_error("opstore", "merge", "session:one,two", "--name", "three")
    assert count_by_session() == {"one": 1, "two": 2, "three": 3}


@pytest.mark.parametrize(
    "command", [["label", "absent", "a=b"], ["rename", "absent", "new"], ["rm", "one", "absent"]]
)
def test_unknown_session_is_an_error_that_changes_nothing(command, session_factory):
    session_factory("one", 1)
    assert "absent" in run_expecting_error("opstore", *command)
    assert count_by_session() == {"one": 1}


@pytest.mark.parametrize("name", ["../project/theirs", "{project}/theirs", "../project/new", ".."])
def test_session_name_cannot_reach_outside_the_store(name, session_factory, project):
    session_factory("one", 1)
    run_checked("opstore", "freeze", "one", "-o", "theirs.opsnap")
    name, before = name.format(project=project), read_files(project)
    for command in (
        ["rename", "one", name],
        ["rename", name, "mine"],
        ["label", name, "a=b"],
        ["rm", name],
        ["merge", "one", "--name", name],
        ["import", "theirs.opsnap", "--name", name],
    ):
        assert run_command("opstore", *command).status in (1, 2), command
    assert read_files(project) == before
    assert count_by_session() == {"one": 1}


def test_rm_removes_only_the_named_sessions(session_factory):
    for name in ("a", "b", "ab"):
        session_factory(name)
    run_checked("opstore", "rm", "a", "b")
    assert read_report("optime")["sessions"] == list(list_sessions()) == ["ab"]


def test_damaged_session_can_be_removed(session_factory, store):
    session_factory("good")
    (store / "bad.opsnap").write_text("junk")
    run_checked("opstore", "rm", "bad")
    assert list(list_sessions()) == ["good"]


@pytest.fixture
def two_programs(imported, project):
    """The sessions `a` and `b` of one binary, and `c` of another. Returns the binaries."""
    shared, unique = (Binary(project / name, [name]).write() for name in ("shared", "own"))
    for name, binary in (("a", shared), ("b", shared), ("c", unique)):
        imported(name, build_binary_recording(binary, {binary.path.name: 2}).write())
    return shared.path.read_bytes(), unique.path.read_bytes()


def test_gc_frees_only_files_that_no_session_needs(two_programs, store):
    run_checked("opstore", "gc")
    assert (read_blobs(store), set(list_sessions())) == (set(two_programs), {"a", "b", "c"})
    run_checked("opstore", "rm", "a", "c")
    run_checked("opstore", "gc")
    assert (read_blobs(store), set(list_sessions())) == ({two_programs[0]}, {"b"})


def test_gc_keeps_the_files_of_a_merged_session(two_programs, store):
    run_checked("opstore", "merge", "session:a,c", "--name", "sum")
    run_checked("opstore", "rm", "a", "b", "c")
    run_checked("opstore", "gc")
    assert read_blobs(store) == set(two_programs)


def test_gc_keeps_files_that_a_damaged_session_may_need(two_programs, store):
    run_checked("opstore", "freeze", "c")
    (store / "c.opsnap").write_bytes((store / "c.opsnap").read_bytes()[:-1])
    run_command("opstore", "gc")
    assert read_blobs(store) == set(two_programs)
    assert (store / "c.opsnap").exists()


def test_dry_run_lists_removals_and_changes_nothing(two_programs, store):
    run_checked("opstore", "rename", "a", "oldest")
    run_checked("opstore", "rename", "b", "newer")
    run_checked("opstore", "rm", "c")
    before = read_files(store)
    result = run_checked("opstore", "gc", "session:*", "--keep-last", 1, "--dry-run")
    assert "oldest" in result.out
    assert "newer" not in result.out
    assert read_files(store) == before


def test_keep_last_applies_to_the_selection_and_skips_pinned_sessions(session_factory):
    session_factory("other")
    session_factory("night-pinned", 5, "--label", "pinned=yes")
    for name in ("night-z", "night-y", "night-x"):
        session_factory(name)
    run_checked("opstore", "gc", "session:night-*", "--keep-last", 2)
    assert set(list_sessions()) == {"other", "night-pinned", "night-y", "night-x"}


def test_older_than_removes_old_unpinned_sessions(session_factory, store):
    for name, days in (("old", 10), ("pinned", 10), ("recent", 2)):
        session_factory(name, 5, *(["--label", "pinned=yes"] if name == "pinned" else []))
        run_checked("opstore", "freeze", name)
        timestamp, path = time.time() - days * DAY, store / f"{name}.opsnap"
        edit_header(
            path,
            lambda metadata, _, timestamp=timestamp: metadata.update(
                started=timestamp, ended=timestamp
            ),
        )
        os.utime(path, (timestamp, timestamp))
    run_checked("opstore", "gc", "session:*", "--older-than", "7d")
    assert set(list_sessions()) == {"pinned", "recent"}


def test_max_size_removes_oldest_sessions_until_under_the_limit(session_factory):
    for name in ("z", "y", "x"):
        session_factory(name)
    sizes = {name: row["size"] for name, row in list_sessions().items()}
    run_checked(
        "opstore", "gc", "session:*", "--max-size", sizes["y"] + sizes["x"] + sizes["z"] // 2
    )
    assert set(list_sessions()) == {"y", "x"}
    run_checked("opstore", "label", "y", "pinned=yes")
    run_checked("opstore", "gc", "session:*", "--max-size", 1)
    assert set(list_sessions()) == {"y"}


def test_foreign_files_are_ignored_and_preserved(session_factory, store):
    session_factory("one", 1)
    foreign_files = [
        store / name for name in ("notes.txt", "one.opsnap~", "kept/README", "tmp/mine")
    ]
    for foreign_file in foreign_files:
        foreign_file.write_text("mine")
    run_checked("opstore", "gc")
    assert run_verify()[0] == 0
    assert count_by_session() == {"one": 1}
    assert [foreign_file.read_text() for foreign_file in foreign_files] == ["mine"] * 4


def test_merge_is_exact_in_any_order(imported, project, store):
    binary, rng = Binary(project / "app", list("abcdef")).write(), random.Random(1)
    samples, periods, stacks = Counter(), Counter(), set()
    for pid, name in enumerate("xyz", 10):
        recording = Recording([Event(fields=PERIOD | CALLCHAIN)])
        recording.map_binary(pid, binary, 0x10000)
        for _ in range(100):
            stack = rng.choices(binary.functions[pid - 10 :], k=rng.randint(1, 3))
            leaf, *callers = (0x10004 + binary.get_function_offset(function) for function in stack)
            recording.add_sample(
                pid, leaf, period=(period := rng.randrange(1, 99)), callers=callers
            )
            samples[pid, stack[0]] += 1
            periods[pid, stack[0]] += period
            stacks.add((pid, *stack))
        imported(name, recording.write())
    rows_by_order = []
    for order in permutations("xyz"):
        name = "".join(order)
        run_checked("opstore", "merge", *order[:2], "--name", name[:2])
        run_checked("opstore", "merge", name[:2], order[2], "--name", name)
        table = read_rows("opannotate", name, "--by", "pid")
        assert sum_by_key(table, "pid", "symbol") == samples
        assert sum_by_key(table, "pid", "symbol", of="period") == periods
        [segment] = read_snapshot((store / f"{name}.opsnap").read_bytes())[2]
        rows_by_order.append(read_facts(segment["facts"]))
    assert len(rows_by_order[0]) == len(stacks)
    assert rows_by_order == [rows_by_order[0]] * 6
    assert run_verify()[0] == 0


def test_merge_keeps_builds_of_one_path_separate(imported, project):
    for name, sample_count in (("old", 3), ("new", 4)):
        binary = Binary(project / "app", [f"{name}_name"]).write()
        imported(name, build_binary_recording(binary, {f"{name}_name": sample_count}).write())
    run_checked("opstore", "merge", "session:old,new", "--name", "both")
    assert sorted(sum_by_key(read_rows("optime", "both"), "build").values()) == [3, 4]
    assert count_by_symbol("both") == {"old_name": 3, "new_name": 4}
    assert list_sessions()["both"]["state"] == "frozen"


def test_merged_session_is_never_added_to_its_inputs(session_factory):
    for name, sample_count in (("a", 1), ("b", 2), ("c", 4)):
        session_factory(name, sample_count)
    run_checked("opstore", "merge", "session:a,b", "--name", "ab")
    assert count_by_image("session:*") == {"/opt/app": 7}
    assert count_by_image("session:ab,a") == {"/opt/app": 3}
    run_checked("opstore", "merge", "session:*", "--name", "all")
    assert count_by_session() == {"a": 1, "b": 2, "c": 4, "ab": 3, "all": 7}
    run_checked("opstore", "merge", "session:b,c", "--name", "bc")
    run_expecting_error("opstore", "merge", "session:ab,bc", "--name", "twice")


def test_large_counts_stay_exact_through_merge_and_archive(imported):
    for name, period in (("a", 2**53 + 1), ("b", 2**32 + 2)):
        recording = build_process_recording(0)
        recording.add_sample(10, 0x10010, period=period, count=3)
        imported(name, recording.write())
    run_checked("opstore", "merge", "session:a,b", "--name", "sum")
    run_checked("opstore", "archive", "sum", "-o", "sum.tar.zst")
    for selection in ("sum", "sum.tar.zst"):
        for command in (["optime"], ["opannotate"], ["opannotate", "-d"]):
            [row] = read_rows(*command, selection)
            assert (row["samples"], row["period"]) == (6, 3 * (2**53 + 2**32 + 3))


def test_verify_accepts_valid_sessions_and_files(session_factory):
    session_factory("one")
    session_factory("two")
    run_checked("opstore", "archive", "one", "-o", "one.tar.zst")
    status, table = run_verify()
    assert status == 0
    assert {"one", "two"} <= {row["name"] for row in table}
    run_checked("opstore", "freeze", "two", "-o", "copy.opsnap")
    status, table = run_verify("one.tar.zst", "copy.opsnap")
    assert (status, {row["status"] for row in table}) == (0, {"ok"})


def list_damaged_names() -> list[str]:
    status, table = run_verify()
    assert status == 1
    return [row["name"] for row in table if row["status"] != "ok"]


@pytest.mark.parametrize("column", ["samples", "period"])
@pytest.mark.parametrize("sections", [["totals"], ["events"], ["totals", "events"]], ids="+".join)
def test_verify_finds_totals_that_differ_from_the_counts(sections, column, store):
    for name in ("bad", "good"):
        run_checked("opstore", "import", build_process_recording(5).write(), "--name", name)
    run_checked("opstore", "freeze", "bad")

    def corrupt_totals(metadata: dict, totals: dict) -> None:
        totals[column][0] += "totals" in sections
        metadata["events"][0][column] += "events" in sections

    edit_header(store / "bad.opsnap", corrupt_totals)
    assert list_damaged_names() == ["bad"]


def test_verify_finds_wrong_totals_in_a_live_session(store):
    run_checked("opstore", "import", build_process_recording(5).write(), "--name", "bad")
    script = """if True:
        import lmdb, sys, zlib
        with lmdb.open(sys.argv[1]) as live, live.begin(write=True) as change:
            header = change.get(b"h")[4:].replace(b'"samples":[5]', b'"samples":[6]')
            header = header[:8] + zlib.crc32(header[12:]).to_bytes(4, "little") + header[12:]
            change.put(b"h", zlib.crc32(b"h" + header).to_bytes(4, "little") + header)
    """
    capture_output(sys.executable, "-c", script, store / "bad.oplive")
    assert count_by_image("bad") == {"/opt/app": 6}
    assert list_damaged_names() == ["bad"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])]
)
def test_corrupt_snapshot_is_reported_and_never_copied(damage, store):
    for name in ("bad", "good"):
        run_checked("opstore", "import", build_process_recording(5).write(), "--name", name)
    run_checked("opstore", "freeze", "bad")
    path = store / "bad.opsnap"
    path.write_bytes(damage(path.read_bytes()))
    assert list_damaged_names() == ["bad"]
    assert "bad.opsnap" in run_expecting_error("opstore", "merge", "session:*", "--name", "sum")
    assert "bad.opsnap" in run_expecting_error("opstore", "archive", "bad", "-o", "out.tar.zst")
    assert not (store / "sum.opsnap").exists()
    assert not Path("out.tar.zst").exists()


def test_verify_finds_a_corrupt_blob(two_programs, store):
    path = store / "kept" / hashlib.sha256(two_programs[1]).hexdigest()
    path.chmod(0o600)
    path.write_bytes(two_programs[1][:-1] + b"x")
    status, table = run_verify()
    assert status == 1
    assert path.name[:12] in json.dumps(table)


def test_corrupt_blob_is_not_archived(two_programs, store):
    path = store / "kept" / hashlib.sha256(two_programs[1]).hexdigest()
    path.chmod(0o600)
    path.write_bytes(two_programs[1][:-1] + b"x")
    assert path.name in run_expecting_error("opstore", "archive", "c", "-o", "out.tar.zst")
    assert not Path("out.tar.zst").exists()


def test_gc_empties_a_store_with_no_sessions(two_programs, store):
    run_checked("opstore", "rm", "a", "b", "c")
    run_checked("opstore", "gc")
    assert read_blobs(store) == set()


@pytest.mark.parametrize("selection", ["misspelt", "session:misspelt", "image:app", "comm:other"])
def test_gc_removes_nothing_if_no_session_matches(selection, session_factory):
    session_factory("one")
    assert run_command("opstore", "gc", selection, "--max-size", 1).status in (1, 2)
    assert list(list_sessions()) == ["one"]


def test_pinned_sessions_count_towards_max_size(session_factory):
    session_factory("z", 5, "--label", "pinned=yes")
    session_factory("y")
    session_factory("x")
    sizes = {name: row["size"] for name, row in list_sessions().items()}
    run_checked("opstore", "gc", "--max-size", sizes["z"] + sizes["x"] + sizes["y"] // 2)
    assert set(list_sessions()) == {"z", "x"}


def test_merge_of_some_samples_is_not_added_to_its_source(imported):
    recording = build_process_recording(3)
    recording.add_sample(11, 0x10010, count=4)
    imported("whole", recording.write())
    run_checked("opstore", "merge", "whole", "pid:10", "--name", "part")
    assert count_by_image("part") == {"/opt/app": 3}
    assert count_by_image("session:*") == {"/opt/app": 3, "[unknown]": 4}
