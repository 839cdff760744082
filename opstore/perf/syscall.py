"""The perf_event_open system call, and the kernel's settings that govern it."""

import errno
import os
import sys
from functools import cache
lazy import ctypes
lazy import re
lazy from dataclasses import replace

from opstore.perf.abi import Attr
from opstore.perf.event_names import SOFTWARE, SOFTWARE_EVENTS

_CLOSE_ON_EXEC = 8
_MAX_CPUS = 1 << 16
# By machine name prefix: the syscall numbers for 32-bit and 64-bit processes.
_SYSCALL_NUMBERS = {
    ("x86_64", "i386", "i486", "i586", "i686"): (336, 298),
    ("aarch64", "arm"): (364, 241),
    ("riscv", "loongarch"): (241, 241),
    ("ppc",): (319, 319),
    ("s390",): (331, 331),
    ("mips",): (4333, 5292),
    ("sparc",): (327, 327),
}


def get_syscall_number() -> int:
    """Return this ABI's perf_event_open number, or raise `OSError(ENOSYS)`."""
    machine = os.uname().machine
    for prefixes, syscall_numbers in _SYSCALL_NUMBERS.items():
        if sys.platform == "linux" and machine.startswith(prefixes):
            return syscall_numbers[sys.maxsize > 2**32]
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@cache
def _load_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def perf_event_open(attr: Attr, pid: int, cpu: int, flags: int = 0) -> int:
    """Return a descriptor that is closed on exec, or raise OSError."""
    if not -1 <= pid < 1 << 31:  # The kernel would truncate `pid`, selecting another process.
        raise OSError(errno.ESRCH, os.strerror(errno.ESRCH))
    if sys.byteorder == "big":  # Bit-fields are allocated from the high bit.
        attr = replace(attr, flags=int(f"{attr.flags:064b}"[::-1], 2))
    buffer = ctypes.create_string_buffer(attr.pack())
    arguments = map(ctypes.c_long, (pid, cpu, -1, flags | _CLOSE_ON_EXEC))
    descriptor: int = _load_libc().syscall(ctypes.c_long(get_syscall_number()), buffer, *arguments)
    if descriptor < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return descriptor


def is_clock_event(attr: Attr) -> bool:
    """Return whether the kernel samples `attr` with a timer."""
    return attr.type == SOFTWARE and attr.config in map(
        SOFTWARE_EVENTS.index, ("cpu-clock", "task-clock")
    )


def parse_cpu_list(text: str) -> list[int]:
    """Return the CPUs of a list such as 0-3,8, in order and once each."""
    cpus: set[int] = set()
    for cpu_range in text.split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", cpu_range.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CPUS:
            raise ValueError(f"{text!r} is not a list of CPUs, such as 0-3,8")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(cpus)


def get_sysfs_root() -> str:
    """Return $SYSFS_PATH, which perf also reads, or /sys."""
    return os.environ.get("SYSFS_PATH") or "/sys"


def list_online_cpus() -> list[int]:
    """Return the online CPUs, or this process's affinity if sysfs is unreadable."""
    try:
        with open(f"{get_sysfs_root()}/devices/system/cpu/online") as file:
            return parse_cpu_list(file.read())
    except OSError, ValueError:
        return sorted(os.sched_getaffinity(0))


def read_sysctl(name: str) -> int | None:
    """Return the sysctl kernel.NAME, or None if it cannot be read as a number."""
    try:
        with open(f"/proc/sys/kernel/{name}") as file:
            return int(file.read())
    except OSError, ValueError:
        return None
