"""Blobs: binaries, debug files and sources, stored under the SHA-256 of their content."""

import fcntl
import os
import resource
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import BinaryIO
lazy import hashlib
lazy from concurrent.futures import Future, ThreadPoolExecutor

from opstore.errors import FormatError
lazy from opstore.store.files import sync_directory, sync_file_system
lazy from opstore.store.writer import StoreWriter

_FICLONE = 0x40049409
_MAX_PENDING_COPIES = 64
_MAX_INDIVIDUAL_SYNCS = 100
_MAX_INLINE_BYTES = 1 << 17


def _wait_for_path(staged: Future[str | None] | str | None) -> str | None:
    return staged.result() if isinstance(staged, Future) else staged


class BlobWriter:
    """Stages blobs in background threads. They enter the store only at `commit_blobs`."""

    def __init__(self, writer: StoreWriter) -> None:
        self._writer = writer
        self._staged: dict[str, Future[str | None] | str | None] = {}
        self._executor = ThreadPoolExecutor(2)
        open_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._copy_slots = threading.Semaphore(min(_MAX_PENDING_COPIES, open_file_limit // 16))

    def find_blob(self, content_hash: str) -> str | None:
        """Return the path of a staged or stored blob, waiting for its copy if necessary."""
        if content_hash in self._staged:
            return _wait_for_path(self._staged[content_hash])
        return self._writer.store.find_blob(content_hash)

    def _has_blob(self, content_hash: str) -> bool:
        return content_hash in self._staged or bool(self._writer.store.find_blob(content_hash))

    def add_file(self, content_hash: str, descriptor: int, hashed_status: os.stat_result) -> None:
        """Stage the open file `descriptor`, unless it has changed since `hashed_status`."""

        def copy_file(source: int, target: BinaryIO) -> bool:
            try:
                fcntl.ioctl(target, _FICLONE, source)
            except OSError:  # Only some file systems can share blocks.
                position = 0
                while position < hashed_status.st_size and (
                    size := os.sendfile(target.fileno(), source, position, 1 << 30)
                ):
                    position += size
            current_status = os.fstat(source)
            return (current_status.st_size, current_status.st_mtime_ns) == (
                hashed_status.st_size,
                hashed_status.st_mtime_ns,
            )

        def release_source(_: object) -> None:
            os.close(source)
            self._copy_slots.release()

        if self._has_blob(content_hash):
            return
        if hashed_status.st_size <= _MAX_INLINE_BYTES and len(self._staged) > _MAX_INDIVIDUAL_SYNCS:
            # With no fsync to wait for, the copy takes less time than a switch of threads.
            with suppress(OSError):  # The thread tries again, and `commit_blobs` raises its error.
                self._staged[content_hash] = self._stage_blob(partial(copy_file, descriptor))
                return
        self._copy_slots.acquire()
        source = os.dup(descriptor)
        staged = self._executor.submit(self._stage_blob, partial(copy_file, source))
        self._staged[content_hash] = staged
        staged.add_done_callback(release_source)

    def add_chunks(self, content_hash: str, chunks: Iterable[bytes]) -> None:
        """Stage `chunks`. Raises `FormatError` unless their SHA-256 is `content_hash`."""

        def write_chunks(target: BinaryIO) -> bool:
            digest = hashlib.sha256()
            for chunk in chunks:
                digest.update(chunk)
                target.write(chunk)
            return digest.hexdigest() == content_hash

        if not self._has_blob(content_hash):
            if not (path := self._stage_blob(write_chunks)):
                raise FormatError(f"the file {content_hash} does not match its hash")
            self._staged[content_hash] = path

    def _stage_blob(self, write_content: Callable[[BinaryIO], bool]) -> str | None:
        path = self._writer.allocate_staging_path()
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "wb") as file:
            if not write_content(file):
                return None
            file.flush()
            if len(self._staged) <= _MAX_INDIVIDUAL_SYNCS:
                os.fsync(file.fileno())
        self._writer.chown_to_store_owner(path)
        return path

    def commit_blobs(self) -> None:
        """Move all staged blobs into the store, durably."""
        staged = {name: _wait_for_path(blob) for name, blob in self._staged.copy().items()}
        if len(staged) > _MAX_INDIVIDUAL_SYNCS:
            sync_file_system(self._writer.store.path)
        for content_hash, path in staged.items():
            if path:
                os.rename(path, self._writer.store.get_blob_path(content_hash))
            del self._staged[content_hash]
        if staged:
            sync_directory(self._writer.store.get_blob_path(""))

    def close(self) -> None:
        """Cancel the pending copies, and wait for the running ones."""
        self._executor.shutdown(cancel_futures=True)
