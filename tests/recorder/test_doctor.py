"""Each kernel error, triggered in a child of the test, is reported with a cause and a remedy."""

import ctypes
import errno
import mmap
import os
import resource
import struct
from pathlib import Path

import pytest

from opstore.perf.syscall import get_syscall_number, perf_event_open
from opstore.recorder.diagnostics import explain_open_error, explain_ring_error
from opstore.recorder.events import parse_events
from tests.support.children import Child, become_nobody
from tests.support.commands import read_rows, run_checked, run_command
from tests.support.machine import skip_or_fail


def read_kernel_setting(name: str) -> int:
    return int(Path("/proc/sys/kernel", name).read_text())


def require_paranoid_level_2() -> None:
    if read_kernel_setting("perf_event_paranoid") != 2:
        skip_or_fail("kernel.perf_event_paranoid is not 2")


def capture_open_error(event: str, pid: int = 0, cpu: int = 0) -> str:
    spec = parse_events(event)[0]
    spec.attr.period = spec.attr.period or 1_000_000
    spec.attr.flags |= 1  # Disabled: nothing is sampled, even if the call succeeds.
    with pytest.raises(OSError) as caught:
        os.close(perf_event_open(spec.attr, pid, cpu))
    return str(explain_open_error(caught.value, spec, pid, cpu))


def run_in_child(prepare, run_scenario):
    return Child(lambda: (prepare(), run_scenario())[1]).wait_result()


def read_doctor_rows() -> dict[str, dict]:
    return {row["check"]: row for row in read_rows("opstore", "doctor")}


def forbid_perf_events(error_number: int) -> None:
    """Install a seccomp filter in this process, as a container does."""
    load_call, jump_if_equal, return_opcode, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    instructions = [(load_call, 0, 0, 0), (jump_if_equal, 0, 1, get_syscall_number())]
    instructions += [(return_opcode, 0, 0, fail | error_number), (return_opcode, 0, 0, allow)]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    )
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    no_new_privileges, set_seccomp = 38, 22
    assert prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(2), program, zero, zero) == 0


@pytest.mark.parametrize(("event", "pid", "level"), [("cpu-clock", 0, 1), ("cpu-clock:u", -1, 0)])
def test_error_gives_the_required_paranoid_level(event, pid, level):
    require_paranoid_level_2()
    message = run_in_child(become_nobody, lambda: capture_open_error(event, pid))
    assert "kernel.perf_event_paranoid is 2" in message
    assert message.endswith(f"sudo sysctl kernel.perf_event_paranoid={level}")


def test_error_names_the_owner_of_a_foreign_process():
    if os.geteuid():
        skip_or_fail("only root can have a child of another user")
    message = run_in_child(become_nobody, lambda: capture_open_error("cpu-clock:u", os.getppid()))
    assert f"in process {os.getpid()}: it belongs to another user (uid 0)" in message


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.EACCES, errno.ENOSYS])
def test_seccomp_is_distinguished_from_the_paranoid_level(error_number):
    def run_scenario():
        return capture_open_error("cpu-clock"), run_command("opstore", "doctor")

    message, doctor = run_in_child(
        lambda: (become_nobody(), forbid_perf_events(error_number)), run_scenario
    )
    assert "seccomp" in message and "paranoid" not in message
    assert doctor.status == 1
    assert "seccomp" in doctor.err and "--cap-add PERFMON" in doctor.out


def test_wrong_process_cpu_and_rate_are_each_named():
    assert "no such process" in capture_open_error(
        "cpu-clock:u", pid=read_kernel_setting("pid_max")
    )
    assert "CPU 60000 is not online" in capture_open_error("cpu-clock:u", cpu=60000)
    rate = 100 * read_kernel_setting("perf_event_max_sample_rate")
    assert capture_open_error(f"cpu-clock/freq={rate}/u").endswith(
        f"perf_event_max_sample_rate={rate}"
    )


def test_too_many_files_gives_the_limit():
    def run_scenario():
        [spec] = parse_events("cpu-clock:u")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        with pytest.raises(OSError) as caught:
            perf_event_open(spec.attr, 0, 0)
        return str(explain_open_error(caught.value, spec, 0, 0))

    assert "only 3 may be open" in Child(run_scenario).wait_result()


def test_ring_beyond_locked_memory_gives_the_limits():
    require_paranoid_level_2()

    def run_scenario():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        descriptor = perf_event_open(parse_events("cpu-clock:u")[0].attr, 0, 0)
        allowed_bytes = read_kernel_setting("perf_event_mlock_kb") * 1024 * os.cpu_count()
        with pytest.raises(OSError) as caught:
            mmap.mmap(descriptor, (1 << allowed_bytes.bit_length()) + mmap.PAGESIZE)
        return str(explain_ring_error(caught.value))

    message = run_in_child(become_nobody, run_scenario)
    assert "ulimit -l is 0" in message and "sudo sysctl kernel.perf_event_mlock_kb=" in message


def test_missing_pmu_is_distinguished_from_missing_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path))
    [spec] = parse_events("cycles:pp")
    assert "no PMU" in str(explain_open_error(OSError(errno.ENOENT, ""), spec, 0, -1))
    (tmp_path / "bus/event_source/devices/cpu").mkdir(parents=True)
    (tmp_path / "bus/event_source/devices/cpu/type").write_text("4\n")
    assert "as precisely as :pp" in str(
        explain_open_error(OSError(errno.EOPNOTSUPP, ""), spec, 0, -1)
    )
    assert "does not have that event" in str(
        explain_open_error(OSError(errno.ENOENT, ""), spec, 0, -1)
    )


def test_every_documented_errno_has_a_specific_message():
    names = "E2BIG EACCES EBADF EBUSY EINTR EINVAL EMFILE ENODEV ENOENT ENOSPC ENOSYS EOPNOTSUPP"
    [spec] = parse_events("cpu-clock")
    for name in [*names.split(), "EOVERFLOW", "EPERM", "ESRCH"]:
        message = str(explain_open_error(OSError(getattr(errno, name), "bare"), spec, 0, -1))
        assert message.startswith("cannot sample cpu-clock: ") and ". " in message
        assert "bare" not in message and "\n" not in message


def test_doctor_gives_an_unprivileged_user_each_remedy():
    require_paranoid_level_2()
    run_checked("opstore", "doctor")  # Loads what the child may no longer read.
    rows_by_check, text = run_in_child(
        become_nobody, lambda: (read_doctor_rows(), run_checked("opstore", "doctor").out)
    )
    assert rows_by_check["user space"]["status"] == "ok"
    for check, level in (("kernel", 1), ("whole machine", 0), ("kernel symbols", 1)):
        assert rows_by_check[check]["status"] == "no"
        assert rows_by_check[check]["remedy"].endswith(f"kernel.perf_event_paranoid={level}")
        assert f"{check}: {rows_by_check[check]['remedy']}\n" in text
    assert all(bool(row["remedy"]) == (row["status"] != "ok") for row in rows_by_check.values())
