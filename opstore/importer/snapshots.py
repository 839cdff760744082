"""Importing a snapshot or an archive. All of it is validated before it is used."""

import os
import shutil

import zstandard

from opstore.maintenance.integrity import check_session
from opstore.readers.input import Input
from opstore.store.archive_reader import Archive, is_archive
from opstore.store.blob_references import list_referenced_blobs
from opstore.store.blobs import BlobWriter
from opstore.store.directory import FROZEN_SUFFIX
from opstore.store.session import MAGIC, Session
from opstore.store.snapshot import InMemorySnapshot
from opstore.store.writer import StoreWriter


def unpack_sessions(source: Input, writer: StoreWriter, blob_writer: BlobWriter) -> list[Session]:
    """Return the verified sessions in `source`, and stage their blobs in `blob_writer`."""
    if source.prefix.startswith(MAGIC):
        name = os.path.basename(source.name).partition(FROZEN_SUFFIX)[0]
        snapshot = InMemorySnapshot.from_bytes(name, source.name, source.stream.read())
        check_session(snapshot)
        _update_files_kept(snapshot, blob_writer)
        return [snapshot]
    path = source.name
    if not (os.path.isfile(path) and is_archive(path)):
        # It came through a pipe, or without its compression.
        with zstandard.open(
            path := writer.allocate_staging_path(), "wb", zstandard.ZstdCompressor(1)
        ) as staged_file:
            shutil.copyfileobj(source.stream, staged_file)
    archive = Archive(path, source.name)
    sessions: list[Session] = [*archive.open_sessions()]
    referenced_hashes: set[str] = set()
    for session in sessions:
        check_session(session)
        referenced_hashes.update(list_referenced_blobs(session))
    for content_hash in archive.files:
        if content_hash in referenced_hashes:
            blob_writer.add_chunks(content_hash, archive.iter_blob_chunks(content_hash))
    for session in sessions:
        _update_files_kept(session, blob_writer)
    return sessions


def _update_files_kept(session: Session, blob_writer: BlobWriter) -> None:
    """Clear `files_kept` if `session` arrives without some blobs, so that `verify` accepts that."""
    if not all(map(blob_writer.find_blob, list_referenced_blobs(session))):
        session.metadata = session.metadata._replace(files_kept=False)
