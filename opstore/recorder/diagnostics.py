"""Maps errors from opening an event or mapping a ring to a cause and a remedy."""

import errno
import resource

from opstore.errors import OpstoreError
from opstore.perf.abi import PRECISE_SHIFT, Attr, Flag, Sample
from opstore.perf.event_names import CACHE, HARDWARE, RAW, SOFTWARE, TRACEPOINT
from opstore.perf.syscall import list_online_cpus, read_sysctl
from opstore.recorder import privileges, sysfs
from opstore.recorder.events import EventSpec, probe_event

type Diagnosis = tuple[str, str]
"""A cause and its remedy."""

NO_PMU = (
    "this machine has no PMU (hardware counters), as is usual in a virtual machine",
    "Use -e cpu-clock, or turn on the hypervisor's virtual PMU (QEMU: -cpu host)",
)
_SECCOMP = (
    "a seccomp filter forbids perf_event_open, as containers do by default",
    "Start the container with --cap-add PERFMON, or allow the call in the filter"
    " (systemd: SystemCallFilter=perf_event_open)",
)
_OTHER_EVENT_REMEDY = "Choose another from `opstore events`, such as -e cpu-clock"
_DIAGNOSIS_BY_ERRNO: dict[int, Diagnosis] = {
    errno.ESRCH: ("there is no such process, or it has just ended", "Check its id with ps"),
    errno.ENFILE: (
        "the system has too many open files",
        "Close some, or raise the limit: sudo sysctl fs.file-max=NUMBER",
    ),
    errno.EBUSY: (
        "another program has exclusive use of the PMU",
        "Stop the other profiler or tracer, or use -e cpu-clock",
    ),
    errno.ENOSPC: (
        "no counter or breakpoint is free",
        "Ask for fewer events, or free one: sudo sysctl kernel.nmi_watchdog=0",
    ),
    errno.ENOMEM: ("the kernel is out of memory", "Free some, or sample fewer threads or events"),
    errno.E2BIG: (
        "this kernel is too old for one of the event's settings",
        "Drop the term config3, or upgrade the kernel",
    ),
    errno.EBADF: (
        "the cgroup is not one that perf events can follow",
        "Give --cgroup a directory of cgroup v2, under /sys/fs/cgroup",
    ),
    errno.EINTR: ("a signal interrupted the call", "Try again"),
    errno.EAGAIN: ("the process was changing as the event was opened", "Try again"),
}


def explain_open_error(error: OSError, spec: EventSpec, pid: int, cpu: int) -> OpstoreError:
    """Return the user-facing error for a failed perf_event_open. `pid` -1 means system-wide."""
    target_text = " on the whole machine" if pid == -1 else f" in process {pid}" if pid else ""
    cause, remedy = diagnose_open_error(error, spec, pid, cpu)
    return OpstoreError(f"cannot sample {spec.name}{target_text}: {cause}. {remedy}")


def explain_missing_wait_stacks() -> str:
    """Return the warning for --off-cpu when the kernel may not be sampled."""
    return (
        "waits are timed by thread but have no stacks, because the kernel may not be sampled. "
        "Use sudo, or run: sudo sysctl kernel.perf_event_paranoid=1"
    )


def explain_kernel_only_event(name: str) -> str:
    """Return the error for an event that occurs only in the kernel, when that is not sampled."""
    return (
        f"{name} occurs only in the kernel, so sampling user space would record nothing. "
        "Give it no :u, and use sudo or run: sudo sysctl kernel.perf_event_paranoid=1"
    )


def diagnose_open_error(error: OSError, spec: EventSpec, pid: int, cpu: int) -> Diagnosis:
    """Return the cause and remedy of `error`, raised by opening `spec` on `pid` and `cpu`."""
    error_number = error.errno or 0
    if error_number in (errno.EACCES, errno.EPERM):
        return _diagnose_permission_error(error_number, spec.attr, pid)
    if error_number == errno.ENOSYS:
        return (
            _SECCOMP
            if privileges.is_under_seccomp()
            else (
                "this kernel or emulator has no perf_event_open",
                "Run on Linux built with CONFIG_PERF_EVENTS=y, outside gVisor and qemu-user",
            )
        )
    if error_number == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"each event needs a file for each thread and CPU, and only {limit} may be open",
            f"Choose fewer CPUs with --cpu, or run: sudo prlimit --pid $$ --nofile={max(4 * limit, 65536)}",
        )
    if error_number == errno.EOVERFLOW:
        return (
            f"kernel.perf_event_max_stack allows only {read_sysctl('perf_event_max_stack')} frames",
            f"Run: sudo sysctl kernel.perf_event_max_stack={spec.attr.max_stack}",
        )
    if error_number in (errno.EINVAL, errno.ENOENT, errno.ENODEV, errno.ENXIO, errno.EOPNOTSUPP):
        return _diagnose_unsupported_event(error_number, spec, pid, cpu)
    fallback = f"the kernel returned {error.strerror!r}", "Run `opstore doctor` to see what works"
    return _DIAGNOSIS_BY_ERRNO.get(error_number, fallback)


def _diagnose_permission_error(error_number: int, attr: Attr, pid: int) -> Diagnosis:
    # A seccomp filter rejects even a minimal event; Docker's filter returns EPERM.
    probe_error = (
        probe_event(EventSpec("cpu-clock", Attr(type=SOFTWARE)))
        if privileges.is_under_seccomp()
        else None
    )
    if probe_error and error_number == probe_error.errno == errno.EPERM:
        return _SECCOMP
    paranoid_level, is_unprivileged = (
        read_sysctl("perf_event_paranoid"),
        not privileges.can_monitor(),
    )
    if is_unprivileged and pid > 0 and (owner_uid := privileges.get_foreign_owner(pid)) is not None:
        return (
            f"it belongs to another user (uid {owner_uid})",
            "Run opstore as that user, or with sudo",
        )
    required_level = 0 if pid == -1 else 2 if attr.flags & Flag.EXCLUDE_KERNEL else 1
    if attr.type == TRACEPOINT and error_number == errno.EPERM:
        required_level = -1
    if (
        is_unprivileged
        and paranoid_level is not None
        and paranoid_level > required_level
        and not (probe_error and paranoid_level <= 2)
    ):
        sysctl_remedy = f"run: sudo sysctl kernel.perf_event_paranoid={required_level}"
        alternative = (
            "Sample only user space with :u"
            if required_level == 1 and paranoid_level == 2
            else "Use sudo"
        )
        return (
            f"kernel.perf_event_paranoid is {paranoid_level}",
            f"{alternative}, or {sysctl_remedy}",
        )
    if probe_error:
        return _SECCOMP
    if is_unprivileged and pid > 0:
        return (
            "the process may not be traced: it changed its user or group, or is not dumpable",
            "Run opstore with sudo",
        )
    return (
        "a security module (SELinux, AppArmor, lockdown) or the event's driver forbids it",
        "Look for the denial in `sudo dmesg` and allow perf_event there, or use -e cpu-clock:u",
    )


def _diagnose_unsupported_event(
    error_number: int, spec: EventSpec, pid: int, cpu: int
) -> Diagnosis:
    attr, pmus = spec.attr, sysfs.list_pmus().values()
    if cpu >= 0 and cpu not in list_online_cpus():
        return f"CPU {cpu} is not online", "Choose from `lscpu --online --extended` with --cpu"
    max_sample_rate = read_sysctl("perf_event_max_sample_rate")
    if (
        error_number == errno.EINVAL
        and attr.flags & Flag.FREQ
        and max_sample_rate
        and attr.period > max_sample_rate
    ):
        return (
            f"{attr.period} Hz is above kernel.perf_event_max_sample_rate, which is {max_sample_rate}",
            f"Use -F {max_sample_rate}, or run: sudo sysctl kernel.perf_event_max_sample_rate={attr.period}",
        )
    if attr.period >> 63:
        return "the period does not fit 63 bits", "Give a smaller one with -c"
    if attr.type in (HARDWARE, CACHE, RAW) and not any(pmu.is_core for pmu in pmus):
        return NO_PMU
    if error_number != errno.ENOENT and (precise_level := attr.flags >> PRECISE_SHIFT & 3):
        return (
            f"the PMU cannot sample it as precisely as :{'p' * precise_level} asks",
            "Use fewer p's, or :P for the highest supported precision",
        )
    if error_number != errno.ENOENT and attr.sample_type & Sample.BRANCH_STACK:
        return "the CPU keeps no branch records for this event", "Use --call-graph fp or dwarf"
    event_pmu = next((pmu for pmu in pmus if pmu.type == attr.type), None)
    if event_pmu and attr.type > RAW and not event_pmu.is_core:
        alternative = "Try it with -a and no modifiers, or count" if pid != -1 else "Count"
        return (
            f"the PMU {event_pmu.name} cannot sample it; many such PMUs only count",
            f"{alternative} it with `perf stat`",
        )
    if error_number == errno.EOPNOTSUPP:
        return (
            "the PMU has no interrupt to sample with, or lacks a requested feature",
            _OTHER_EVENT_REMEDY,
        )
    if error_number == errno.EINVAL:
        return (
            "the kernel rejects its terms, or is too old for the way it is sampled",
            "Check the terms in /sys/bus/event_source/devices/*/format, or use -e cpu-clock",
        )
    return "this CPU or kernel does not have that event", _OTHER_EVENT_REMEDY


def explain_ring_error(error: OSError) -> OpstoreError:
    """Return the user-facing error for a failed mmap of a ring."""
    cause, remedy = diagnose_ring_error(error)
    return OpstoreError(f"cannot map a ring for samples: {cause}. {remedy}")


def diagnose_ring_error(error: OSError) -> Diagnosis:
    """Return the cause and remedy of `error`, raised by mapping a ring."""
    if error.errno == errno.EPERM:
        mlock_kb = read_sysctl("perf_event_mlock_kb") or 0
        limit = privileges.get_memlock_limit()
        return (
            f"this user's locked memory is exhausted (kernel.perf_event_mlock_kb is {mlock_kb},"
            f" and ulimit -l is {'unlimited' if limit is None else limit >> 10})",
            "Use a smaller --ring-size, stop your other recordings, or run:"
            f" sudo sysctl kernel.perf_event_mlock_kb={max(4 * mlock_kb, 8196)}",
        )
    if error.errno in (errno.ENOMEM, errno.EAGAIN):
        return "there is not enough memory for it", "Use a smaller --ring-size"
    if error.errno == errno.EINVAL:
        return "the kernel rejects its size", "Give --ring-size a power of two, such as 512K"
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "too many files are open", "Run: sudo prlimit --pid $$ --nofile=1048576"
    if error.errno == errno.EACCES:
        return "a security module forbids it", "Allow perf_event reads in the SELinux policy"
    return f"the kernel returned {error.strerror!r}", "Run `opstore doctor` to see what works"
