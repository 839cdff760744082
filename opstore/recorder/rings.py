"""The ring buffers into which the kernel writes each CPU's records."""

import fcntl
import mmap
import os
import struct
import time
from collections.abc import Callable

from opstore.perf.abi import Record
from opstore.recorder.event_descriptors import SET_OUTPUT

_HEAD_OFFSET, _TAIL_OFFSET = 1024, 1032
# An mmap record with a path of PATH_MAX bytes, after a LOST record.
_MAX_SIDEBAND_BYTES = 4096 + 256
_MAX_SAMPLE_BYTES = 65536 + 256
_HEADER = struct.Struct("=I2xH")
_TIME = struct.Struct("=Q")
_SAMPLE_TIME_OFFSET = 32
_MAX_DRAIN_PASSES = 8
_DEFERRABLE_TYPES = frozenset((Record.SAMPLE, Record.SWITCH, Record.SWITCH_CPU_WIDE))


class Ring:
    """The memory mapping of an event's ring. `size` is the data area in bytes, a power of two."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor = descriptor
        self.may_have_overflowed = False
        """Whether the ring was ever too full for a sample of the maximum size."""
        self._size = size
        self._memory = mmap.mmap(descriptor, mmap.PAGESIZE + size)
        self._u64_view = memoryview(self._memory).cast("Q")

    def read_head(self) -> int:
        """Return the kernel's write position, in bytes since the ring was created."""
        return self._u64_view[_HEAD_OFFSET // 8]

    def has_records(self) -> bool:
        """Return whether the kernel has written records since the last `advance_tail`."""
        return self._u64_view[_HEAD_OFFSET // 8] != self._u64_view[_TAIL_OFFSET // 8]

    def copy_records(self, head: int) -> bytes:
        """Return a copy of the records between the tail and `head`, a result of `read_head`."""
        tail = self._u64_view[_TAIL_OFFSET // 8]
        start = mmap.PAGESIZE + tail % self._size
        data = self._memory[start : start + head - tail]
        return data + self._memory[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]

    def advance_tail(self, head: int) -> bool:
        """Allow the kernel to overwrite the records before `head`.

        Return whether the ring had become too full for a sideband record.
        """
        tail, self._u64_view[_TAIL_OFFSET // 8] = self._u64_view[_TAIL_OFFSET // 8], head
        free_bytes = self._size - (self.read_head() - tail)
        self.may_have_overflowed |= free_bytes < _MAX_SAMPLE_BYTES
        return free_bytes < _MAX_SIDEBAND_BYTES

    def find_last_lossless_time(self, data: bytes) -> int:
        """Return the time of the last sample in `data` that precedes any dropped sideband, or 0.

        `data` is a result of `copy_records`.
        """
        position = sample_time = 0
        while position < min(len(data), self._size - _MAX_SIDEBAND_BYTES):
            record_type, size = _HEADER.unpack_from(data, position)
            if record_type == Record.SAMPLE:
                (sample_time,) = _TIME.unpack_from(data, position + _SAMPLE_TIME_OFFSET)
            position += size
        return sample_time

    def close(self) -> None:
        self._u64_view.release()
        self._memory.close()


class RingSet:
    """A ring for each CPU."""

    def __init__(self, on_overflow: Callable[[int], None]) -> None:
        """`on_overflow` receives the time from which a full ring may have dropped records."""
        self.by_cpu: dict[int, Ring] = {}
        self._on_overflow = on_overflow
        self._pending_records = b""
        self._last_read_time = time.monotonic_ns()

    def attach_events(self, cpu_descriptors: list[tuple[int, int]], ring_bytes: int) -> None:
        """Direct each event to the ring of its CPU. A CPU's first event gets a new ring."""
        for cpu, descriptor in cpu_descriptors:
            if cpu in self.by_cpu:
                fcntl.ioctl(descriptor, SET_OUTPUT, self.by_cpu[cpu].descriptor)
            else:
                self.by_cpu[cpu] = Ring(descriptor, ring_bytes)

    def drain_records(self, completely: bool = False) -> bytes:
        """Return the new records, including every mmap or fork that precedes one of their samples.

        One CPU's ring may receive such a record while another's is being read. The rings are
        therefore reread until a pass has only samples and switches, which are deferred to the next call
        unless `completely` is set.
        """
        data = self._pending_records + self._read_rings()
        for _ in range(_MAX_DRAIN_PASSES):
            self._pending_records = self._read_rings()
            if not self._pending_records or (
                not completely and _has_only_samples(self._pending_records)
            ):
                return data
            data += self._pending_records
        self._pending_records = b""
        return data

    def _read_rings(self) -> bytes:
        previous_time, self._last_read_time = self._last_read_time, time.monotonic_ns()
        heads = {ring: ring.read_head() for ring in self.by_cpu.values() if ring.has_records()}
        if not heads:
            return b""
        # Python has no memory barrier, which weakly ordered CPUs need here. A system call is one.
        os.getppid()
        data_by_ring = {ring: ring.copy_records(head) for ring, head in heads.items()}
        os.getppid()
        if full_rings := [ring for ring, head in heads.items() if ring.advance_tail(head)]:
            times = (ring.find_last_lossless_time(data_by_ring[ring]) for ring in full_rings)
            self._on_overflow(max(min(times), previous_time) + 1)
        return b"".join(data_by_ring.values())

    def close(self) -> None:
        while self.by_cpu:
            self.by_cpu.popitem()[1].close()


def _has_only_samples(data: bytes) -> bool:
    position = 0
    while position < len(data):
        record_type, size = _HEADER.unpack_from(data, position)
        if record_type not in _DEFERRABLE_TYPES:
            return False
        position += size
    return True
