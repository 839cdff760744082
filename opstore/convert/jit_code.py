"""The jitdumps of a process and its ancestors, and the clock of their records."""

import os
from collections.abc import Callable

from opstore.binary.jitdump import MAX_TIME, Jitdump, get_jitdump_cache
from opstore.model.host import MAX_CLOCK_SKEW_NS, RecordingHost
from opstore.model.image import JitdumpReference

_MAX_HEADER_AGE_NS = 3600 * 10**9
_MIN_WALL_CLOCK_MICROSECONDS = 15 * 10**14


class JitCode:
    """One dump, as seen by a process. A forked child sees the loads up to `end_time`."""

    def __init__(
        self,
        dump: Jitdump,
        reference: JitdumpReference,
        image_id: int,
        pid: int,
        start_time: int,
        inherited: JitCode | None,
    ) -> None:
        self.dump, self.reference, self.image_id = dump, reference, image_id
        self.pid, self.start_time, self.inherited = pid, start_time, inherited

    def fork(self, time: int) -> JitCode:
        """Return the code that a child inherits when it is forked at `time`."""
        reference = self.reference._replace(end_time=min(self.reference.end_time, time))
        return JitCode(
            self.dump, reference, self.image_id, self.pid, self.start_time, self.inherited
        )

    def list_dumps(self) -> list[JitCode]:
        """Return the inherited dumps, oldest first, and then this one."""
        return [*(self.inherited.list_dumps() if self.inherited else ()), self]

    def read_complete_time(self, host: RecordingHost) -> int:
        """Read new records, and return the time up to which the dump has every load."""
        is_running = host.is_this_host() and os.path.exists(f"/proc/{self.pid}")
        may_lack_loads = self.dump.has_unflushed_records() or is_running
        get_jitdump_cache(host).add_dump(self.reference.key, self.dump)
        last_time = self.dump.last_time + self.reference.clock_offset
        return last_time if may_lack_loads and last_time < self.reference.end_time else MAX_TIME


def get_creation_time(dump: Jitdump) -> int:
    """Return the wall-clock time in ns at which `dump` was created, or 0 if its header has none."""
    is_wall_clock = dump.created > _MIN_WALL_CLOCK_MICROSECONDS and not _has_load_clock(dump)
    return min(1000 * dump.created, MAX_TIME) if is_wall_clock else 0


def is_newer_than_recording(dump: Jitdump, host: RecordingHost) -> bool:
    """Return whether a wall-clock header shows that a later process wrote `dump`."""
    return 0 < host.ended_at < get_creation_time(dump) - MAX_CLOCK_SKEW_NS


def estimate_clock_offset(
    dump: Jitdump, mapping_time: int, host: RecordingHost, measure_offset: Callable[[], int]
) -> int:
    """Return the samples' clock minus that of the dump's records, which is CLOCK_MONOTONIC.

    A runtime maps its dump when it creates it, just before the first load. V8 and CPython write
    wall-clock microseconds in the header, so that time is used only if it fits the first load's.
    """
    if host.monotonic_clock:
        return 0
    if not mapping_time or not len(dump.loads):
        return measure_offset()
    if _has_load_clock(dump):
        return mapping_time - dump.created
    min_offset = mapping_time - int(dump.loads["time"][0])
    for offset in (measure_offset(), 0):
        if min_offset <= offset <= min_offset + MAX_CLOCK_SKEW_NS:
            return offset
    return min_offset


def _has_load_clock(dump: Jitdump) -> bool:
    first_times = dump.loads["time"][:1].tolist()
    return any(0 <= time - dump.created < _MAX_HEADER_AGE_NS for time in first_times)
