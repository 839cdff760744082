"""The journal of a live session: checksummed frames that a recorder appends between commits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from struct import Struct
from zlib import crc32
lazy from typing import Any

from opstore.encoding.schema import dump_json, load_json
from opstore.errors import FormatError
from opstore.store.live import DATA_FILE
lazy from opstore.store.files import sync_directory

type JournalFrame = tuple[Any, bytes]
"""A JSON value and a binary payload."""

JOURNAL_FILE = "journal"
_MAGIC = b"OPJRNL\r\n"
# Magic and checksum, which covers the rest of the frame.
_PREFIX = Struct("<8sI")
_SIZES = Struct("<II")


def has_journal(session_path: str) -> bool:
    """Return whether the live session at `session_path` has a journal that is not empty."""
    try:
        return os.stat(f"{session_path}/{JOURNAL_FILE}").st_size > 0
    except FileNotFoundError:
        return False


def read_journal(session_path: str) -> Iterator[JournalFrame]:
    """Read the journal now, and return an iterator of its frames. A torn last frame is omitted.

    The iterator raises `FormatError` at an invalid frame that a valid one follows.
    """
    try:
        with open(f"{session_path}/{JOURNAL_FILE}", "rb") as file:
            return _iter_frames(file.read())
    except FileNotFoundError:
        return iter(())


def _iter_frames(data: bytes) -> Iterator[JournalFrame]:
    position = 0
    while sections := _locate_sections(data, position):
        text_start, payload_start, position = sections
        yield load_json(data[text_start:payload_start]), data[payload_start:position]
    candidate = position
    while (candidate := data.find(_MAGIC, candidate + 1)) >= 0:
        if _locate_sections(data, candidate):
            raise FormatError(
                f"the frame at byte {position} fails its checksum. "
                "Remove the file to use the samples that were committed."
            )


def _locate_sections(data: bytes, position: int) -> tuple[int, int, int] | None:
    """Return the starts of a valid frame's JSON and payload, and its end. Otherwise None."""
    sizes_start = position + _PREFIX.size
    if (text_start := sizes_start + _SIZES.size) > len(data):
        return None
    text_size, payload_size = _SIZES.unpack_from(data, sizes_start)
    end = text_start + text_size + payload_size
    checksum = crc32(memoryview(data)[sizes_start:end])
    if end > len(data) or _PREFIX.unpack_from(data, position) != (_MAGIC, checksum):
        return None
    return text_start, text_start + text_size, end


@contextmanager
def _preserve_added_time(session_path: str) -> Iterator[None]:
    status = os.stat(session_path)
    yield
    with suppress(PermissionError):
        os.utime(session_path, ns=(status.st_atime_ns, status.st_mtime_ns))


def remove_journal(session_path: str) -> None:
    """Remove the journal, if there is one. The caller holds the session's lock."""
    with suppress(FileNotFoundError), _preserve_added_time(session_path):
        os.unlink(f"{session_path}/{JOURNAL_FILE}")


class JournalWriter:
    """Creates the journal of a live session, with the owner and mode of its data file."""

    def __init__(self, session_path: str) -> None:
        self.session_path = session_path
        status = os.stat(f"{session_path}/{DATA_FILE}")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | os.O_DSYNC
        with _preserve_added_time(session_path):
            self._descriptor = os.open(f"{session_path}/{JOURNAL_FILE}", flags, 0o600)
        with suppress(PermissionError):
            os.fchown(self._descriptor, status.st_uid, status.st_gid)
            os.fchmod(self._descriptor, status.st_mode & 0o666)
        sync_directory(session_path)

    def append_frames(self, frames: list[JournalFrame]) -> None:
        """Append `frames` durably, in one write unless the disk is full."""
        chunks = []
        for value, payload in frames:
            text = dump_json(value)
            head = _SIZES.pack(len(text), len(payload)) + text
            chunks += [_PREFIX.pack(_MAGIC, crc32(payload, crc32(head))), head, payload]
        data = b"".join(chunks)
        while data:
            data = data[os.write(self._descriptor, data) :]

    def truncate_frames(self) -> None:
        """Discard all frames, once their samples are committed."""
        os.ftruncate(self._descriptor, 0)

    def close(self) -> None:
        os.close(self._descriptor)
