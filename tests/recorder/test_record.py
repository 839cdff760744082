"""`opstore record`: what it samples, and what the command inherits from it."""

import fcntl
import os
import pty
import resource
import signal
import sys
import tempfile
import termios
from pathlib import Path

import pytest

from opstore.recorder.procfs import find_cgroup_directory
from tests.support.children import NOBODY
from tests.support.commands import (
    build_command_line,
    count_by_image,
    count_by_symbol,
    list_sessions,
    read_info,
    read_rows,
    run_checked,
    run_installed,
    sum_by_key,
)
from tests.support.machine import require_program, skip_or_fail
from tests.support.programs import compile_program
from tests.support.recorders import (
    FAULTS,
    build_pages,
    build_unshare_command,
    count_touches,
    require_root,
    require_sampling,
    run_recorder,
    start_process,
    start_recorder,
    wait_until,
)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return build_pages(tmp_path_factory.mktemp("pages"))


def count_touches_by(key, *selection):
    return sum_by_key(read_rows("opannotate", *selection, "-i", "touch", "--by", key), key)


def test_threads_and_children_are_sampled_with_their_stacks(pages):
    stderr_text = run_recorder(*FAULTS, "-g", "--", pages, "touch", 100, "thread", 200, "fork", 400)
    assert sorted(count_touches_by("tid").values()) == [100, 200, 400]
    assert sorted(count_touches_by("pid").values()) == [300, 400]
    assert "recording pages-1: every 1 page-faults:u, with stacks" in stderr_text
    assert "touch" in stderr_text and "next: opannotate pages-1 --inclusive" in stderr_text
    assert (
        sum_by_key(read_rows("opannotate", "--inclusive"), "symbol", of="total_samples")["touch"]
        == 700
    )
    assert read_info("pages-1")["incomplete"] == ""


def test_several_events_are_counted_separately(pages):
    run_recorder(*FAULTS, "-e", "minor-faults:u", "--", pages, "touch", 300)
    assert sum_by_key(read_rows("opannotate", "-i", "touch"), "event") == {
        "page-faults:u": 300,
        "minor-faults:u": 300,
    }


def test_a_count_takes_every_nth_event(pages):
    cpu = min(os.sched_getaffinity(0))
    pinned = [require_program("taskset"), "-c", cpu, pages]
    run_recorder("-e", "page-faults:u", "-c", 10, "--", *pinned, "touch", 1000)
    [row] = read_rows("opannotate", "-i", "touch")
    assert (row["samples"], row["period"]) == (100, 1000)


def test_sample_shares_match_the_work_ratio(project):
    """The functions do the same work in the ratio 4:2:1, interleaved so that load affects all."""
    binary = compile_program("split.c", project)
    assert "at 2,000 Hz" in run_recorder("-F", 2000, "--", binary, 400)
    counts = count_by_symbol(f"image:{binary}")
    total = sum(counts.values())
    for name, share in {"four": 4 / 7, "two": 2 / 7, "one": 1 / 7}.items():
        error = (share * (1 - share) / total) ** 0.5
        assert counts[name] / total == pytest.approx(share, abs=5 * error + 0.02)


def test_stacks_run_from_user_space_into_the_kernel():
    require_sampling(system_wide=True)
    run_recorder("-g", "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=1M", "count=3000")
    inclusive = read_rows("opannotate", "--inclusive")
    libc_samples = max(row["total_samples"] for row in inclusive if "libc" in row["image"])
    assert libc_samples > count_by_image()["[kernel]"] / 2


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -USR1 $$", 138)])
def test_recorder_returns_the_command_exit_status(script, status):
    with start_recorder("--", "sh", "-c", script) as process:
        assert process.finish() == status


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "./absent"], 125, "cannot run ./absent: No such file"),
        (["-e", "no-such-event", "--", "touch", "ran"], 2, "no-such-event"),
        (["--cpu", "4000", "--", "touch", "ran"], 125, "CPU 4000 is not online"),
        (["-p", 2**22 + 1], 125, "there is no process"),
        ([], 2, "give a command"),
        (["--keep", "1d", "--", "touch", "ran"], 2, "--epoch-every"),
        (["--duration", "0", "--", "touch", "ran"], 2, "--duration"),
    ],
)
def test_a_recording_that_cannot_begin_runs_nothing(arguments, status, message):
    require_sampling()
    result = run_installed("opstore", "record", *arguments)
    assert (result.status, message in result.err) == (status, True), result.err
    assert not Path("ran").exists()


def test_the_command_inherits_what_it_would_without_a_recorder(store):
    def configure_child():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 2000))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    environment = {"PATH": os.environ["PATH"], "OPSTORE_DIR": str(store), "ODD": "a=b\udcff"}
    options = {"env": environment, "preexec_fn": configure_child, "errors": "surrogateescape"}
    for command in (
        ["env"],
        ["grep", "-hE", "^(Sig[BI]|Max)", "/proc/self/status", "/proc/self/limits"],
        ["ls", "/proc/self/fd"],
    ):
        with (
            start_process(*command, **options) as baseline,
            start_recorder("--", *command, **options) as recorded,
        ):
            assert recorded.stdout.read() == baseline.stdout.read() != ""
            assert recorded.finish() == baseline.finish() == 0


def test_the_command_has_the_terminal_and_may_outlive_ctrl_c(pages):
    def attach_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        # A background job inherits SIGINT ignored, and sh cannot trap a signal ignored on entry.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    master_descriptor, slave_descriptor = pty.openpty()
    script = f"trap 'echo caught' INT; test -t 0 && echo ready; read x; {pages} touch 50; exit 3"
    with start_recorder(
        *FAULTS,
        *("--", "sh", "-c", script),
        stdin=slave_descriptor,
        preexec_fn=attach_terminal,
    ) as process:
        assert process.read_line() == "ready"
        os.write(master_descriptor, b"\x03\n")
        assert process.stdout.read() == "caught\n"
        assert process.finish() == 3
    os.close(master_descriptor)
    os.close(slave_descriptor)
    assert count_touches() == 50


def test_sigterm_reaches_the_command_and_loses_nothing(pages):
    # These threads start before the recorder can block its signals.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    with start_recorder(*FAULTS, "--", pages, "touch", 500, "pause", env=environment) as process:
        process.read_line()
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert (count_touches(), read_info("pages-1")["incomplete"]) == (500, "")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_attached_process_is_sampled_until_a_signal_and_keeps_running(pages, signal_number):
    with start_process(pages, "touch", 9, "pause", "touch", 70, "thread", 30, "pause") as program:
        program.read_line()
        with start_recorder(*FAULTS, "-p", f"{program.pid},{program.pid}") as process:
            program.resume()
            program.read_line()
            process.send_signal(signal_number)
            assert process.finish() == 0
        assert program.poll() is None
    assert count_touches("comm:pages") == 100


def test_threads_that_exist_already_are_sampled_until_the_process_ends():
    script = """import mmap, threading
def work():
    print(threading.get_native_id(), flush=True)
    input()
    for _ in range(500):
        mmap.mmap(-1, 1)[0] = 1
threading.Thread(target=work).start()"""
    with start_process(sys.executable, "-c", script) as program:
        tid = program.read_line()
        with start_recorder(*FAULTS, "-p", program.pid) as process:
            program.resume()
            assert process.finish() == 0
    images = count_by_image(f"tid:{tid}")
    assert sum(images.values()) >= 500 and "[unknown]" not in images


def test_recorder_ignores_sighup_under_nohup(pages):
    arguments = (*FAULTS, "--", pages, "pause", "touch", 40, "pause", "touch", 2)
    with start_recorder(*arguments, command_prefix=[require_program("nohup")]) as process:
        process.read_line()
        for _ in range(2):
            process.send_signal(signal.SIGHUP)
            run_checked("opstore", "epoch")
        process.resume()
        process.resume()
        assert process.finish() == 0
    assert count_touches("session:*") == 42


def test_a_running_session_can_be_read_and_survives_kill_9(pages):
    with start_recorder(*FAULTS, "--name", "s", "--", pages, "touch", 300, "pause") as process:
        wait_until(lambda: count_touches("s") == 300)
        assert "being recorded" in run_checked("optime", "s").err
        process.kill()
        assert process.finish() == -signal.SIGKILL
    run_checked("opstore", "verify", "s")
    run_checked("opstore", "freeze", "s")
    assert count_touches("s") == 300 and "killed" in read_info("s")["incomplete"]


def test_delay_excludes_initial_samples(pages):
    with start_recorder(*FAULTS, "--delay", "1h", "--", pages, "touch", 50) as process:
        assert process.finish() == 0
    assert "no samples were taken" in process.stderr_text
    with start_recorder(*FAULTS, "--delay", "0.1s", "--", pages, "stream") as process:
        wait_until(count_touches)
        process.resume()
        total = int(process.read_line())
        assert process.finish() == 0
    assert 0 < count_touches() <= total


def test_duration_ends_the_recording_but_not_the_command(pages):
    with start_recorder(*FAULTS, "--duration", "0.1s", "--", pages, "pause", "fork", 50) as process:
        assert any("the recording is over" in line for line in process.stderr)
        process.resume()
        assert process.finish() == 0
    assert count_touches() == 0


def test_signals_reach_a_command_that_outlives_the_recording(pages):
    with start_recorder("--duration", "0.1s", "--", pages, "pause") as process:
        assert any("the recording is over" in line for line in process.stderr)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM


def test_cpu_limits_sampling_to_those_cpus(pages):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        skip_or_fail("the test requires two CPUs")
    taskset = require_program("taskset")
    script = f"{taskset} -c {cpus[0]} {pages} touch 30; {taskset} -c {cpus[1]} {pages} touch 80"
    run_recorder(*FAULTS, "--cpu", cpus[1], "--", "sh", "-c", script)
    assert count_touches_by("cpu") == {cpus[1]: 80}


@pytest.fixture
def cgroup():
    """A temporary cgroup to which system-wide recordings are confined."""
    require_sampling(system_wide=True)
    directory = Path(find_cgroup_directory("/"), f"opstore-test-{os.getpid()}")
    try:
        directory.mkdir()
    except OSError as error:
        skip_or_fail(f"cannot make a cgroup: {error}")
    yield directory
    directory.rmdir()


def test_system_wide_recording_includes_existing_processes(pages, cgroup):
    with start_process(pages, "pause", "touch", 60, "fork", 25) as program:
        program.read_line()
        (cgroup / "cgroup.procs").write_text(str(program.pid))
        with start_recorder("-a", "--cgroup", cgroup.name, *FAULTS) as process:
            program.resume()
            assert program.finish() == 0
            process.terminate()
            assert process.finish() == 0
    counts = count_touches(f"pid:{program.pid}"), count_touches(f"image:{pages}")
    assert counts == (60, 85)


@pytest.mark.skipif(
    os.environ.get("OPSTORE_SYSTEM_WIDE_TESTS") != "1",
    reason="it samples every process of the machine: set OPSTORE_SYSTEM_WIDE_TESTS=1",
)
def test_no_idle_leaves_no_sample_of_the_idle_task():
    require_sampling(system_wide=True)
    workload_argv = ("dd", "if=/dev/zero", "of=/dev/null", "bs=1M", "count=300")
    run_recorder(
        "-a", "--no-idle", "--name", "s", "--", "sh", "-c", '"$@"; sleep 0.1', "sh", *workload_argv
    )
    pids, idle = sum_by_key(read_rows("optime", "--by", "pid"), "pid"), read_info("s")["idle"]
    run_checked("opstore", "rm", "s")
    run_checked("opstore", "gc")
    assert pids and 0 not in pids and int(idle) == 0


def test_cgroup_limits_sampling_to_its_members(pages, cgroup):
    script = f"{pages} touch 11; echo $$ > {cgroup}/cgroup.procs; exec {pages} touch 90"
    run_recorder(*FAULTS, "--cgroup", cgroup.name, "--", "sh", "-c", script)
    assert count_touches_by("cgroup") == {f"/{cgroup.name}": 90}


def test_samples_that_overflow_the_ring_are_counted_as_lost(pages):
    steps = ("pause", "touch", 5000, "pause")
    with start_recorder(*FAULTS, "-m", "16K", "--name", "s", "--", pages, *steps) as process:
        process.read_line()
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.resume()
        process.read_line()
        process.send_signal(signal.SIGCONT)
        process.resume()
        assert process.finish() == 0
    lost_count = int(read_info("s")["lost"])
    assert count_touches() < 5000 and "were lost" in process.stderr_text
    # If the exit record overflows too, the last samples in the ring have no name.
    assert 5000 <= count_touches() + count_by_image().get("[lost]", 0) + lost_count < 5100


def test_short_lived_processes_are_all_symbolized(pages):
    run_recorder(
        *FAULTS, "--name", "s", "--", "sh", "-c", f"for i in $(seq 200); do {pages} touch 3; done"
    )
    assert list(count_touches_by("pid", "comm:pages").values()) == [3] * 200
    assert int(read_info("s")["unmapped"]) == 0


@pytest.fixture
def reachable_store(monkeypatch):
    """Other users cannot enter pytest's directories."""
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("OPSTORE_DIR", directory)
        yield directory


def test_unprivileged_user_with_low_memlock_limit_needs_no_options(project, reachable_store):
    binary = compile_program("split.c", project)
    command_prefix = [require_program("prlimit"), "--memlock=262144"]
    if os.geteuid() == 0:
        os.chown(reachable_store, NOBODY, NOBODY)
        # The one capability only lets the user read a Python that is installed in root's home.
        command_prefix += [
            require_program("setpriv"),
            f"--reuid={NOBODY}",
            f"--regid={NOBODY}",
            "--clear-groups",
        ]
        command_prefix += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    paranoid = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
    if paranoid > 2:
        skip_or_fail("this kernel lets only root sample")
    stderr_text = run_recorder("-g", "--", binary, 100, command_prefix=command_prefix)
    assert ("only user space" in stderr_text) == (paranoid == 2)
    assert count_by_symbol()["four"] > 0


def test_under_sudo_everything_belongs_to_the_user(pages, store):
    require_root()
    environment = os.environ | {"SUDO_UID": str(NOBODY), "SUDO_GID": str(NOBODY)}
    with start_recorder(
        *FAULTS, "--", pages, "touch", 5, "pause", "touch", 6, env=environment
    ) as process:
        process.read_line()
        epoch_argv = build_command_line("opstore", "epoch")
        with start_process(*epoch_argv, env=environment) as epoch:
            assert epoch.finish() == 0
        process.resume()
        assert process.finish() == 0
    assert [path for path in (store, *store.rglob("*")) if path.lstat().st_uid != NOBODY] == []
    assert len(list_sessions()) == 2


def test_a_full_disk_ends_the_recording_but_not_the_command(pages, project):
    (project / "disk").mkdir()
    command_prefix = [
        *build_unshare_command(
            'mount -t tmpfs -o size=64M none disk; "$@" || echo $?; cp -r disk copy'
        ),
        "sh",
    ]
    steps = ("touch", 100, "pause", "stream")
    arguments = (*FAULTS, "--store", "disk/store", "--name", "s", "--", pages, *steps)
    with start_recorder(*arguments, command_prefix=command_prefix) as process:
        process.read_line()
        disk = Path(f"/proc/{process.pid}/cwd/disk")
        wait_until((disk / "store" / "s.oplive").exists)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(64 << 20))
        process.resume()
        assert any("No space left on device; waiting for" in line for line in process.stderr)
        (disk / "filler").unlink()
        process.resume()
        assert int(process.read_line()) > 0
        assert (process.read_line(), process.finish()) == ("125", 0)
    run_checked("opstore", "verify", "--store", "copy/store", "s")
    assert count_touches("--store", "copy/store", "s") > 0
