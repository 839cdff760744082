"""Writing an archive: snapshots with the exact files behind their samples."""

import io
import os
import tarfile
import time
from base64 import b64encode
from collections.abc import Sequence
from typing import IO, NamedTuple

import zstandard

from opstore.encoding.schema import dump_json
from opstore.errors import OpstoreError
from opstore.maintenance.freeze import encode_session_snapshot
from opstore.store.archive_reader import MANIFEST, get_blob_member, get_session_member
from opstore.store.blob_references import (
    BlobReference,
    check_blob,
    create_blob_finder,
    list_referenced_blobs,
)
from opstore.store.directory import Store
from opstore.store.files import check_overwrite, open_output_file
from opstore.store.session import FORMAT_VERSION, Session, parse_header_size

_COMPRESSION_LEVEL = 7


class ArchiveEntry(NamedTuple):
    """One member of a written archive, with its uncompressed size in bytes."""

    kind: str
    size: int
    name: str


def write_archive(
    store: Store, sessions: Sequence[Session], path: str, kinds: Sequence[str], force: bool
) -> tuple[list[ArchiveEntry], list[BlobReference]]:
    """Write `sessions` and their blobs of `kinds`. Return the members, and the missing blobs."""
    check_overwrite(path, force)
    snapshots = {session.name: encode_session_snapshot(session) for session in sessions}
    if len(snapshots) < len(sessions):
        raise OpstoreError("two of the sessions have the same name")
    blobs: dict[str, tuple[int, str, BlobReference]] = {}
    missing: dict[str, BlobReference] = {}
    for session in sessions:
        for content_hash, reference in list_referenced_blobs(session).items():
            if reference.kind in kinds and content_hash not in blobs:
                if blob_path := create_blob_finder(store, session)(content_hash):
                    blobs[content_hash] = (os.path.getsize(blob_path), blob_path, reference)
                else:
                    missing[content_hash] = reference
    # Small files go first, so that a listing finds its source without unpacking the binaries.
    files = dict(sorted(blobs.items(), key=lambda item: item[1][0]))
    manifest = {
        "format": FORMAT_VERSION,
        "sessions": [
            {"name": name, "header": b64encode(data[: parse_header_size(data, name)]).decode()}
            for name, data in snapshots.items()
        ],
        "files": {
            content_hash: reference.name for content_hash, (_, _, reference) in files.items()
        },
    }
    compressor = zstandard.ZstdCompressor(_COMPRESSION_LEVEL, threads=-1, write_checksum=True)
    with (
        open_output_file(path, force) as output,
        compressor.stream_writer(output, closefd=False) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", bufsize=1 << 18, copybufsize=1 << 18) as tar,  # type: ignore[call-overload]
    ):
        _add_member(tar, MANIFEST, io.BytesIO(dump_json(manifest)))
        for name, data in snapshots.items():
            _add_member(tar, get_session_member(name), io.BytesIO(data))
        for content_hash, (_, blob_path, _) in files.items():
            check_blob(blob_path, content_hash)
            with open(blob_path, "rb") as file:
                _add_member(tar, get_blob_member(content_hash), file)
    entries = [ArchiveEntry("session", len(data), name) for name, data in snapshots.items()]
    entries += sorted(
        ArchiveEntry(reference.kind, size, reference.name) for size, _, reference in files.values()
    )
    return entries, [reference for name, reference in missing.items() if name not in files]


def _add_member(tar: tarfile.TarFile, name: str, content: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = content.seek(0, os.SEEK_END), 0o600, int(time.time())
    content.seek(0)
    tar.addfile(member, content)
