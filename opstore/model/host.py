"""Where and when a profile was recorded: what files on this machine are checked against."""

import os
import time
lazy from collections.abc import Callable

lazy from opstore.model.process import ProcessInfo

MAX_CLOCK_SKEW_NS = 2 * 10**9
"""How far perf's default clock is taken to be from CLOCK_MONOTONIC_RAW, unless it is measured."""
_BOOT_CLOCKS = (None, time.CLOCK_MONOTONIC, time.CLOCK_MONOTONIC_RAW, time.CLOCK_BOOTTIME)


class RecordingHost:
    """The machine and time range of a recording."""

    def __init__(
        self, hostname: str = "", kernel: str = "", monotonic_clock: bool = False, arch: str = ""
    ) -> None:
        self.hostname = hostname
        self.kernel = kernel
        self.monotonic_clock = monotonic_clock
        self.arch = arch
        self.build_ids: dict[str, str] = {}
        """By path, as perf read them once the recording had ended."""
        self.ended_at = 0
        """Wall-clock time in ns, no earlier than the last sample."""
        self.first_time = 0
        self.last_time = 0
        self.clock_id: int | None = time.CLOCK_MONOTONIC if monotonic_clock else None
        """The clock of `perf record -k`. None is perf's default clock."""
        self.clock_offset: int | None = None
        """Wall-clock time minus the recording's clock, in ns, if the recording has it."""
        self.boot_offset: int | None = None
        """The same offset as this boot gives it, if the recording may be from this boot."""
        self.kernel_address = 0
        """The address of the kernel's text, which KASLR chooses at each boot."""
        self.find_process_info: Callable[[int, int], ProcessInfo | None] = lambda _pid, _time: None
        """Returns what a recorder saw of the process with a pid at a wall-clock time."""

    def is_this_host(self) -> bool:
        """Return whether the recording has this machine's host name."""
        return self.hostname == os.uname().nodename

    def is_this_kernel(self) -> bool:
        """Return whether the recording has this machine's host name and kernel release."""
        return self.is_this_host() and self.kernel == os.uname().release

    def is_datable(self) -> bool:
        """Return whether the samples are timed from a boot of this machine's kernel."""
        return bool(self.last_time) and self.clock_id in _BOOT_CLOCKS and self.is_this_kernel()

    def convert_boot_clock(self, clock_time: int) -> int | None:
        """Return the wall-clock time of `clock_time` in this boot, or None if it is not datable."""
        if not self.is_datable():
            return None
        if self.clock_id in (time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME):
            return time.time_ns() - (time.clock_gettime_ns(self.clock_id) - clock_time)
        # NTP does not adjust a raw clock, so scale by the mean adjustment since boot.
        raw_time = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
        return time.time_ns() - (raw_time - clock_time) * time.monotonic_ns() // raw_time

    def update_boot_offset(self) -> None:
        """Set `boot_offset`, unless this boot would put the last sample after `ended_at`."""
        wall_time = self.convert_boot_clock(self.last_time)
        self.boot_offset = None
        if wall_time is not None and wall_time <= self.ended_at + MAX_CLOCK_SKEW_NS:
            self.boot_offset = wall_time - self.last_time

    def get_last_sample_time(self) -> int:
        """Return the wall-clock time of the last sample, which clock skew may not put after the end."""
        return min(self.get_wall_time(self.last_time), self.ended_at)

    def get_wall_time(self, clock_time: int) -> int:
        """Return the wall-clock time of a time on the recording's clock.

        It is exact with `clock_offset`. Otherwise it is an upper bound, apart from clock skew.
        """
        clock_time = max(clock_time, self.first_time)
        offset = self.boot_offset if self.clock_offset is None else self.clock_offset
        if offset is None:
            return self.ended_at - max(self.last_time - clock_time, 0)
        return clock_time + offset
