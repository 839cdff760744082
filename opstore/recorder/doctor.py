"""Checks each capability that recording needs, and gives a remedy for each failure."""

import mmap
import os
from collections.abc import Iterator
from itertools import islice

from opstore.perf.abi import Attr, Flag
from opstore.perf.event_names import SOFTWARE
from opstore.perf.syscall import list_online_cpus, perf_event_open, read_sysctl
from opstore.recorder import libpfm, privileges, sysfs
from opstore.recorder.diagnostics import diagnose_open_error, diagnose_ring_error
from opstore.recorder.events import USER_ONLY, parse_events, probe_event
from opstore.table import Table

type CheckResult = tuple[str, str, str]
"""A status, its detail, and the remedy if one is needed."""

_RING_BYTES = 512 << 10
_DEFAULT_RATE_HZ = 4000


def check_capabilities() -> Table:
    """Return one row per check. The first row shows whether recording is possible at all."""
    return Table.from_rows(
        ("check", "status", "detail", "remedy"), [(name, *result) for name, result in _run_checks()]
    )


def _run_checks() -> Iterator[tuple[str, CheckResult]]:
    user_space = _check_sampling("cpu-clock:u", "your own processes can be sampled")
    yield "user space", user_space
    if user_space[0] == "ok":  # Otherwise these checks would repeat the same failure.
        yield "kernel", _check_sampling("cpu-clock", "time in the kernel can be sampled")
        yield "whole machine", _check_sampling("cpu-clock:u", "-a and --cgroup work", pid=-1)
        yield "hardware events", (hardware := _check_sampling("cycles:u", "cycles can be sampled"))
        if hardware[0] == "ok":
            yield "precise events", _check_sampling("cycles:up", "cycles:p can be sampled")
        yield "locked memory", _check_locked_memory()
    yield "kernel symbols", _check_kernel_symbols()
    yield "sample rate", _check_sample_rate()
    yield "tracepoints", _check_tracepoints()
    yield "libpfm4", _check_libpfm()


def _check_sampling(event: str, success_detail: str, pid: int = 0) -> CheckResult:
    for spec in parse_events(event):
        if error := probe_event(spec, pid, 0):
            return "no", *diagnose_open_error(error, spec, pid, -1)
    return "ok", success_detail, ""


def _check_locked_memory() -> CheckResult:
    """Map a ring on every CPU simultaneously, since the limit applies to the user's total."""
    attr = Attr(type=SOFTWARE, flags=USER_ONLY | Flag.DISABLED.value)
    rings = []
    try:
        for cpu in list_online_cpus():
            descriptor = perf_event_open(attr, 0, cpu)
            try:
                rings.append(mmap.mmap(descriptor, _RING_BYTES + mmap.PAGESIZE))
            finally:
                os.close(descriptor)
    except OSError as error:
        return "limited", *diagnose_ring_error(error)
    finally:
        for ring in rings:
            ring.close()
    return "ok", f"a ring of {_RING_BYTES >> 10} KiB fits on each CPU", ""


def _check_kernel_symbols() -> CheckResult:
    try:
        with open("/proc/kallsyms", "rb") as file:
            # Per-CPU variables come first, and the first few of those are at 0 for every user.
            if any(line.split()[0].strip(b"0") for line in islice(file, 1000)):
                return "ok", "/proc/kallsyms shows addresses", ""
    except OSError:
        return "no", "/proc/kallsyms cannot be read", "Give a copy of it with --kallsyms FILE"
    restriction, paranoid_level = read_sysctl("kptr_restrict"), read_sysctl("perf_event_paranoid")
    causes = [("kptr_restrict", restriction, 0)] if restriction else []
    if paranoid_level is not None and paranoid_level > 1 and not privileges.can_monitor():
        causes.append(("perf_event_paranoid", paranoid_level, 1))
    if not causes:
        return "no", "/proc/kallsyms hides addresses", "Run with CAP_SYSLOG (--cap-add SYSLOG)"
    current_settings = " and ".join(f"kernel.{name} is {value}" for name, value, _ in causes)
    required_settings = " ".join(f"kernel.{name}={value}" for name, _, value in causes)
    return (
        "no",
        f"/proc/kallsyms hides addresses: {current_settings}",
        f"Run: sudo sysctl {required_settings}",
    )


def _check_sample_rate() -> CheckResult:
    max_sample_rate = read_sysctl("perf_event_max_sample_rate")
    if max_sample_rate is None:
        return "no", "kernel.perf_event_max_sample_rate cannot be read", "Mount /proc"
    if max_sample_rate >= _DEFAULT_RATE_HZ:
        return "ok", f"up to {max_sample_rate} Hz", ""
    return (
        "limited",
        f"up to {max_sample_rate} Hz",
        "Run: sudo sysctl kernel.perf_event_max_sample_rate=100000",
    )


def _check_tracepoints() -> CheckResult:
    if events_directory := sysfs.find_tracing_events():
        return "ok", f"listed in {events_directory}", ""
    remedy = "As root, after: mount -t tracefs nodev /sys/kernel/tracing"
    return "no", "tracefs is not mounted, or this user may not read it", remedy


def _check_libpfm() -> CheckResult:
    if not libpfm.is_installed():
        return "no", "not installed, so the CPU vendor's names are unknown", "Install libpfm4"
    if event_count := len(dict(libpfm.iter_events())):
        return "ok", f"{event_count} events of this CPU have names", ""
    return "no", "it does not know this CPU", "Upgrade libpfm4, or write rNNN or cpu/event=N/"
