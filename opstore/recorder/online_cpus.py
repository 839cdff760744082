"""Detects CPUs that come online during a recording."""

import os
import time
from contextlib import suppress

from opstore.perf.syscall import get_sysfs_root, list_online_cpus

_CHECK_INTERVAL_NS = 50_000_000
_MAX_LIST_BYTES = 4096


class OnlineCpuMonitor:
    """Polls the list in sysfs. It stays open, since opening it costs more than a drain."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        with suppress(OSError):
            self._descriptor = os.open(f"{get_sysfs_root()}/devices/system/cpu/online", os.O_RDONLY)
        self._text = b""
        self._check_time = time.monotonic_ns()
        self.cpus = set(list_online_cpus())

    def poll_new_cpus(self) -> list[tuple[int, int]]:
        """Return each CPU that came online since the last check, with the time of that check."""
        if (now := time.monotonic_ns()) < self._check_time + _CHECK_INTERVAL_NS:
            return []
        previous_time, self._check_time = self._check_time, now
        if self._descriptor is not None:
            if (text := os.pread(self._descriptor, _MAX_LIST_BYTES, 0)) == self._text:
                return []
            self._text = text
        previous_cpus, self.cpus = self.cpus, set(list_online_cpus())
        return [(cpu, previous_time) for cpu in sorted(self.cpus - previous_cpus)]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
