"""Opening a profile in place, without a store."""

import os
import time
lazy from collections.abc import Mapping
lazy from typing import Any

from opstore.binary.debug_log import is_debug_enabled
from opstore.errors import OpstoreError
from opstore.importer.conversion_cache import build_cache_key, read_conversion, write_conversion
from opstore.store.directory import FROZEN_SUFFIX, LIVE_SUFFIX
from opstore.store.session import MAGIC
from opstore.store.snapshot import InMemorySnapshot, Snapshot, encode_fast_snapshot
lazy from opstore.importer.conversion import convert_input
lazy from opstore.importer.identity import compute_content_id
lazy from opstore.maintenance.recovery import open_live_session
lazy from opstore.readers.base import ReadOptions
lazy from opstore.readers.input import open_input
lazy from opstore.store.archive_reader import ARCHIVE_START, Archive, is_archive
lazy from opstore.store.session import Session
lazy from opstore.symbolize.search_paths import SymbolSearchPaths


def read_file_prefix(path: str) -> bytes:
    """Return the first 8 bytes of `path`, or none if it is not a regular file."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(8)


def open_in_place(
    path: str, search_options: Mapping[str, Any], unused_details: frozenset[str]
) -> list[Session]:
    """Return the sessions in the snapshot, live session, archive or foreign profile at `path`."""
    name = os.path.basename(path.rstrip("/"))
    prefix = read_file_prefix(path)
    if prefix == MAGIC or name.endswith(FROZEN_SUFFIX):
        return [Snapshot(name.removesuffix(FROZEN_SUFFIX), path)]
    if name.endswith(LIVE_SUFFIX):
        return [open_live_session(name.removesuffix(LIVE_SUFFIX), path)]
    if prefix.startswith(b"\x28\xb5\x2f\xfd") and is_archive(path):
        return [*Archive(path).open_sessions()]

    # The directories that search options name may hold any file, so nothing could be watched.
    # Only a conversion logs why each binary was accepted or rejected.
    key = None if search_options or is_debug_enabled() else build_cache_key(path)
    if key and (snapshot := read_conversion(key, unused_details)):
        return [InMemorySnapshot.from_bytes(path, path, snapshot)]
    started_at = time.time_ns()
    options = ReadOptions(SymbolSearchPaths(**search_options), unused_details=unused_details)
    sources: set[str] = set()
    snapshot = _convert_file(path, options, sources)
    session = InMemorySnapshot.from_bytes(path, path, snapshot)
    if key and key == build_cache_key(path):
        images = [image for segment in session.open_segments() for image in segment.images]
        write_conversion(key, unused_details, snapshot, images, sources, started_at)
    return [session]


def _convert_file(path: str, options: ReadOptions, examined_sources: set[str]) -> bytes:
    with open_input(path) as source:
        if source.prefix.startswith(MAGIC):  # A snapshot that is compressed, or comes from a pipe.
            return source.stream.read()
        if source.prefix.startswith(ARCHIVE_START):
            raise OpstoreError(
                f"{source.name} is an archive in a pipe or not under zstd: run `opstore import` on it"
            )
        (session_data,) = convert_input(
            source, options, None, is_live=False, examined_sources=examined_sources
        ).values()
    content_id = compute_content_id(path, session_data)
    metadata = session_data.base_metadata
    if metadata.id in metadata.inputs:  # It has no times, so only the file itself identifies it.
        file_id = content_id if path == "-" else f"{content_id}-{os.stat(path).st_ino:x}"
        metadata = metadata._replace(inputs=frozendict({file_id: session_data.count_samples()}))
    session_data.base_metadata = metadata._replace(id=content_id)
    return encode_fast_snapshot(session_data)
