"""Vectorized splitting of a buffer into perf records."""

import struct
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opstore.perf.abi import Record
from opstore.profile.arrays import Addresses, Ints, expand_ranges

MAX_RECORD_TYPE = 0xFFFF
_MAX_SCALAR_STEPS = 256
_LARGE_RECORD_BYTES = 1024
_SMALL_SAMPLE_COST = 4
_SAMPLE = Record.SAMPLE.value
_AUXTRACE, _TRACING_DATA = Record.AUXTRACE.value, Record.HEADER_TRACING_DATA.value
_SPLITTABLE_TYPES = frozenset(range(1, 128)) - {_AUXTRACE, _TRACING_DATA}


@dataclass
class Records:
    """Complete records in a buffer. Positions and sizes are in 8-byte words."""

    data: memoryview
    order: str
    starts: Ints
    reread: Callable[[], memoryview] | None = None
    """Rereads `data`, if its source is seekable."""

    def __post_init__(self) -> None:
        self.words: Addresses = np.frombuffer(self.data, f"{self.order}u8", len(self.data) // 8)
        layout = [(name, self.order + type_code) for name, type_code in _HEADER_FIELDS]
        headers = self.words.take(self.starts).view(layout)
        self.types: Ints = headers["type"].astype(np.int32)
        self.misc: Ints = headers["misc"]
        self.sizes: Ints = headers["size"] >> 3

    def read_u32_pairs(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return the first and the second 32-bit field of the words at `positions`."""
        pairs = self.words.take(positions, mode="clip").view(f"{self.order}u4")
        return pairs[0::2].astype(np.uint32), pairs[1::2].astype(np.uint32)

    def get_record_bytes(self, row: int) -> bytes:
        """Return a copy of record `row`, including its header."""
        start = int(self.starts[row])
        return bytes(self.data[8 * start : 8 * (start + int(self.sizes[row]))])


_HEADER_FIELDS = (("type", "u4"), ("misc", "u2"), ("size", "u2"))


def split_records(data: memoryview, byte_order: str) -> tuple[Records, int]:
    """Return the leading records of `data`, and their total size in bytes.

    Splitting stops at the first record that is truncated, unaligned, invalid or followed by a
    payload.

    Records form a linked list, since each header has the record's size. To avoid a Python loop over
    it, every word with a valid type and an aligned, non-zero size is a candidate header. Candidates
    form a run while each ends where the next starts. The loop follows the list from offset 0 one
    run at a time, so payload words that resemble headers are skipped: a candidate is accepted only
    if it is reachable from the first record.
    """
    if (result := _split_large_records(data, byte_order)) is not None:
        return result
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    invalid_bits = np.frombuffer(struct.pack(f"{byte_order}IHH", 0xFFFFFF80, 0, 7), np.uint64)[0]
    size_bits = np.frombuffer(struct.pack(f"{byte_order}IHH", 0, 0, 0xFFFF), np.uint64)[0]
    is_candidate = (words & invalid_bits) == 0
    is_candidate &= (words & size_bits) != 0
    starts = np.flatnonzero(is_candidate)
    fields = words.take(starts).view(
        [(name, byte_order + type_code) for name, type_code in _HEADER_FIELDS]
    )
    ends = starts + (fields["size"] >> 3)
    record_types = fields["type"].astype(np.int32)
    is_splittable = (
        (ends <= len(words))
        & (record_types != 0)
        & (record_types != _AUXTRACE)
        & (record_types != _TRACING_DATA)
    )
    if not is_splittable.all():
        starts, ends = starts[is_splittable], ends[is_splittable]
    discontinuities = np.flatnonzero(ends[:-1] != starts[1:])
    for _ in range(2):
        if len(discontinuities) > _MAX_SCALAR_STEPS:
            # Stack dumps contain many false candidates, few of which have a predecessor.
            is_successor = np.zeros(len(words) + 1, bool)
            is_successor[ends] = is_successor[0] = True
            has_predecessor = is_successor[starts]
            starts, ends = starts[has_predecessor], ends[has_predecessor]
            discontinuities = np.flatnonzero(ends[:-1] != starts[1:])

    run_lasts = [*discontinuities.tolist(), len(starts) - 1]
    run_firsts, run_lengths, position = [], [], 0
    while (first_index := int(starts.searchsorted(position))) < len(starts) and starts[
        first_index
    ] == position:
        last_index = run_lasts[bisect_left(run_lasts, first_index)]
        run_firsts.append(first_index)
        run_lengths.append(last_index + 1 - first_index)
        position = int(ends[last_index])
    if sum(run_lengths) < len(starts):
        starts = starts[
            expand_ranges(np.array(run_firsts, np.int64), np.array(run_lengths, np.int64))
        ]
    return Records(data[: 8 * position], byte_order, starts), 8 * position


def _split_large_records(data: memoryview, byte_order: str) -> tuple[Records, int] | None:
    """Split records one by one, which is faster for stack dumps. None if they are small."""
    read_header, position, end = struct.Struct(f"{byte_order}I2xH").unpack_from, 0, len(data)
    starts: list[int] = []
    small_record_cost = 0
    while position + 8 <= end:
        type_code, size = read_header(data, position)
        if type_code not in _SPLITTABLE_TYPES or size % 8 or not 8 <= size <= end - position:
            break
        if size < _LARGE_RECORD_BYTES:
            # Small samples show the file's layout sooner than a run of sideband records does.
            small_record_cost += _SMALL_SAMPLE_COST if type_code == _SAMPLE else 1
            if small_record_cost > _MAX_SCALAR_STEPS + position // _LARGE_RECORD_BYTES:
                return None
        starts.append(position >> 3)
        position += size
    return Records(data[:position], byte_order, np.array(starts, np.int64)), position
