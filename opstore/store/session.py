"""What live and frozen sessions have in common: a header with the totals, then segments."""

from struct import Struct
from zlib import crc32
lazy from collections.abc import Callable
lazy from typing import Any

from opstore.encoding.catalog import decode_metadata, decode_totals, encode_metadata
from opstore.encoding.schema import (
    dump_json,
    load_json,
    validate_json,
)
from opstore.errors import CorruptDataError, OpstoreError, translate_decode_errors
from opstore.model.metadata import ImageTotals, SessionMetadata
lazy from opstore.encoding.segment import Segment

MAGIC = b"OPSNAP\r\n"
FORMAT_VERSION = 1
# Magic, checksum of the rest of the header, version, the three sections' lengths, the body's.
PREFIX = Struct("<8sIIIIIQ")
_CHECKSUMMED_OFFSET = 12


def encode_header(
    metadata: SessionMetadata, totals: ImageTotals, index: object, body_size: int = 0
) -> bytes:
    """Return a checksummed session header."""
    sections = [
        dump_json(section) for section in (encode_metadata(metadata), totals._asdict(), index)
    ]
    decode_metadata(load_json(sections[0]))  # A header that readers reject would lose the session.
    prefix = PREFIX.pack(MAGIC, 0, FORMAT_VERSION, *map(len, sections), body_size)
    checksummed_bytes = b"".join([prefix[_CHECKSUMMED_OFFSET:], *sections])
    return MAGIC + crc32(checksummed_bytes).to_bytes(4, "little") + checksummed_bytes


def parse_header_size(prefix: bytes, path: str) -> int:
    """Return the size of the header that starts with `prefix`. Raises `CorruptDataError`."""
    if len(prefix) < PREFIX.size or not prefix.startswith(MAGIC):
        raise CorruptDataError(path, f"it does not start with a header with the magic {MAGIC!r}")
    size: int = PREFIX.size + sum(PREFIX.unpack_from(prefix)[3:6])
    return size


class SessionChangedError(OpstoreError):
    """The state of a session that was opened is no longer in its file."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path} was rewritten or removed while it was being read. Try again.")


class Session:
    """One state of a session. It holds no open file; see `opstore.store.file_readers`."""

    state = ""
    index_entry: object = dict
    """The schema of a segment's entry in the index."""
    size = 0
    """Bytes on disk."""
    find_blob: Callable[[str], str | None] | None = None
    """Finds blobs in the archive of the session, by content hash."""

    def __init__(self, name: str, path: str, header: bytes) -> None:
        self.name = name
        self.path = path
        self.load_header(header)

    def load_header(self, header: bytes) -> None:
        """Verify `header`, and decode its metadata."""
        if parse_header_size(header, self.path) != len(header):
            raise CorruptDataError(self.path, f"its header is truncated at {len(header)} bytes")
        _, checksum, version, metadata_size, totals_size, _, self.body_size = PREFIX.unpack_from(
            header
        )
        if crc32(header[_CHECKSUMMED_OFFSET:]) != checksum:
            raise CorruptDataError(self.path, "its header fails its checksum")
        if version != FORMAT_VERSION:
            raise OpstoreError(f"{self.path} has format version {version}. Upgrade opstore.")
        self.header = header
        self._totals_offset = PREFIX.size + metadata_size
        self._index_offset = self._totals_offset + totals_size
        self.metadata = self._decode_section(PREFIX.size, self._totals_offset, decode_metadata)

    def read_totals(self) -> ImageTotals:
        """Return the totals by event, image and build."""
        totals = self._decode_section(self._totals_offset, self._index_offset, decode_totals)
        if not {event.name for event in self.metadata.events}.issuperset(totals.event):
            raise CorruptDataError(self.path, "its totals are of an event that it does not list")
        return totals

    def read_index(self) -> list[dict[str, Any]]:
        """Return the validated index entry of each segment."""

        def decode_index(entries: object) -> list[dict[str, Any]]:
            return list(validate_json(entries, [self.index_entry], "index"))

        return self._decode_section(self._index_offset, len(self.header), decode_index)

    def open_segments(self) -> list[Segment]:
        """Return the segments of the state that `header` describes.

        This and the segments' reads raise `SessionChangedError` if that state is gone.
        """
        raise NotImplementedError

    def check_readable(self) -> None:
        """Raise `SessionChangedError` unless the file still has this state."""

    def _decode_section[Section](
        self, start: int, end: int, decode: Callable[[Any], Section]
    ) -> Section:
        with translate_decode_errors(self.path):
            return decode(load_json(self.header[start:end]))
