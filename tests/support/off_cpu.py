"""Builds the files of `perf record --off-cpu`, following tools/perf/util/bpf_off_cpu.c."""

from collections.abc import Sequence

from tests.support.elf import Binary
from tests.support.perfdata import (
    CALLCHAIN,
    CONTEXT_USER,
    KERNEL_TEXT,
    PERIOD,
    RAW,
    Event,
    Recording,
)

MILLISECOND = 1_000_000
TOTAL_TIMESTAMP = 0xFFFFFFFF << 32
_SAMPLE_TIME_FEATURE, _CGROUP_RECORD = 21, 19
_CLOCKS = (Event(fields=PERIOD | CALLCHAIN),)
_EXCLUDE_FLAGS = {"u": 1 << 5, "k": 1 << 4}


class OffCpuRecording(Recording):
    """Event 1 is `offcpu-time`, and the rest are `clocks`. `has_raw_layout` selects the newer layout."""

    def __init__(
        self,
        has_raw_layout: bool = True,
        clocks: Sequence[Event] = _CLOCKS,
        **options: object,
    ) -> None:
        fields = PERIOD | (RAW if has_raw_layout else CALLCHAIN)
        super().__init__(
            [clocks[0], Event("offcpu-time", 1, 10, fields, period=1), *clocks[1:]], **options
        )
        self._has_raw_layout = has_raw_layout
        self._total_count = 0

    def add_total(self, pid: int, duration: int, stack: Sequence[int], tid: int = 0) -> None:
        """Append a total as perf writes it on exit. `stack` is innermost first."""
        now, time = self.now, TOTAL_TIMESTAMP + self._total_count
        self._total_count += 1
        # perf packs both ids as one word, so a big-endian file has them swapped.
        ids = (pid, tid or pid) if self.order == "<" else (tid or pid, pid)
        if self._has_raw_layout:
            raw = self.encode_payload(ids, duration, stack)
            self.add_sample(0, 0, time=time, period=0, event=1, raw=raw)
        else:
            self.add_sample(
                ids[0], stack[0], tid=ids[1], time=time, period=duration, event=1, callers=stack[1:]
            )
        self.now = now

    def add_wait(
        self, ids: tuple[int, int], duration: int, stack: Sequence[int], cgroup: int = 0
    ) -> None:
        """Append a wait that starts now. BPF writes it at its end, from the idle task."""
        raw = self.encode_payload(ids, duration, stack, cgroup)
        self.add_sample(0, KERNEL_TEXT, time=self.now + duration, period=1, event=1, raw=raw)

    def add_cgroup(self, cgroup: int, path: bytes) -> None:
        """Append a CGROUP record."""
        self._add_sideband(_CGROUP_RECORD, self.pack("Q", cgroup) + path.ljust(64, b"\0"), 0, None)

    def encode_payload(
        self, ids: tuple[int, int], duration: int, stack: Sequence[int], cgroup: int = 0
    ) -> bytes:
        """Return the raw field of the newer layout, with its padding."""
        words = (duration, len(stack) + 1, CONTEXT_USER, *stack, cgroup)
        return self.pack(f"II{len(words)}Q4x", *ids, *words)

    def _encode_attr(self, event: Event) -> bytes:
        attr = bytearray(super()._encode_attr(event))
        attr[40] |= _EXCLUDE_FLAGS.get(event.name.partition(":")[2], 0)
        return bytes(attr)

    def _encode_features(self) -> dict[int, bytes]:
        last_time = TOTAL_TIMESTAMP + self._total_count - 1 if self._total_count else self.now
        sample_time = {_SAMPLE_TIME_FEATURE: self.pack("QQ", 0, last_time)}
        return dict(sorted((super()._encode_features() | sample_time).items()))


def build_waiting_recording(
    binary: Binary,
    wait_time: int = 1500 * MILLISECOND,
    sample_count: int = 100,
    clocks: Sequence[Event] = _CLOCKS,
) -> OffCpuRecording:
    """Return a recording of pid 10, whose `main` calls `compute` and `lock`.

    For each clock, `lock` has `sample_count` samples of 1 ms, and `compute` four times as many.
    Then `lock` waits once, for `wait_time`.
    """
    recording, base_address = OffCpuRecording(clocks=clocks), 0x7000_0000
    recording.add_exec(10, "app")
    recording.map_binary(10, binary, base_address)
    main, compute, lock = (
        base_address + binary.get_function_offset(name) + 4 for name in ("main", "compute", "lock")
    )
    for event in (0, *range(2, len(clocks) + 1)):
        for address, count in ((compute, 4 * sample_count), (lock, sample_count)):
            recording.add_sample(
                10, address, count=count, period=MILLISECOND, event=event, callers=[main]
            )
    recording.add_wait((10, 10), wait_time, [lock, main])
    return recording
