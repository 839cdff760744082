"""Changing a live session. Each change is one transaction; the caller holds the session's lock."""

import errno
import os
from contextlib import suppress
from typing import Any
lazy from collections.abc import Collection, Sequence

import lmdb

from opstore.model.metadata import ImageTotals, SessionMetadata
from opstore.store.btree import BTree
from opstore.store.file_readers import FILE_LOCK, close_retained_reader
from opstore.store.live import (
    COUNTS_KEY,
    DATA_FILE,
    HEADER_KEY,
    LiveSession,
    add_checksum,
    build_part_key,
    convert_lmdb_error,
    open_environment,
    verify_pages,
)
from opstore.store.live_segment import assign_key_ids
from opstore.store.session import encode_header
from opstore.store.session_data import SessionData
lazy from opstore.encoding.encode import EncodedSegment

_SPARE_BYTES = 1 << 20


def build_index_entry(segment_id: int, segment: EncodedSegment) -> dict[str, Any]:
    """Return the entry of `segment` in a live session's index. Stored ids start at 1."""
    return {"id": segment_id, "weight": segment.estimated_row_count, "parts": list(segment.parts)}


class LiveWriter:
    """Commits changes to one live session. It holds no descriptor between commits."""

    def __init__(
        self, path: str, metadata: SessionMetadata, totals: ImageTotals, index: list[dict[str, Any]]
    ) -> None:
        self.path = path
        self.metadata = metadata
        self.totals = totals
        self.index = index
        self._committed_header = b""
        self._verified_version: tuple[int, ...] = ()

    @classmethod
    def open(cls, path: str) -> LiveWriter:
        """Return a writer for the existing live session at `path`."""
        session = LiveSession("", path)
        return cls(path, session.metadata, session.read_totals(), session.read_index())

    @classmethod
    def create(cls, path: str, session_data: SessionData) -> LiveWriter:
        """Create a live session at `path` with `session_data`, and return its writer."""
        os.mkdir(path, 0o700)
        # LMDB maps its lock file, and a page of that which a full disk cannot back is a SIGBUS.
        lock_descriptor = os.open(os.path.join(path, "lock.mdb"), os.O_CREAT | os.O_WRONLY, 0o600)
        try:
            os.posix_fallocate(lock_descriptor, 0, 16384)
        finally:
            os.close(lock_descriptor)
        try:
            open_environment(path, _SPARE_BYTES).close()
        except lmdb.Error as error:
            raise _convert_write_error(path, error) from error
        writer = cls(path, session_data.build_metadata(), session_data.sum_totals(), [])
        writer._verified_version = writer._read_file_version()
        writer.commit_segments(session_data.segments)
        return writer

    def append_data(self, session_data: SessionData) -> None:
        """Add the segments, totals and metadata of `session_data` in one transaction."""
        self.metadata, self.totals = session_data.add_to_header(self.metadata, self.totals)
        self.commit_segments(session_data.segments)

    def commit_segments(
        self, added: Sequence[EncodedSegment] = (), removed: Collection[int] = ()
    ) -> None:
        """Commit the current header, with the segments `added`, and without the ids `removed`."""
        event_ids, image_ids = assign_key_ids(self.totals)
        next_id = max((entry["id"] for entry in self.index), default=0) + 1
        index = [entry for entry in self.index if entry["id"] not in removed]
        entries: dict[bytes, bytes] = {}
        for segment_id, segment in enumerate(added, next_id):
            index.append(build_index_entry(segment_id, segment))
            entries |= {
                build_part_key(segment_id, name): data for name, data in segment.parts.items()
            }
            for serial, address_range in enumerate(segment.address_ranges):
                ids = event_ids[address_range.event], image_ids[address_range.image]
                entries[
                    COUNTS_KEY.pack(b"c", *ids, address_range.first_offset, serial, segment_id)
                ] = address_range.data
        entries[HEADER_KEY] = encode_header(self.metadata, self.totals, index)
        self._check_pages()
        self._write_entries(
            sorted((key, add_checksum(key, data)) for key, data in entries.items()), removed
        )
        self.index, self._committed_header = index, entries[HEADER_KEY]

    def close(self) -> None:
        """Commit the last header again, so that both LMDB meta pages have the same state."""
        # If the newer meta page is corrupt, LMDB silently reads the older one.
        # The change itself is already durable, so a full disk here must not report it as failed.
        if self._committed_header:
            with suppress(OSError):
                self._check_pages()
                self._write_entries(
                    [(HEADER_KEY, add_checksum(HEADER_KEY, self._committed_header))], ()
                )
        self._committed_header = b""

    def _read_file_version(self) -> tuple[int, ...]:
        status = os.stat(os.path.join(self.path, DATA_FILE))
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _check_pages(self) -> None:
        """Verify all pages, unless only this writer changed the file since they were verified.

        LMDB does not validate the pages that a write visits.
        """
        if (version := self._read_file_version()) != self._verified_version:
            with open(os.path.join(self.path, DATA_FILE), "rb", buffering=0) as file:
                BTree(file.fileno(), self.path)
            verify_pages(self.path)
            self._verified_version = version

    def _write_entries(self, entries: list[tuple[bytes, bytes]], removed: Collection[int]) -> None:
        status = os.stat(data_path := os.path.join(self.path, DATA_FILE))
        capacity = status.st_size + sum(len(value) + 4096 for _, value in entries) + _SPARE_BYTES
        with FILE_LOCK:
            close_retained_reader((status.st_dev, status.st_ino))
            while True:
                try:
                    with open_environment(self.path, capacity) as environment:
                        _run_transaction(environment, data_path, entries, removed)
                    self._verified_version = self._read_file_version()
                    return
                except lmdb.MapFullError:
                    capacity *= 2
                except lmdb.Error as error:
                    raise _convert_write_error(self.path, error) from error


def _run_transaction(
    environment: Any, data_path: str, entries: list[tuple[bytes, bytes]], removed: Collection[int]
) -> None:
    # A reader that died would otherwise pin old pages for ever.
    environment.reader_check()
    page_size = environment.stat()["psize"]
    try:
        # LMDB may leave its last pages unwritten, and readers check the file's length.
        os.truncate(data_path, environment.info()["map_size"])
        with environment.begin(write=True) as transaction:
            _delete_segments(transaction, removed)
            transaction.cursor().putmulti(entries)
    finally:
        os.truncate(data_path, (environment.info()["last_pgno"] + 1) * page_size)


def _delete_segments(transaction: Any, removed: Collection[int]) -> None:
    for key in list(transaction.cursor().iternext(values=False)) if removed else ():
        segment_id = key[-4:] if key.startswith(b"c") else key[1:5]
        if key != HEADER_KEY and int.from_bytes(segment_id, "big") in removed:
            transaction.delete(key)


def _convert_write_error(path: str, error: Exception) -> OSError:
    """Return the `OSError` for `error`. LMDB reports a short write on a full disk as EIO."""
    file_system_status = os.statvfs(path)
    if (
        isinstance(error, lmdb.DiskError)
        or file_system_status.f_bavail * file_system_status.f_frsize < _SPARE_BYTES
    ):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
    return convert_lmdb_error(path, error)
