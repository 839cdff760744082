"""System calls on the descriptors of perf events."""

import errno
import fcntl
import os
import sys
from collections.abc import Iterator
from dataclasses import replace

from opstore.perf.abi import Attr, Flag, Sample
from opstore.perf.syscall import perf_event_open
from opstore.recorder.events import EventSpec

# PowerPC and MIPS put an ioctl's direction in other bits.
_IOC_NONE, _IOC_READ = (
    (0x20000000, 0x40000000) if os.uname().machine.startswith(("ppc", "mips")) else (0, 0x80000000)
)
ENABLE, DISABLE, SET_OUTPUT = _IOC_NONE | 0x2400, _IOC_NONE | 0x2401, _IOC_NONE | 0x2405
_GET_ID = _IOC_READ | (8 if sys.maxsize > 2**32 else 4) << 16 | 0x2407
_USER_ONLY = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV | Flag.EXCLUDE_CALLCHAIN_KERNEL


def open_with_fallback(spec: EventSpec, target: int, cpu: int, flags: int) -> int:
    """Open an event, dropping from `spec.attr` the features that the kernel rejects."""
    while True:
        try:
            return perf_event_open(spec.attr, target, cpu, flags)
        except OSError as error:
            if not (fallback_attr := next(_iter_fallback_attrs(spec.attr, error), None)):
                raise
            spec.attr = fallback_attr


def send_ioctl(descriptors: list[int], command: int) -> None:
    """Send `command`, `ENABLE` or `DISABLE`, to each event."""
    for descriptor in descriptors:
        fcntl.ioctl(descriptor, command, 0)


def read_ids(descriptors: list[int]) -> list[int]:
    """Return the sample id of each event."""
    return [
        int.from_bytes(fcntl.ioctl(descriptor, _GET_ID, bytes(8)), sys.byteorder)
        for descriptor in descriptors
    ]


def sum_lost_counts(descriptors: list[int]) -> int:
    """Return how many records the events lost, or 0 before Linux 6.0."""
    return sum(
        int.from_bytes(os.read(descriptor, 16)[8:], sys.byteorder) for descriptor in descriptors
    )


def _iter_fallback_attrs(attr: Attr, error: OSError) -> Iterator[Attr]:
    is_denied = error.errno in (errno.EACCES, errno.EPERM)
    if is_denied and ~attr.flags & _USER_ONLY and not attr.flags & Flag.EXCLUDE_USER:
        yield replace(attr, flags=int(attr.flags | _USER_ONLY))
    if error.errno == errno.EINVAL:
        if attr.read_format:
            yield replace(attr, read_format=0)
        if attr.sample_type & Sample.CGROUP:
            yield replace(attr, sample_type=attr.sample_type ^ Sample.CGROUP.value)
        for flag in (Flag.CGROUP, Flag.KSYMBOL):
            if attr.flags & flag:
                yield replace(attr, flags=attr.flags ^ flag.value)
