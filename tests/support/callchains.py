"""Synthetic recordings with arbitrary callchain entries and deferred user callchains."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tests.support import perfdata
from tests.support.perfdata import CALLCHAIN, KERNEL_TEXT, PERIOD, Event, Recording
from tests.support.unwound import read_stacks

CODE_ADDRESS = 0x10000
CONTEXT_USER_DEFERRED = 2**64 - 640
CALLCHAIN_DEFERRED = 22


class CallchainRecording(Recording):
    """Process 10, with /opt/app mapped at `CODE_ADDRESS`."""

    def __init__(self, max_stack: int = 0, order: str = "<") -> None:
        super().__init__([Event(fields=PERIOD | CALLCHAIN)], order)
        self._max_stack = max_stack
        self.map_kernel()
        self.add_exec(10, "app")
        self.add_mmap(10, CODE_ADDRESS, 0x10000, "/opt/app")

    def add_chain_sample(self, address: int, chain: Sequence[int], tid: int = 10) -> None:
        """Append a sample at `address`. `chain` includes the context markers."""
        time = self._advance_clock(None)
        body = self.pack("QQIIQII", perfdata._FIRST_ID, address, 10, tid, time, 0, 0)
        body += self.pack(f"{len(chain) + 2}Q", 1000, len(chain), *chain)
        mode = perfdata.KERNEL_MODE if address >= KERNEL_TEXT else perfdata.USER_MODE
        self.add_record(perfdata.SAMPLE, body, mode)

    def add_deferred_sample(self, cookie: int, tid: int = 10) -> None:
        """Append a sample with one kernel frame, whose user frames are deferred."""
        chain = [perfdata.CONTEXT_KERNEL, KERNEL_TEXT + 8, CONTEXT_USER_DEFERRED, cookie]
        self.add_chain_sample(KERNEL_TEXT + 8, chain, tid)

    def add_deferred_callchain(self, cookie: int, offsets: Sequence[int], tid: int = 10) -> None:
        """Append the user frames of `cookie`, as offsets in /opt/app."""
        addresses = [CODE_ADDRESS + offset for offset in offsets]
        body = self.pack(f"{len(offsets) + 2}Q", cookie, len(offsets), *addresses)
        self._add_sideband(CALLCHAIN_DEFERRED, body, tid, None, perfdata.USER_MODE)

    def _encode_attr(self, event: Event) -> bytes:
        attr = bytearray(super()._encode_attr(event))
        attr[108:110] = self.pack("H", self._max_stack)
        return bytes(attr)


def count_offset_stacks(path: Path) -> Counter[str]:
    """Return sample counts by stack: offsets in /opt/app, leaf first, and `...` if truncated."""
    counts = Counter()
    for stack, count in read_stacks(path).items():
        labels = [
            str(frame.offset) if frame.image == "/opt/app" else frame.image.strip("[]")
            for frame in stack.frames
        ]
        counts[" ".join(labels + ["..."] * stack.is_truncated)] += count
    return counts
