"""The journal between commits: who reads it, and what is left after `kill -9`."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import opstore
from tests.support.children import NOBODY
from tests.support.commands import (
    build_command_line,
    count_by_image,
    count_by_symbol,
    list_sessions,
    read_files,
    read_info,
    read_rows,
    run_checked,
    run_command,
    run_expecting_error,
    sum_by_key,
)
from tests.support.machine import require_program
from tests.support.recorders import (
    FAULTS,
    build_pages,
    count_touches,
    require_root,
    start_process,
    start_recorder,
    suspend_recorder,
    wait_until,
)

# Prints its pid, and runs each line of its input as a command.
SHELL = ("--", "sh", "-c", 'echo $$; while read -r line; do eval "$line"; done')
ROUND_TOUCHES = 60
FRAME_MAGIC = b"OPJRNL\r\n"
MAX_ROUNDS = 20


class Workload:
    """Drives the shell of a recorder, and counts the faults that it causes in touch()."""

    def __init__(self, process, pages, session_path, shell_pid=None):
        self.shell_pid = shell_pid
        self.process, self.pages, self.session_path = process, pages, session_path
        self.journal_path = session_path / "journal"
        self.touch_count = 0

    def run_line(self, line):
        """Run `line` while the recorder is stopped, so that its records are drained together."""
        with suspend_recorder(self.process):
            self.process.stdin.write(f"{line}; echo\n")
            self.process.stdin.flush()
            while self.process.read_line():
                pass
            status_path = Path(f"/proc/{self.shell_pid}/status")
            wait_until(lambda: "(sleeping)" in status_path.read_text())

    def has_journal(self):
        return self.journal_path.exists() and self.journal_path.stat().st_size > 0

    def run_round(self):
        self.run_line(f"{self.pages} touch 10 fork 20 thread 30")
        self.touch_count += ROUND_TOUCHES
        self.wait_until_saved()

    def wait_until_saved(self):
        """A read by path replays the journal, and requests no commit."""
        path = self.session_path
        wait_until(lambda: path.exists() and count_touches(path) == self.touch_count)

    def fill_journal(self, round_count=1):
        """Run rounds until the last `round_count` are only in the journal."""
        journaled_rounds = 0
        for _ in range(MAX_ROUNDS):
            self.run_round()
            journaled_rounds = journaled_rounds + 1 if self.has_journal() else 0
            if journaled_rounds > round_count:  # The first may have been committed in part.
                return
        pytest.fail(f"the journal is empty after {MAX_ROUNDS} rounds")

    def kill_recorder(self):
        self.process.kill()
        assert self.process.finish() == -signal.SIGKILL


@contextmanager
def start_workload(pages, store, *options, name="s"):
    with start_recorder("--name", "s", "--store", store, *(options or FAULTS), *SHELL) as process:
        yield Workload(process, pages, store / f"{name}.oplive", process.read_line())
        if process.returncode is None:
            assert process.finish() == 0


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return build_pages(tmp_path_factory.mktemp("pages"))


@pytest.fixture(scope="module")
def killed_recording(tmp_path_factory):
    """A store whose recorder was killed, and whose binary is gone, and the expected faults."""
    directory = tmp_path_factory.mktemp("killed")
    binary = build_pages(directory)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        with start_workload(binary, directory / "store", *FAULTS, "-g") as workload:
            workload.fill_journal()
            workload.kill_recorder()
    binary.unlink()
    return directory / "store", workload.touch_count


@pytest.fixture
def expected_touches(killed_recording, store):
    """Copy the killed session `s` to the test's store."""
    source, touch_count = killed_recording
    shutil.copytree(source, store, ignore=shutil.ignore_patterns("*.control"))
    return touch_count


def export_stacks(*selection):
    run_checked("opstore", "export", *selection, "--to", "folded", "-o", "s.folded", "--force")
    return sorted(Path("s.folded").read_text().splitlines())


def read_reports(*selection):
    reports = [
        ("optime", "--by", "comm,pid,tid,image"),
        ("optime", "--by", "time,image"),
        ("opannotate", "--inclusive"),
        ("opannotate", "-d", "-i", "touch"),
    ]
    rows = [sorted(map(json.dumps, read_rows(*argv, *selection))) for argv in reports]
    return rows, export_stacks(*selection)


def test_replay_equals_the_commit_and_needs_no_kallsyms_or_write_access(pages, store):
    require_root()
    with start_workload(pages, store, "-e", "page-faults", "-c", "1", "-g") as workload:
        workload.fill_journal()
        with suspend_recorder(workload.process):
            replayed_reports = read_reports("s")
            # The one capability lets this user read the store, but not the addresses in kallsyms.
            prefix = [require_program("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}"]
            prefix += ["--clear-groups", "--inh-caps=+dac_read_search"]
            prefix += ["--ambient-caps=+dac_read_search"]
            argv = build_command_line("opannotate", "s", "--inclusive", "--format", "json")
            output = subprocess.run([*prefix, *argv], capture_output=True, check=True).stdout
            assert workload.has_journal()
        wait_until(lambda: count_touches("s") and not workload.has_journal())
        assert read_reports("s") == replayed_reports
        assert json.loads(output)["rows"] == read_rows("opannotate", "s", "--inclusive")
    kernel_counts = count_by_symbol("s", "image:[kernel]")
    assert kernel_counts and "[unknown]" not in kernel_counts
    assert count_touches("s") == workload.touch_count
    assert not workload.journal_path.exists()


def test_readers_of_a_running_session_request_a_commit(pages, store):
    with start_workload(pages, store) as workload:
        workload.fill_journal(0)
        status = workload.journal_path.stat()
        data_status = (workload.session_path / "data.mdb").stat()
        assert (status.st_mode, status.st_uid) == (data_status.st_mode, data_status.st_uid)
        assert status.st_mode & 0o077 == 0
        api_rows = list(opstore.open("s").symbols())
        assert sum_by_key(api_rows, "symbol")["touch"] == workload.touch_count
        wait_until(lambda: not workload.has_journal())
        workload.fill_journal(0)
        assert f" {workload.touch_count} " in run_checked("opstore", "top", "-i", "touch").out


def test_reports_include_the_journal_and_write_nothing(expected_touches, store):
    files = read_files(store / "s.oplive")
    assert count_touches() == count_touches("comm:pages") == expected_touches
    sample_count = sum(count_by_image().values())
    assert list_sessions()["s"]["samples"] == sample_count
    assert str(read_info("s")["samples"]).replace(",", "") == str(sample_count)
    assert sum(row["samples"] for row in read_rows("optime", "--by", "time")) == sample_count
    stacks = [line.rpartition(" ") for line in export_stacks("s")]
    assert (
        sum(int(count) for stack, _, count in stacks if stack.endswith(";touch"))
        == expected_touches
    )
    run_checked("opstore", "verify")
    assert read_files(store / "s.oplive") == files
    (store / "s.oplive/journal").unlink()
    assert count_touches() <= expected_touches - ROUND_TOUCHES


@pytest.mark.parametrize(
    ("argv", "selector"),
    [
        (["freeze", "s"], "s"),
        (["symbolize", "s"], "s"),
        (["label", "s", "key=value"], "s"),
        (["rename", "s", "renamed"], "renamed"),
        (["merge", "s", "--name", "merged"], "merged"),
        (["archive", "s", "-o", "s.tar.zst"], "s.tar.zst"),
        (["gc"], "s"),
    ],
    ids=lambda value: value[0],
)
def test_commands_keep_the_journal_of_a_killed_recorder(expected_touches, argv, selector):
    expected_reports = read_reports("s")
    run_checked("opstore", *argv)
    assert count_touches(selector) == expected_touches
    assert read_reports(selector) == expected_reports
    run_checked("opstore", "verify", selector)


def test_append_commits_the_journal_once(expected_touches, store):
    journal_path = store / "s.oplive/journal"
    journal, duration = journal_path.read_bytes(), read_info("s")["duration"]
    Path("more.folded").write_text("main;appended 7\n")
    run_checked("opstore", "import", "more.folded", "--name", "s", "--append")
    assert not journal_path.exists()
    journal_path.write_bytes(journal)  # As if the append was killed before it removed the file.
    assert count_touches("s", "event:page-faults*") == expected_touches
    assert read_info("s")["duration"] == duration


def test_kill_between_commit_and_truncation_counts_samples_once(pages, store):
    with start_workload(pages, store) as workload:
        workload.fill_journal()
        journal = workload.journal_path.read_bytes()
        wait_until(lambda: count_touches("s") and not workload.has_journal())
        workload.kill_recorder()
    workload.journal_path.write_bytes(journal)
    assert count_touches("s") == workload.touch_count
    run_checked("opstore", "freeze", "s")
    assert count_touches("s") == workload.touch_count


def test_torn_tail_loses_only_its_frame(expected_touches, store):
    journal_path = store / "s.oplive/journal"
    journal = journal_path.read_bytes()
    last_start = journal.rindex(FRAME_MAGIC)
    journal_path.write_bytes(journal[:last_start])
    expected_counts = count_by_symbol()
    assert expected_counts["touch"] >= expected_touches - ROUND_TOUCHES
    zeroed_tail = journal[:-100] + bytes(100)
    for torn in (journal[: last_start + 3], journal[: last_start + 30], journal[:-1], zeroed_tail):
        journal_path.write_bytes(torn)
        assert count_by_symbol() == expected_counts
    run_checked("opstore", "verify")
    run_checked("opstore", "freeze", "s")
    assert count_by_symbol() == expected_counts


def test_damage_before_the_last_frame_is_an_error(expected_touches, store):
    journal_path = store / "s.oplive/journal"
    journal = bytearray(journal_path.read_bytes())
    journal[journal.rindex(FRAME_MAGIC) - 1] ^= 1
    journal_path.write_bytes(journal)
    assert "journal is damaged" in run_expecting_error("optime", "s")
    assert "journal is damaged" in run_expecting_error("opstore", "freeze", "s")
    assert "damaged" in run_command("opstore", "verify").out
    assert journal_path.read_bytes() == journal


def test_first_samples_of_a_binary_or_of_jit_code_are_committed_at_once(pages, store, project):
    other_binary = build_pages(project / "other", "other")
    with start_workload(pages, store) as workload:
        workload.fill_journal(0)
        workload.run_line(f"{other_binary} touch 25")
        wait_until(lambda: count_touches(workload.session_path, symbol="other") == 25)
        other_binary.write_bytes(b"overwritten in place")
        workload.fill_journal(0)
        workload.run_line(f"{pages} jit 35")
        wait_until(lambda: count_by_image(workload.session_path).get("[anon]", 0) >= 35)
        workload.kill_recorder()
    workload.journal_path.unlink()
    assert count_touches("s", symbol="other") == 25
    assert count_by_image("s")["[anon]"] >= 35


def test_first_samples_of_a_binary_that_was_mapped_earlier_are_committed_at_once(
    pages, store, project
):
    other_binary = build_pages(project / "other", "other")
    with (
        start_process(pages, *("pause", "touch", 10) * MAX_ROUNDS) as busy_process,
        start_process(other_binary, "pause", "touch", 25, "pause") as idle_process,
    ):
        pids = f"{busy_process.read_line()},{idle_process.read_line()}"
        with start_recorder(*FAULTS, "--name", "s", "-p", pids) as recorder:
            workload = Workload(recorder, pages, store / "s.oplive")
            while not workload.has_journal():
                busy_process.resume()
                workload.touch_count += 10
                workload.wait_until_saved()
            idle_process.resume()
            wait_until(lambda: count_touches(workload.session_path, symbol="other") == 25)
            workload.kill_recorder()
    workload.journal_path.unlink()
    assert count_touches("s", symbol="other") == 25


def test_orphan_that_only_the_journal_knows_is_reread_after_an_overflow(pages, store):
    os.mkfifo("input")
    with (
        start_workload(pages, store, *FAULTS, "-m", "32K") as workload,
        open("input", "r+b", buffering=0) as orphan_input,
    ):
        workload.fill_journal(0)
        workload.run_line(f"({pages} touch 5 pause touch 40 <input >output & echo $! >pid)")
        workload.touch_count += 5
        workload.wait_until_saved()
        assert workload.has_journal()
        workload.run_line(
            f"taskset -c {min(os.sched_getaffinity(0))} sh -c '{pages} touch 2000; {pages}'"
        )
        wait_until(lambda: not workload.has_journal())
        orphan_input.write(b"\n")
        selector = f"pid:{Path('pid').read_text().strip()}"
        wait_until(lambda: count_touches("s", selector) == 45)


def test_each_epoch_has_its_own_journal_and_blobs(pages, store):
    with start_workload(pages, store, *FAULTS, "--epoch-every", "1h", name="s-0001") as first:
        first.fill_journal(0)
        run_checked("opstore", "epoch")
        assert count_touches("s-0001") == first.touch_count
        run_checked("opstore", "rm", "s-0001")
        run_checked("opstore", "gc")
        second = Workload(first.process, pages, store / "s-0002.oplive", first.shell_pid)
        second.fill_journal(0)
        second.kill_recorder()
    assert count_touches("s-0002") == second.touch_count
    run_checked("opstore", "verify")


@pytest.mark.parametrize("case", ["stack memory", "kernel addresses"])
def test_private_data_is_never_journaled(pages, store, case):
    options = (*FAULTS, "--call-graph", "dwarf,512")
    if case == "kernel addresses":
        require_root()
        store.mkdir()
        os.chown(store, NOBODY, NOBODY)
        options = ("-e", "page-faults", "-c", "1")
    with start_workload(pages, store, *options) as workload:
        for _ in range(3):
            workload.run_round()
        workload.kill_recorder()
    assert {path.name for path in workload.session_path.iterdir()} == {"data.mdb", "lock.mdb"}
