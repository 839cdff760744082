"""Reading an archive: a tar of a manifest, then snapshots, then files named by their content."""

import binascii
import hashlib
import io
import os
import tarfile
import tempfile
from base64 import b64decode
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, cast

import zstandard

from opstore.encoding.schema import load_json, validate_json
from opstore.errors import CorruptDataError, FormatError, OpstoreError
from opstore.store.directory import FROZEN_SUFFIX
from opstore.store.file_readers import close_at_scope_exit
from opstore.store.session import FORMAT_VERSION
from opstore.store.snapshot import InMemorySnapshot

MANIFEST = "manifest.json"
ARCHIVE_START = MANIFEST.encode() + b"\0"
MAX_MANIFEST_BYTES = 1 << 27
MAX_BLOB_BYTES = 1 << 34
# Snapshots are compressed already, so one that shrinks this much more is not real.
_MAX_SNAPSHOT_RATIO = 1000
_TAR_BLOCK_BYTES = 512
_MANIFEST_SCHEMA = {"sessions": [{"name": str, "header": str}], "files": {str: str}}


def get_session_member(name: str) -> str:
    """Return the tar member name of the session `name`."""
    return f"sessions/{name}{FROZEN_SUFFIX}"


def get_blob_member(content_hash: str) -> str:
    """Return the tar member name of the blob `content_hash`."""
    return f"files/{content_hash}"


class _PathReader(io.RawIOBase):
    """A sequential reader that opens its file for each read, and so holds no descriptor."""

    def __init__(self, path: str) -> None:
        self._path, self._offset = os.path.abspath(path), 0

    def read(self, size: int = -1) -> bytes:
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._offset)
            data = file.read(size)
        self._offset += len(data)
        return data


def _open_decompressed(path: str) -> IO[bytes]:
    source = cast("IO[bytes]", _PathReader(path))
    return zstandard.ZstdDecompressor().stream_reader(source, 1 << 16, read_across_frames=True)


def is_archive(path: str) -> bool:
    """Return whether `path` is zstd data that starts with the manifest's tar header."""
    with _open_decompressed(path) as stream:
        try:
            return stream.read(len(ARCHIVE_START)) == ARCHIVE_START
        except zstandard.ZstdError:
            return False


class Archive:
    """Decompresses the file only up to the requested member. Only `find_blob` retains descriptors."""

    def __init__(self, path: str, display_name: str = "") -> None:
        self._path = path
        self.name = display_name or path
        self._members = _iter_members(self._path)
        self._extracted: dict[str, IO[bytes]] = {}
        self._cached_snapshot: tuple[str, bytes] = ("", b"")
        self._max_member_size = _MAX_SNAPSHOT_RATIO * os.path.getsize(path)
        with self._translate_errors():
            manifest = load_json(
                self._read_member(MANIFEST, min(MAX_MANIFEST_BYTES, self._max_member_size))
            )
            version = validate_json(manifest, {"format": int}, MANIFEST)["format"]
            if version != FORMAT_VERSION:
                raise OpstoreError(f"{self.name} has format version {version}. Upgrade opstore.")
            validate_json(manifest, _MANIFEST_SCHEMA, MANIFEST)
            self.files: list[str] = list(manifest["files"])
            self._headers = {
                entry["name"]: b64decode(entry["header"].encode(errors="surrogateescape"))
                for entry in manifest["sessions"]
            }
            if not self._headers:
                raise FormatError("it holds no sessions")

    def close(self) -> None:
        """Delete the extracted blobs. A later `find_blob` extracts them again."""
        while self._extracted:
            self._extracted.popitem()[1].close()

    def open_sessions(self) -> list[InMemorySnapshot]:
        """Return the sessions of the manifest. Their bodies are read on demand."""
        sessions = []
        for name, header in self._headers.items():
            sessions.append(
                InMemorySnapshot(name, self.name, header, partial(self._read_snapshot, name))
            )
            sessions[-1].find_blob = self.find_blob
        return sessions

    def iter_blob_chunks(self, content_hash: str) -> Iterator[bytes]:
        """Yield a file's bytes, and fail at the end if they do not match its hash."""
        digest = hashlib.sha256()
        with self._translate_errors():
            for chunk in self._iter_member_chunks(get_blob_member(content_hash), MAX_BLOB_BYTES):
                digest.update(chunk)
                yield chunk
            if digest.hexdigest() != content_hash:
                raise FormatError(f"the file {content_hash} does not match its hash")

    def check_blobs(self) -> None:
        """Raise `CorruptDataError` unless every blob matches its hash."""
        for content_hash in self.files:
            deque(self.iter_blob_chunks(content_hash), maxlen=0)

    def find_blob(self, content_hash: str) -> str | None:
        """Return a path of the blob, if it is included, valid until the `ReadScope` ends."""
        if content_hash not in self.files:
            return None
        if content_hash not in self._extracted:
            with ExitStack() as exit_stack:
                extracted_file = exit_stack.enter_context(tempfile.TemporaryFile())
                extracted_file.writelines(self.iter_blob_chunks(content_hash))
                extracted_file.flush()
                exit_stack.pop_all()
            if not self._extracted:
                close_at_scope_exit(self.close)
            self._extracted[content_hash] = extracted_file
        return f"/proc/self/fd/{self._extracted[content_hash].fileno()}"

    def _read_snapshot(self, name: str) -> bytes:
        if self._cached_snapshot[0] != name:
            with self._translate_errors():
                self._cached_snapshot = (
                    name,
                    self._read_member(get_session_member(name), self._max_member_size),
                )
        return self._cached_snapshot[1]

    def _read_member(self, name: str, limit: int) -> bytes:
        return b"".join(self._iter_member_chunks(name, limit))

    def _iter_member_chunks(self, name: str, limit: int) -> Iterator[bytes]:
        """Return the chunks of member `name`, searching forward and then from the start."""
        for _ in range(2):
            for member, content in self._members:
                if member.name == name and member.isreg() and content:
                    if member.size > limit:
                        raise FormatError(f"{name} is past the limit of {limit} bytes")
                    return iter(partial(content.read, 1 << 20), b"")
            self._members = _iter_members(self._path)
        raise FormatError(f"{name} is missing")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (tarfile.TarError, zstandard.ZstdError, binascii.Error, FormatError) as error:
            raise CorruptDataError(self.name, error) from error


class _BoundedTarInfo(tarfile.TarInfo):
    """Limits extended headers, which tarfile reads into memory whatever their declared size."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (self.type != tarfile.REGTYPE and self.size > 64 * _TAR_BLOCK_BYTES):
            raise FormatError(f"the tar header of {self.name!r} has the invalid size {self.size}")
        try:
            member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        except (ValueError, IndexError) as error:  # tarfile does not validate sparse-file headers.
            raise FormatError(f"the tar header of {self.name!r} is invalid: {error}") from error
        return member


def _iter_members(path: str) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    with (
        _open_decompressed(path) as stream,
        tarfile.open(fileobj=stream, mode="r|", tarinfo=_BoundedTarInfo) as archive,
    ):
        for member in archive:
            yield member, archive.extractfile(member) if member.isreg() else None
