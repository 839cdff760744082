"""Perf maps: the text files in which runtimes list their generated code."""

import os
import re
from array import array

import numpy as np

from opstore.binary.address_arrays import RuntimeAddresses
from opstore.binary.demangle import demangle_name
from opstore.profile.arrays import Ints

NOT_LISTED, AMBIGUOUS = -1, -2
"""The name ids of an address that no line covers, and of one that two functions used."""
_CHUNK_BYTES = 1 << 20
_FINGERPRINT_BYTES = 4096
_LINES_PER_GROUP = 64
# A runtime that truncates its map while another descriptor writes to it leaves NUL bytes.
_MAP_LINE = re.compile(
    rb"(?mi)^(?:\xef\xbb\xbf)?[ \t\0]*+(?:0x)?([0-9a-f]{1,16}) +(?:0x)?(0?[0-9a-f]{1,15}) +(.*\S)"
)


class PerfMap:
    """An incremental index of one map. Names stay in the file, so a line takes 32 bytes."""

    def __init__(self) -> None:
        self._reset_index()

    def _reset_index(self) -> None:
        self._fields = array("Q")
        """For each line: the start address, the size, and the file offset and length of the name."""
        self._group_bounds = np.zeros((2, 0), np.uint64)
        """The lowest start and highest end address of each full group of lines."""
        self._position = self._complete_field_count = 0
        self._fingerprint: tuple[object, ...] = ()

    def __len__(self) -> int:
        return len(self._fields) // 4

    def read_new_lines(self, descriptor: int, is_growing: bool = False) -> None:
        """Index what was appended to the file since the last call, or all of it if it was rewritten.

        If it `is_growing`, a last line with no newline may be cut short, and is left out.
        """
        if self._read_fingerprint(descriptor) != self._fingerprint:
            self._reset_index()
        del self._fields[self._complete_field_count :]
        size = os.fstat(descriptor).st_size
        while chunk := os.pread(
            descriptor, min(_CHUNK_BYTES, size - self._position), self._position
        ):
            length = chunk.rfind(b"\n") + 1
            if not length and len(chunk) < _CHUNK_BYTES:
                break
            self._index_lines(chunk[:length])
            self._position += length or len(chunk)
        self._complete_field_count = len(self._fields)
        self._fingerprint = self._read_fingerprint(descriptor)
        if not is_growing:
            self._index_lines(chunk)

    def _read_fingerprint(self, descriptor: int) -> tuple[object, ...]:
        """Return the inode, and the first and last bytes of the part that has been read."""
        status, length = os.fstat(descriptor), min(self._position, _FINGERPRINT_BYTES)
        head, tail = (os.pread(descriptor, length, start) for start in (0, self._position - length))
        return status.st_dev, status.st_ino, head, tail

    def _index_lines(self, text: bytes) -> None:
        for match in _MAP_LINE.finditer(text):
            start, end = match.span(3)
            self._fields.extend(
                (int(match[1], 16), int(match[2], 16), self._position + start, end - start)
            )

    def _select_lines(self, addresses: RuntimeAddresses) -> np.ndarray:
        """Return the fields of the lines that may cover `addresses`.

        Code is mostly allocated in sequence, so the bounds of a group exclude most lines.
        """
        lines = np.frombuffer(self._fields, np.uint64).reshape(-1, 4)
        grouped_count = self._complete_field_count // 4 // _LINES_PER_GROUP * _LINES_PER_GROUP
        groups = lines[:grouped_count].reshape(-1, _LINES_PER_GROUP, 4)
        new_groups = groups[self._group_bounds.shape[1] :]
        starts, sizes = new_groups[..., 0], new_groups[..., 1]
        new_bounds = [starts.min(axis=1), (starts + sizes).max(axis=1)]
        self._group_bounds = np.concatenate([self._group_bounds, new_bounds], axis=1)
        start_indexes, end_indexes = np.searchsorted(addresses, self._group_bounds)
        selected_lines = groups[end_indexes > start_indexes].reshape(-1, 4)
        return np.concatenate([selected_lines, lines[grouped_count:]])

    def lookup_addresses(
        self, descriptor: int, addresses: RuntimeAddresses
    ) -> tuple[list[str], Ints]:
        """Return names, and the index among them of each of the ascending `addresses`.

        A map has no timestamps, so an address that two names cover is `AMBIGUOUS`.
        """
        lines = self._select_lines(addresses)
        start_indexes = np.searchsorted(addresses, lines[:, 0])
        end_indexes = np.searchsorted(addresses, lines[:, 0] + lines[:, 1])
        rows = np.flatnonzero(end_indexes > start_indexes)
        id_by_name: dict[bytes, int] = {}
        name_ids = np.full(len(addresses), NOT_LISTED, np.int64)
        for start, end, (offset, length) in zip(
            start_indexes[rows].tolist(),
            end_indexes[rows].tolist(),
            lines[rows, 2:].tolist(),
            strict=True,
        ):
            name_id = id_by_name.setdefault(os.pread(descriptor, length, offset), len(id_by_name))
            covered = name_ids[start:end]
            covered[:] = np.where(
                (covered == NOT_LISTED) | (covered == name_id), name_id, AMBIGUOUS
            )
        names = [name.replace(b"\0", b"").decode(errors="surrogateescape") for name in id_by_name]
        return list(map(demangle_name, names)), name_ids
