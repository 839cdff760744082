"""The THREAD_MAP and CPU_MAP records, which say what perf recorded."""

import struct

_THREAD_ENTRY_SIZE = 24
_CPU_LIST, _CPU_MASK, _CPU_RANGE = range(3)
_ANY_CPU = 0xFFFF


def parse_thread_map(data: bytes, byte_order: str) -> list[int]:
    """Return the tids in a THREAD_MAP record. -1 stands for every thread."""
    offsets = range(16, len(data) - _THREAD_ENTRY_SIZE + 1, _THREAD_ENTRY_SIZE)
    return [struct.unpack_from(f"{byte_order}q", data, offset)[0] for offset in offsets]


def count_mapped_cpus(data: bytes, byte_order: str) -> int | None:
    """Return the number of CPUs in a CPU_MAP record, or None if it allows any CPU or is unknown."""
    map_type, count, first, last = struct.unpack_from(f"{byte_order}8x4H", data.ljust(16, b"\0"))
    if map_type == _CPU_LIST:
        return None if first == _ANY_CPU else count
    if map_type == _CPU_MASK:  # `first` is the size of a word. The padding is zero.
        return int.from_bytes(data[14:]).bit_count()
    return last - first + 1 if map_type == _CPU_RANGE and not data[10] else None
