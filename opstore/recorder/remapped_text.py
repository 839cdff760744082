"""Recognizes a binary's text that a process has copied to anonymous memory, to get huge pages."""

import os
from collections.abc import Callable
from contextlib import suppress

from opstore.binary.elf import MALFORMED, Elf
from opstore.binary.elf_headers import PT_LOAD
from opstore.convert.image_names import is_anonymous
from opstore.perf.sideband import MmapRecord
from opstore.recorder.procfs import read_mappings

_HUGE_PAGE_SIZE = 2 << 20
_CHUNK_SIZE = 1 << 20


def may_be_remapped_text(mapping: MmapRecord) -> bool:
    """Return whether `mapping` is anonymous and starts at a huge page, as little JIT code does."""
    is_aligned = mapping.start % _HUGE_PAGE_SIZE == 0 and mapping.size >= _HUGE_PAGE_SIZE
    return is_aligned and (not mapping.path or is_anonymous(mapping.path))


def find_text_source(
    mapping: MmapRecord, open_file: Callable[[MmapRecord], int | None]
) -> MmapRecord | None:
    """Return `mapping` as a mapping of the file whose text it now equals, or None.

    The candidates are the files mapped just below and above it. `open_file` returns a new descriptor.
    """
    file_mappings = [
        other
        for other in read_mappings(mapping.pid, executable_only=False)
        if other.path.startswith("/") and not is_anonymous(other.path)
    ]
    below = [other for other in file_mappings if other.start < mapping.start]
    for neighbor in file_mappings[max(len(below) - 1, 0) : len(below) + 1]:
        if (descriptor := open_file(neighbor)) is None:
            continue
        with suppress(OSError, *MALFORMED), Elf(descriptor, neighbor.path) as elf:
            for bias in _list_load_biases(elf, neighbor):
                if (offset := _match_text(elf, mapping, bias)) is not None:
                    return mapping._replace(offset=offset, path=neighbor.path, inode=neighbor.inode)
    return None


def _list_load_biases(elf: Elf, mapping: MmapRecord) -> set[int]:
    """Return each possible runtime minus link-time address: segments can share a page of the file."""
    return {
        mapping.start - (segment.p_vaddr + mapping.offset - segment.p_offset)
        for segment in elf.program_headers
        if segment.p_type == PT_LOAD
        and segment.p_offset < mapping.offset + mapping.size
        and mapping.offset < segment.p_offset + segment.p_filesz
    }


def _match_text(elf: Elf, mapping: MmapRecord, bias: int) -> int | None:
    """Return the file offset of `mapping` if its bytes are those of an executable segment."""
    for offset, size, address in elf.list_load_segments(executable_only=True):
        start = address + bias
        first, last = max(start, mapping.start), min(start + size, mapping.start + mapping.size)
        # What lies outside the segment can only be padding to whole huge pages.
        padding_size = max(first - mapping.start, mapping.start + mapping.size - last)
        mapping_offset = offset + mapping.start - start
        if (
            first < last
            and padding_size < _HUGE_PAGE_SIZE
            and mapping_offset >= 0
            and _has_same_bytes(elf, offset + first - start, mapping.pid, first, last - first)
        ):
            return mapping_offset
    return None


def _has_same_bytes(elf: Elf, offset: int, pid: int, address: int, size: int) -> bool:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for position in range(0, size, _CHUNK_SIZE):
            count = min(size - position, _CHUNK_SIZE)
            actual = os.pread(memory.fileno(), count, address + position)
            if len(actual) < count or actual != elf.read(offset + position, count):
                return False
    return True
