"""Many sessions under resource limits, damaged pages, and sessions that change while open."""

import os
import random
import resource
from contextlib import closing, suppress
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import lmdb
import pytest

import opstore
from opstore.errors import CorruptDataError
from opstore.store import live_writer
from opstore.store.directory import Store
from opstore.store.file_readers import ReadScope
from opstore.store.files import sync_directory
from opstore.store.live import add_checksum
from opstore.store.live_writer import LiveWriter
from opstore.store.session import SessionChangedError
from tests.support.children import Child, assert_no_faults, become_nobody, scale_iterations
from tests.support.commands import (
    count_by_symbol,
    list_sessions,
    read_rows,
    run_checked,
    run_command,
    run_installed,
    sum_by_key,
)

SESSION_COUNT = 120
DESCRIPTOR_LIMIT = 80
PAGE_SIZE = resource.getpagesize()


def add_samples(name, count=3):
    opstore.add(name, {("main", "work"): count})


def list_descriptors():
    return set(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_commands_work_on_more_sessions_than_descriptors(is_frozen):
    def create_sessions():
        for index in range(SESSION_COUNT):
            add_samples(f"s{index}")
            if is_frozen:
                run_checked("opstore", "freeze", f"s{index}")

    def run_commands():
        resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
        assert len(list_sessions()) == SESSION_COUNT
        assert {row["status"] for row in read_rows("opstore", "verify")} == {"ok"}
        assert (
            count_by_symbol("session:*")
            == count_by_symbol("session:*", "-d")
            == {"work": 3 * SESSION_COUNT}
        )
        for command in (
            ["gc"],
            ["trend", "session:*"],
            ["view", "session:*", "-o", "all.html"],
            ["export", "session:*", "--to", "pprof", "-o", "all.pb.gz"],
            ["archive", "session:*", "-o", "all.tar.zst"],
            ["merge", "session:*", "--name", "all"],
        ):
            assert "damaged" not in run_checked("opstore", *command).err
        assert count_by_symbol("all") == {"work": 3 * SESSION_COUNT}

    assert Child(create_sessions).wait_result() is None
    assert Child(run_commands).wait_result() is None


def test_descriptor_exhaustion_is_not_reported_as_damage(store):
    add_samples("s")

    def open_under_each_limit():
        outcomes = set()
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        for limit in range(max(map(int, list_descriptors())) + 8, 0, -1):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
            try:
                outcomes.add(Store(store).open_session("s").state)
            except OSError as error:
                outcomes.add(error.strerror)
        return outcomes

    assert Child(open_under_each_limit).wait_result() == {"live", "Too many open files"}


def test_verify_reports_denied_access_as_unreadable(store, monkeypatch):
    add_samples("s")
    (store / "s.oplive").chmod(0o755)
    (store / "s.oplive/data.mdb").chmod(0)
    store.chmod(0o755)
    monkeypatch.chdir(store)

    def verify_as_nobody():
        become_nobody()
        return run_command("opstore", "verify", "s.oplive", "--format", "csv")

    result = Child(verify_as_nobody).wait_result()
    assert result.status == 1
    assert "s.oplive,unreadable," in result.out


def test_page_reader_agrees_with_lmdb_on_a_deep_tree(store):
    opstore.add("s", {"work": 1})
    rng = random.Random(1)
    writer = LiveWriter.open(str(store / "s.oplive"))
    with lmdb.open(writer.path, map_size=1 << 26) as environment:
        with environment.begin(write=True) as transaction:
            for _ in range(3000):
                key = b"x" + rng.randbytes(100)
                value = rng.randbytes(rng.choice([0, 50, 5000]))
                transaction.put(key, add_checksum(key, value))
        assert environment.stat()["depth"] >= 3
        with environment.begin() as transaction:
            expected = [(key, value[4:]) for key, value in transaction.cursor() if key >= b"x"]
    with ReadScope():
        session = Store(store).open_session("s")
        assert session.scan_prefix(b"x") == expected
        assert [(key, session.read_value(key)) for key, _ in expected] == expected


def test_changed_page_bytes_never_crash_a_reader_or_a_writer(store):
    for count in (1, 2, 4):
        add_samples("s", count)
    path = store / "s.oplive/data.mdb"
    original = path.read_bytes()
    offsets = [
        offset
        for offset in range(len(original))
        if offset % PAGE_SIZE < (152 if offset < 2 * PAGE_SIZE else 48)
        or any(original[offset : offset + 4])
    ]

    def read_parts():
        session = Store(store).open_session("s")
        parts = [
            segment.read(name) for segment in session.open_segments() for name in segment.parts
        ]
        return session.header, parts

    expected = read_parts()

    def check_seed(seed):
        rng = random.Random(seed)
        data = bytearray(original)
        data[rng.choice(offsets)] ^= rng.choice([1, 2, 4, 8, 128, rng.randrange(1, 256)])
        path.write_bytes(data)
        with suppress(CorruptDataError), ReadScope():
            assert read_parts() == expected
        with suppress(CorruptDataError), closing(LiveWriter.open(str(path.parent))) as writer:
            writer.commit_segments(removed=[1])

    assert_no_faults(check_seed, range(scale_iterations(400, 20_000)))


def test_a_root_pointer_to_an_earlier_state_is_damage(store):
    for count in (1, 2, 4):
        add_samples("s", count)
    path = store / "s.oplive/data.mdb"
    original = path.read_bytes()
    root_offsets = (128, PAGE_SIZE + 128)
    for offset, page_number in product(root_offsets, range(len(original) // PAGE_SIZE)):
        path.write_bytes(original[:offset] + bytes([page_number]) + original[offset + 1 :])
        with suppress(CorruptDataError):
            assert Store(store).open_session("s").metadata.events[0].samples == 7


def test_other_sessions_are_listed_beside_a_damaged_one(store):
    add_samples("bad")
    add_samples("good")
    os.truncate(store / "bad.oplive/data.mdb", 2 * PAGE_SIZE)
    result = run_command("opstore", "ls")
    assert "good" in result.out
    assert "bad.oplive is damaged" in result.err
    assert count_by_symbol("good") == {"work": 3}


@pytest.mark.parametrize("in_child", [False, True])
def test_open_profile_survives_growth_compaction_and_freezing(in_child):
    def apply_change(change):
        assert (Child(change).wait_result() if in_child else change()) is None

    def count_samples():
        [count] = {
            sum(row["samples"] for row in table) for table in (profile.totals(), profile.symbols())
        }
        return count

    def append_large_segment():
        rng = random.Random(1)
        opstore.add("s", {rng.randbytes(500).hex(): 1 for _ in range(4000)})

    def compact_and_freeze():
        for _ in range(10):
            add_samples("s")
        run_checked("opstore", "freeze", "s")

    add_samples("s")
    descriptors = list_descriptors()
    profile = opstore.open("s")
    assert list_descriptors() <= descriptors
    apply_change(append_large_segment)
    assert count_samples() == 3
    apply_change(compact_and_freeze)
    assert count_samples() == 4033
    run_checked("opstore", "label", "s", "env=prod")
    assert sum_by_key(profile.symbols(), "symbol")["work"] == 33


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_replaced_session_is_neither_read_nor_called_damaged(is_frozen, store):
    def create_session(count):
        add_samples("s", count)
        if is_frozen:
            run_checked("opstore", "freeze", "s")

    create_session(3)
    session = Store(store).open_session("s")
    run_checked("opstore", "rm", "s")
    create_session(5)
    with pytest.raises(SessionChangedError):
        session.open_segments()


def test_store_path_that_is_not_utf8(project, monkeypatch):
    (directory := project / os.fsdecode(b"caf\xe9")).mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("OPSTORE_DIR", str(directory / "store"))
    Path("in.txt").write_text("main;work 3\n")
    for command in (
        "import in.txt --name s",
        "import in.txt --name s --append",
        "info s",
        "info s --format json",
        "label s env=prod",
        "symbolize s",
        "verify",
        "view s -o s.html",
        "export s --to parquet -o dataset",
        "archive s -o s.tar.zst",
        "merge s --name merged",
        "freeze s",
        "rename s t",
        "ls",
        "gc",
    ):
        run_checked("opstore", *command.split())
    assert count_by_symbol("t") == count_by_symbol("s.tar.zst") == {"work": 6}
    assert run_installed("opstore", "info", "t").status == 0


@pytest.mark.parametrize("command", ["import in.txt --name bad --append", "freeze bad", "verify"])
def test_commands_name_a_session_with_a_damaged_node_offset(command, store):
    add_samples("bad")
    Path("in.txt").write_text("main;work 3\n")
    path = store / "bad.oplive/data.mdb"
    data = bytearray(path.read_bytes())
    for page_start in range(2 * PAGE_SIZE, len(data), PAGE_SIZE):
        data[page_start + 17] ^= 0xFF
    path.write_bytes(data)
    result = run_installed("opstore", *command.split())
    assert result.status == 1
    assert "bad.oplive is damaged" in result.err
    assert path.read_bytes() == data


def test_live_writer_verifies_once_and_again_after_an_external_change(store, monkeypatch):
    add_samples("s")
    monkeypatch.setattr(live_writer, "verify_pages", spy := Mock(wraps=live_writer.verify_pages))
    writer = LiveWriter.open(str(store / "s.oplive"))
    for _ in range(3):
        writer.commit_segments()
    assert spy.call_count == 1
    os.truncate(store / "s.oplive/data.mdb", 2 * PAGE_SIZE)
    with pytest.raises(CorruptDataError):
        writer.commit_segments()


def test_gc_syncs_the_store_once_for_all_removed_sessions(store, monkeypatch):
    for name in "abcd":
        add_samples(name)
    monkeypatch.setattr("opstore.store.writer.sync_directory", spy := Mock(wraps=sync_directory))
    run_checked("opstore", "gc", "--keep-last", "1")
    assert spy.call_count == 1
    assert Store(store).list_names() == ["d"]
    assert Store(store).find_latest_name() == "d"
