"""Frozen sessions: one file of a header and checksummed parts."""

import os
from zlib import crc32
lazy from collections.abc import Callable, Sequence

from opstore.errors import CorruptDataError
from opstore.model.metadata import ImageTotals, SessionMetadata
from opstore.store.file_readers import FileReader, call_with_reader
from opstore.store.session import Session, SessionChangedError, encode_header, parse_header_size
lazy from opstore.encoding.segment import Segment
lazy from opstore.store.session_data import SessionData

_INITIAL_READ_BYTES = 8192


def encode_snapshot(
    metadata: SessionMetadata, totals: ImageTotals, segments: Sequence[dict[str, bytes]]
) -> bytes:
    """Return a snapshot file. Each of `segments` maps part names to their bytes."""
    index = []
    body: list[bytes] = []
    position = 0
    for parts in segments:
        part_ranges = {}
        for name, data in parts.items():
            part_ranges[name] = (position, len(data), crc32(data))
            position += len(data)
            body.append(data)
        index.append({"parts": part_ranges})
    return b"".join([encode_header(metadata, totals, index, position), *body])


def encode_fast_snapshot(session_data: SessionData) -> bytes:
    """Return a snapshot of `session_data`, without recompressing its parts."""
    parts = [segment.parts for segment in session_data.segments]
    return encode_snapshot(session_data.build_metadata(), session_data.sum_totals(), parts)


class _SnapshotReader(FileReader):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._path = path

    def load_state(self) -> None:
        prefix = self.read_range(0, _INITIAL_READ_BYTES)
        size = parse_header_size(prefix, self._path)
        self.header = prefix[:size] if size <= len(prefix) else self.read_range(0, size)

    def read_range(self, start: int, size: int) -> bytes:
        return os.pread(self.descriptor, max(0, min(size, self.size - start)), start)


class Snapshot(Session):
    """A frozen session in a file."""

    state = "frozen"
    index_entry = {"parts": {str: (range(1 << 62),) * 3}}  # noqa: RUF012

    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self.path = path
        call_with_reader(_SnapshotReader, path, self._load_header)

    def _load_header(self, reader: _SnapshotReader) -> None:
        self.load_header(reader.header)
        self.size, self._file_id = reader.size, reader.file_id
        if self.size != (expected := len(self.header) + self.body_size):
            raise CorruptDataError(
                self.path, f"it has {self.size} bytes, and should have {expected}"
            )

    def _create_range_reader(self) -> Callable[[int, int], bytes]:
        """Return a function from an offset and a size to those bytes of the snapshot."""
        return self._read_range

    def _read_range(self, start: int, size: int) -> bytes:
        def read_if_unchanged(reader: _SnapshotReader) -> bytes:
            if reader.header != self.header:
                raise SessionChangedError(self.path)
            return reader.read_range(start, size)

        try:
            data: bytes = call_with_reader(
                _SnapshotReader, self.path, read_if_unchanged, self._file_id
            )
        except FileNotFoundError as error:
            raise SessionChangedError(self.path) from error
        return data

    def check_readable(self) -> None:
        self._read_range(0, 0)

    def open_segments(self) -> list[Segment]:
        read = self._create_range_reader()
        return [self._open_segment(read, entry["parts"]) for entry in self.read_index()]

    def _open_segment(
        self, read: Callable[[int, int], bytes], parts: dict[str, list[int]]
    ) -> Segment:
        path, body_offset = self.path, len(self.header)

        def read_part(name: str) -> bytes:
            start, size, checksum = parts[name]
            data = read(body_offset + start, size)
            if len(data) != size or crc32(data) != checksum:
                raise CorruptDataError(path, f"its {name} part fails its checksum")
            return data

        return Segment(path, parts, read_part)


class InMemorySnapshot(Snapshot):
    """A snapshot whose bytes `fetch` returns on demand, from an archive or a conversion."""

    def __init__(self, name: str, path: str, header: bytes, fetch: Callable[[], bytes]) -> None:
        Session.__init__(self, name, path, header)
        self.size = len(header) + self.body_size
        self.fetch = fetch

    @classmethod
    def from_bytes(cls, name: str, path: str, data: bytes) -> InMemorySnapshot:
        """Return the snapshot in `data`. `path` is used in error messages."""
        return cls(name, path, data[: parse_header_size(data, path)], lambda: data)

    def check_readable(self) -> None:
        pass

    def _create_range_reader(self) -> Callable[[int, int], bytes]:
        data = self.fetch()
        if len(data) != self.size or not data.startswith(self.header):
            raise CorruptDataError(self.path, f"session {self.name} does not match its header")
        return lambda start, size: data[start : start + size]
