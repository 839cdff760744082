"""Reading a live session: an LMDB B-tree in which each value is checksummed with its key.

Keys are big-endian:
    h                                        the header: totals, and the manifest of segments
    p, segment, name                         a part
    c, event, image, offset, serial, segment the counts of a range of offsets
"""

import errno
import os
from functools import partial
from struct import Struct
from zlib import crc32
lazy from collections.abc import Callable
lazy from typing import Any

import lmdb
lazy from lmdb.verify import VerifyError, verify

from opstore.errors import CorruptDataError
from opstore.store.btree import BTree
from opstore.store.file_readers import FileReader, call_with_reader
from opstore.store.session import Session, SessionChangedError
lazy from opstore.encoding.segment import Segment
lazy from opstore.store.live_segment import LiveSegment

DATA_FILE = "data.mdb"
HEADER_KEY = b"h"
PART_KEY = Struct(">cI")
COUNTS_KEY = Struct(">cHIQII")


def add_checksum(key: bytes, value: bytes) -> bytes:
    """Return `value` prefixed with the CRC-32 of `key` and `value`."""
    return crc32(value, crc32(key)).to_bytes(4, "little") + value


def build_part_key(segment_id: int, name: str) -> bytes:
    """Return the LMDB key of the part `name` of a segment."""
    return PART_KEY.pack(b"p", segment_id) + name.encode()


def open_environment(path: str, map_size: int) -> Any:
    """Open the LMDB environment in the directory `path`, in the file format that `BTree` reads."""
    return lmdb.open(
        os.fsencode(path),
        map_size=map_size,
        create=False,
        mode=0o600,
        readahead=False,
        lib_version=0,
    )


def convert_lmdb_error(path: str, error: Exception) -> OSError:
    """Return the system error behind `error`, which the binding reports only as text."""
    codes = (code for code in errno.errorcode if str(error).endswith(os.strerror(code)))
    if code := next(codes, None):
        return OSError(code, os.strerror(code), path)
    return OSError(errno.EIO, str(error), path)


def verify_pages(path: str) -> None:
    """Check every page and the free list of the session at `path`, or raise `CorruptDataError`."""
    data_path = os.path.join(path, DATA_FILE)
    try:
        problems = verify(data_path)  # type: ignore[no-untyped-call]
    except VerifyError as error:
        raise CorruptDataError(path, error) from error
    if problems:
        raise CorruptDataError(path, problems[0])


class _LiveReader(FileReader):
    """One committed state. An LMDB read transaction keeps writers from reusing its pages."""

    def __init__(self, path: str) -> None:
        self._path, self._data_path = path, os.path.join(path, DATA_FILE)
        super().__init__(self._data_path)
        self._environment: Any = None
        self._transaction: Any = None

    def load_state(self) -> None:
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        # This checks the meta pages, which are all that LMDB reads for a read transaction.
        self._tree = BTree(self.descriptor, self._path)
        if os.access(self._data_path, os.W_OK) and os.access(self._path, os.W_OK):
            self._begin_transaction()
            if os.stat(self._data_path).st_ino != self.file_id[1]:
                raise SessionChangedError(self._path)
            self._tree = BTree(self.descriptor, self._path)
        self.header = self.read_value(HEADER_KEY)

    def _begin_transaction(self) -> None:
        while self._transaction is None:
            try:
                self._environment = open_environment(self._path, self._tree.used_size)
                self._transaction = self._environment.begin()
            except lmdb.MapResizedError:
                self._close_environment()
                self._tree = BTree(self.descriptor, self._path)
            except lmdb.Error as error:
                raise convert_lmdb_error(self._path, error) from error

    def _close_environment(self) -> None:
        if self._transaction is not None:
            self._transaction.abort()
        if self._environment is not None:
            self._environment.close()
        self._environment = self._transaction = None

    def close(self) -> None:
        self._close_environment()
        super().close()

    def read_value(self, key: bytes) -> bytes:
        return self._verify_checksum(key, self._tree.get_value(key))

    def scan_prefix(self, prefix: bytes) -> list[tuple[bytes, bytes]]:
        entries: list[tuple[bytes, bytes]] = []
        for key, value in self._tree.scan_range(prefix, prefix + b"\xff" * COUNTS_KEY.size):
            if entries and key <= entries[-1][0]:
                raise CorruptDataError(self._path, f"key {key.hex()} is out of order")
            entries.append((key, self._verify_checksum(key, value)))
        return entries

    def _verify_checksum(self, key: bytes, value: bytes | None) -> bytes:
        if value is None:
            raise CorruptDataError(self._path, f"the entry with key {key.hex()} is missing")
        data = value[4:]
        if crc32(data, crc32(key)).to_bytes(4, "little") != value[:4]:
            raise CorruptDataError(self._path, f"the entry with key {key.hex()} fails its checksum")
        return data


class LiveSession(Session):
    """The state of a live session at the time it was opened. Later appends are not part of it."""

    state = "live"
    index_entry = {"id": range(1 << 32), "weight": int, "parts": [str]}  # noqa: RUF012

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, path
        call_with_reader(_LiveReader, path, self._load_header)

    def _load_header(self, reader: _LiveReader) -> None:
        self.load_header(reader.header)
        self.size, self._file_id = reader.size, reader.file_id
        self._session_id = self.metadata.id
        self._compatible_header = reader.header

    def _call_with_reader(self, operation: Callable[[_LiveReader], object]) -> Any:
        def read_if_compatible(reader: _LiveReader) -> object:
            if reader.header != self._compatible_header:
                # A segment never changes and its id is never reused, so appends are harmless.
                current = Session(self.name, self.path, reader.header)
                entries = {entry.get("id"): entry for entry in current.read_index()}
                if current.metadata.id != self._session_id or any(
                    entries.get(entry["id"]) != entry for entry in self.read_index()
                ):
                    raise SessionChangedError(self.path)
                self._compatible_header = reader.header
            return operation(reader)

        try:
            return call_with_reader(_LiveReader, self.path, read_if_compatible, self._file_id)
        except FileNotFoundError as error:
            raise SessionChangedError(self.path) from error

    def check_readable(self) -> None:
        self._call_with_reader(lambda reader: None)

    def check_pages(self) -> None:
        """Verify the structure of the entire file. A concurrent writer is allowed."""

        def verify_stable_state(reader: _LiveReader) -> None:
            while True:
                transaction_id = BTree(reader.descriptor, self.path).transaction_id
                try:
                    return verify_pages(self.path)
                except CorruptDataError:
                    # The verifier takes the file's size first, which a commit may then exceed.
                    if BTree(reader.descriptor, self.path).transaction_id == transaction_id:
                        raise

        self._call_with_reader(verify_stable_state)

    def read_value(self, key: bytes) -> bytes:
        """Return the verified value of `key`. Raises `CorruptDataError` if it is missing."""
        data: bytes = self._call_with_reader(lambda reader: reader.read_value(key))
        return data

    def scan_prefix(self, prefix: bytes) -> list[tuple[bytes, bytes]]:
        """Return the verified entries whose keys start with `prefix`, in key order."""
        entries: list[tuple[bytes, bytes]] = self._call_with_reader(
            lambda reader: reader.scan_prefix(prefix)
        )
        return entries

    def open_segments(self) -> list[Segment]:
        return [
            LiveSegment(self, entry, partial(self._read_part, entry["id"]), self.scan_prefix)
            for entry in self.read_index()
        ]

    def _read_part(self, segment_id: int, name: str) -> bytes:
        return self.read_value(build_part_key(segment_id, name))
