"""Dating a mapping of a perf.data precisely enough to compare it with a file's times.

Perf's default clock is the scheduler's, which counts from boot and which no clock_gettime reads. Its
offset from CLOCK_MONOTONIC_RAW is measured with a record that the kernel writes for this process.
"""

import os
import struct
import time
from functools import cache
lazy import mmap

from opstore.binary.kernel import read_boot_id
from opstore.model.host import MAX_CLOCK_SKEW_NS, RecordingHost
from opstore.model.image import Image
from opstore.model.record import Record
from opstore.perf.abi import Attr, Flag, Sample
from opstore.user_cache import read_entry, write_entry
lazy from opstore.perf.syscall import perf_event_open

_SOFTWARE, _DUMMY = 1, 9
_MMAP_DATA = 1 << 17
_DATA_HEAD_OFFSET = 1024
# perf.data is complete this soon after its last sample, unless the workload ended idle.
_MAX_WRITE_DELAY_NS = 10 * 10**9
# Twice the 500 ppm by which the kernel lets a clock be off.
_MAX_DRIFT_DIVISOR = 1000


class MappingTime(Record):
    """Bounds on the wall-clock time of a mapping, in ns. `earliest` is 0 if nothing bounds it."""

    earliest: int
    latest: int


def estimate_mapping_time(image: Image, host: RecordingHost, born_at: int = 0) -> MappingTime:
    """Return when `image` was first mapped. `born_at` is the mapped inode's birth time, if known.

    Without a recorded wall clock, there is a lower bound only if the recording is from this boot.
    That holds if the inode was created in this boot, if the kernel has the same randomized
    address, or if the input was written at the time that this boot gives its last sample.
    """
    if host.clock_offset is not None:
        return MappingTime(image.mapping.mapped_at, image.mapping.mapped_at)
    skew = _measure_scheduler_clock_skew() if _uses_scheduler_clock(host) else 0
    return _estimate_with_skew(image, host, born_at, skew)


def is_long_before_mapping(wall_time: int, image: Image, host: RecordingHost, born_at: int) -> bool:
    """Return whether a cached skew proves that `wall_time` precedes the mapping, despite any drift.

    Measuring the skew blocks for milliseconds while the kernel enables its perf hooks.
    """
    if not _uses_scheduler_clock(host) or not (entry := read_entry(_build_skew_key())):
        return False
    skew, measured_at = struct.unpack("qq", entry)
    age = abs(time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) - measured_at)
    margin: int = MAX_CLOCK_SKEW_NS + age // _MAX_DRIFT_DIVISOR
    return wall_time + margin < _estimate_with_skew(image, host, born_at, skew).earliest


def measure_monotonic_offset(host: RecordingHost) -> int:
    """Return the recording's clock minus CLOCK_MONOTONIC in this boot, or 0 if it is unknown."""
    if not host.is_this_kernel():
        return 0
    if host.clock_id in (time.CLOCK_REALTIME, time.CLOCK_MONOTONIC_RAW, time.CLOCK_BOOTTIME):
        return time.clock_gettime_ns(host.clock_id) - time.monotonic_ns()
    skew = _measure_scheduler_clock_skew() or 0
    return skew + time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) - time.monotonic_ns()


def _uses_scheduler_clock(host: RecordingHost) -> bool:
    return host.clock_offset is None and host.clock_id is None and host.is_datable()


@cache
def _build_skew_key() -> tuple[object, ...]:
    """A reboot, a suspend or another time namespace changes the skew."""
    suspended_seconds = round(time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic())
    namespace = os.path.realpath("/proc/self/ns/time").rpartition("/")[2]
    return "clock skew", read_boot_id() or os.urandom(8), suspended_seconds, namespace


def _estimate_with_skew(
    image: Image, host: RecordingHost, born_at: int, skew: int | None
) -> MappingTime:
    mapped_at, clock_time = image.mapping.mapped_at, image.mapping.clock_time
    error = MAX_CLOCK_SKEW_NS if skew is None else 0
    ended_at = host.convert_boot_clock(host.last_time - (skew or 0))
    if not clock_time or ended_at is None or ended_at - error > time.time_ns():
        return MappingTime(0, mapped_at)
    estimate = ended_at - (host.last_time - clock_time)
    if -error <= host.ended_at - ended_at < _MAX_WRITE_DELAY_NS:
        return MappingTime(estimate - error, estimate + error)
    uptime = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    if born_at > time.time_ns() - uptime or _has_running_kernel_address(host):
        # The clock stops during a suspend, which may have come after the recording.
        suspended = max(uptime - time.monotonic_ns(), 0)
        return MappingTime(estimate - error - suspended, estimate + error)
    return MappingTime(0, min(mapped_at + MAX_CLOCK_SKEW_NS, estimate + error))


def _has_running_kernel_address(host: RecordingHost) -> bool:
    # Only x86-64 is known to start at this address when it is not randomized.
    is_randomized = host.arch == "x86_64" and host.kernel_address not in (0, 0xFFFFFFFF81000000)
    return is_randomized and host.kernel_address == _read_kernel_address()


@cache
def _read_kernel_address() -> int:
    try:
        with open("/proc/kallsyms", "rb") as file:
            return next((int(line[:16], 16) for line in file if line.endswith(b" _text\n")), 0)
    except OSError:
        return 0


@cache
def _measure_scheduler_clock_skew() -> int | None:
    """Return perf's default clock minus CLOCK_MONOTONIC_RAW, or None if perf events are denied."""
    flags = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV | Flag.SAMPLE_ID_ALL | Flag.MMAP
    attr = Attr(_SOFTWARE, config=_DUMMY, sample_type=Sample.TIME, flags=int(flags) | _MMAP_DATA)
    try:
        descriptor = perf_event_open(attr, 0, -1)
    except OSError:
        return None
    try:
        # Mapping the ring buffer writes an MMAP record to it, which ends with the time.
        before = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
        with mmap.mmap(descriptor, 2 * mmap.PAGESIZE) as ring:
            if not struct.unpack_from("Q", ring, _DATA_HEAD_OFFSET)[0]:
                return None
            (record_size,) = struct.unpack_from("6xH", ring, mmap.PAGESIZE)
            skew = int(struct.unpack_from("Q", ring, mmap.PAGESIZE + record_size - 8)[0]) - before
        write_entry(_build_skew_key(), struct.pack("qq", skew, before))
        return skew
    except OSError:
        return None
    finally:
        os.close(descriptor)


def is_from_earlier_boot(image: Image, host: RecordingHost) -> bool:
    """Return whether the date of `image`, or the kernel's address, rules out the current boot."""
    boot_time = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    if 0 < image.mapping.mapped_at < boot_time - MAX_CLOCK_SKEW_NS:
        return True
    has_address = host.arch == "x86_64" and bool(host.kernel_address)
    return has_address and _read_kernel_address() not in (0, host.kernel_address)
