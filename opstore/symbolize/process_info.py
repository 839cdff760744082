"""Reading the start time, owner and namespaces of a running process."""

import os
import time
from contextlib import suppress

from opstore.model.process import ProcessInfo

TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_START_TIME_FIELD = 19


def get_boot_time() -> int:
    """Return the wall-clock time of this boot, in ns."""
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def read_process_info(pid: int) -> ProcessInfo | None:
    """Return the description of `pid`, or None if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            start_ticks = int(file.read().rpartition(b") ")[2].split()[_START_TIME_FIELD])
        with open(f"/proc/{pid}/status", "rb") as file:
            status = {key: values for key, *values in map(bytes.split, file)}
    except OSError, IndexError, ValueError:
        return None
    temp_directory = "/tmp"
    with suppress(OSError):
        # An absolute link would be resolved in this mount namespace.
        path = f"/proc/{pid}/root/tmp"
        if not os.path.islink(path) and not os.path.samefile(path, "/tmp"):
            temp_directory = path
    return ProcessInfo(
        get_boot_time() + start_ticks * TICK_NS,
        int(status[b"Uid:"][-1]),
        int(status.get(b"NSpid:", [pid])[-1]),
        temp_directory,
    )
