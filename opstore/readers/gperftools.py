"""Reads gperftools' binary CPU profile: records of machine words, then the text of /proc/self/maps."""

import os
import re
import struct
import time
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from opstore.convert.presymbolized import PresymbolizedLocations, create_mapped_image
from opstore.errors import FormatError
from opstore.model.frame import UNKNOWN
from opstore.model.image import Image
from opstore.model.metadata import Event
from opstore.profile.arrays import Ints, compute_run_starts, expand_ranges
from opstore.profile.block import MAX_COUNT, Block
from opstore.readers.base import Probe, Reader
from opstore.readers.input import Input
lazy from opstore.readers.return_addresses import contradicts_return_offsets
lazy from opstore.symbolize.file_identity import (
    CLOCK_TOLERANCE_NS,
    PACKAGE_DIRECTORIES,
    read_birth_time,
)

# The header is 0, the number of remaining words, the version, the period in microseconds, and 0.
_HEADER_START, _PERIOD_INDEX, _HEADER_WORDS = (0, 3, 0), 3, 5
_TRAILER = [0, 1, 0]
_MAPPING = re.compile(
    r"^([0-9a-f]{1,16})-([0-9a-f]{1,16}) ..x. ([0-9a-f]{1,16}) \S+ (\d{1,19}) *(.*)$", re.MULTILINE
)

type _Mapping = tuple[int, int, int, Image]
"""Start address, end address, file offset and image."""


def detect_reader(probe: Probe) -> Reader | None:
    """Return a reader if the input has the header of a little-endian 64-bit or 32-bit profile."""
    for word_format in "QI":
        if probe.source.prefix.startswith(struct.pack(f"<3{word_format}", *_HEADER_START)):
            return GperftoolsReader(probe.source, np.dtype(word_format))
    return None


def _find_records(words: Ints) -> tuple[Ints, int]:
    """Return the index of each record, which is a count, a depth and a stack, and the trailer's."""
    # A record's position depends on the length of the one before it.
    starts, position, view = array("q"), _HEADER_WORDS, words.data
    last_position = len(words) - len(_TRAILER)
    while position <= last_position and view[position]:
        starts.append(position)
        position += 2 + view[position + 1]
    if words[position : position + len(_TRAILER)].tolist() != _TRAILER:
        raise FormatError(
            "it is a gperftools profile with no trailer, so it lacks the memory map. "
            "The program must exit normally or call ProfilerStop()"
        )
    return np.asarray(starts), position


class GperftoolsReader(Reader):
    """Reads a CPU profile, whose addresses are symbolized from the mapped files."""

    batch_records = 50_000

    def __init__(self, source: Input, word_dtype: np.dtype[np.unsignedinteger]) -> None:
        super().__init__()
        self.metadata = self.metadata._replace(calls="stacks")
        self._source, self._word_dtype = source, word_dtype

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield one block for every `batch_records` records."""
        data, word_size = self._source.read_all(), self._word_dtype.itemsize
        words = np.frombuffer(data, self._word_dtype, len(data) // word_size)
        starts, trailer_index = _find_records(words)
        if not len(starts):
            return
        period = max(int(words[_PERIOD_INDEX]), 1) * 1000
        if (cpu_time := words[starts].sum(dtype=float) * period) >= MAX_COUNT:
            raise FormatError("its periods add up to more than the limit of 2^63")
        maps = os.fsdecode(data[(trailer_index + len(_TRAILER)) * word_size :])
        mappings = self._parse_mappings(maps)
        # The memory map was written last, so the original mtime is a time at which it was valid.
        # Any other time is only an upper bound, which dates no binary.
        if self._has_original_mtime(cpu_time) and not _has_rebuilt_binary(
            words, starts[: self.batch_records], mappings
        ):
            self.host.clock_offset = 0
        for first in range(0, len(starts), self.batch_records):
            batch = starts[first : first + self.batch_records]
            yield 0, _build_block(words, batch, period, mappings)

    def _has_original_mtime(self, cpu_time: float) -> bool:
        """gperftools creates the file when it starts, and a copy is written as soon as it exists."""
        min_age = max(cpu_time / (os.cpu_count() or 1) / 2, CLOCK_TOLERANCE_NS)
        age = self._source.modified_at - read_birth_time(self._source.descriptor)
        return bool(self._source.modified_at) and not 0 <= age < min_age

    def _parse_mappings(self, maps: str) -> list[_Mapping]:
        mappings: list[_Mapping] = []
        mapped_at = self._source.modified_at or time.time_ns()
        for start, end, offset, inode, path in _MAPPING.findall(maps):
            image = create_mapped_image(path or "//anon", "", self.metadata.id, mapped_at)
            start, end, offset = (int(text, 16) for text in (start, end, offset))
            image = image.with_mapping(inode=(int(inode), 0), extent=(offset, end - start))
            mappings.append((start, end, offset, image))
            # The profile names no host, so a mapped inode is the evidence that it is this one.
            with suppress(OSError, ValueError):
                if os.stat(path).st_ino == int(inode):
                    self.host.hostname = self._source.local_hostname
        if not mappings:
            raise FormatError("it is a gperftools profile whose memory map is missing")
        self.metadata = self.metadata._replace(program=os.path.basename(mappings[0][3].name))
        return sorted(mappings, key=lambda mapping: mapping[0])


def _has_rebuilt_binary(words: Ints, starts: Ints, mappings: list[_Mapping]) -> bool:
    """Return whether the stacks contradict a mapped file. A copy over an older file has no other sign."""
    depths = words[starts + 1].astype(np.int64)
    addresses = np.unique(words[expand_ranges(starts + 3, (depths - 1).clip(0))])
    # The unwinder may report an interrupted address again, as the first caller.
    addresses = np.setdiff1d(addresses, words[starts + 2]).tolist()
    return any(
        contradicts_return_offsets(
            image.name,
            [
                address - start + offset
                for address in addresses[
                    bisect_right(addresses, start) : bisect_right(addresses, end)
                ]
            ],
        )
        for start, end, offset, image in mappings
        if not image.name.startswith(PACKAGE_DIRECTORIES)
    )


def _build_block(words: Ints, starts: Ints, period: int, mappings: list[_Mapping]) -> Block:
    samples, depths = words[starts].astype(np.int64), words[starts + 1].astype(np.int64)
    if not depths.all():
        raise FormatError(f"the record at word {starts[depths.argmin()]} has an empty stack")
    # The unwinder may report the interrupted address again, as the first caller.
    repeats_leaf = (depths > 1) & (words[starts + 2] == words[starts + 3])
    depths -= repeats_leaf
    # A return address may be the first of the next line or function, so step into the call.
    addresses = words[expand_ranges(starts + 2 + repeats_leaf, depths)] - 1
    addresses[compute_run_starts(depths)] += 1
    distinct_addresses = np.unique(addresses)
    presymbolized = _add_locations(distinct_addresses.tolist(), mappings)
    locations = np.searchsorted(distinct_addresses, addresses)
    events = [Event("cpu", "nanoseconds")]
    return presymbolized.build_block(events, locations, depths, samples, samples * period)


def _add_locations(addresses: list[int], mappings: list[_Mapping]) -> PresymbolizedLocations:
    presymbolized = PresymbolizedLocations()
    mapping_starts = [mapping[0] for mapping in mappings]
    for address in addresses:
        start, end, offset, image = mappings[bisect_right(mapping_starts, address) - 1]
        if start <= address < end:
            presymbolized.add_mapped_location(image, address - start + offset, address, None)
        else:
            presymbolized.add_location(UNKNOWN, [])
    return presymbolized
