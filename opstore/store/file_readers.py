"""The lifetime of open session files. A `Session` itself holds no descriptor.

Each read opens the file and closes it again. Inside a `ReadScope`, a few readers stay open, so
that a report sees one state of a session even if another process compacts or replaces it.
"""

import os
from threading import RLock
lazy import atexit
lazy from collections.abc import Callable
lazy from typing import Any

FileId = tuple[int, int]

MAX_RETAINED_READERS = 8
FILE_LOCK = RLock()
"""Held while a session's file is in use: LMDB allows one environment per file in a process."""


class FileReader:
    """An open file. Subclasses read one state of a session from it."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(self.descriptor)
        self.file_id: FileId = status.st_dev, status.st_ino
        self.size = status.st_size
        self.modified_at = status.st_mtime_ns

    def load_state(self) -> None:
        """Read the session's current header. After an error, the caller still has to `close`."""
        raise NotImplementedError

    def close(self) -> None:
        """Close the descriptor."""
        os.close(self.descriptor)


_retained_readers: dict[FileId, FileReader] = {}
_close_callbacks: list[Callable[[], None]] = []


class ReadScope:
    """Keeps the readers of the most recently modified sessions open until the block ends."""

    depth = 0

    def __enter__(self) -> None:
        with FILE_LOCK:
            ReadScope.depth += 1

    def __exit__(self, *exception_info: object) -> None:
        with FILE_LOCK:
            ReadScope.depth -= 1
            if not ReadScope.depth:
                for file_id in list(_retained_readers):
                    close_retained_reader(file_id)
                _run_close_callbacks()


def close_at_scope_exit(close: Callable[[], None]) -> None:
    """Call `close` when the outermost `ReadScope` next ends, or else when the process exits."""
    with FILE_LOCK:
        atexit.unregister(_run_close_callbacks)
        atexit.register(_run_close_callbacks)
        _close_callbacks.append(close)


def _run_close_callbacks() -> None:
    while _close_callbacks:
        _close_callbacks.pop()()


def close_retained_reader(file_id: FileId) -> None:
    """Close the reader of `file_id`, if one is open. The caller holds `FILE_LOCK`."""
    if reader := _retained_readers.pop(file_id, None):
        reader.close()


def call_with_reader(
    reader_class: type[FileReader],
    path: str,
    operation: Callable[[Any], object],
    file_id: FileId | None = None,
) -> Any:
    """Return `operation(reader)`, with the retained reader of `file_id` or a new one of `path`."""
    with FILE_LOCK:
        if file_id and isinstance(retained := _retained_readers.get(file_id), reader_class):
            return operation(retained)
        reader = reader_class(path)
        try:
            close_retained_reader(reader.file_id)
            reader.load_state()
            result = operation(reader)
        except BaseException:
            reader.close()
            raise
        if not ReadScope.depth:
            reader.close()
            return result
        if len(_retained_readers) >= MAX_RETAINED_READERS:
            oldest = min(_retained_readers.values(), key=lambda other: other.modified_at)
            close_retained_reader(oldest.file_id)
        _retained_readers[reader.file_id] = reader
        return result
