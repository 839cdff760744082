"""`verify`: one status row for each session or file, independent of errors in the others."""

import os
from collections.abc import Iterator, Sequence

from opstore.errors import NoMatchError, OpstoreError
from opstore.maintenance.integrity import check_session
from opstore.maintenance.recovery import open_live_session
from opstore.store.archive_reader import Archive, is_archive
from opstore.store.blob_references import check_blob, list_referenced_blobs
from opstore.store.directory import LIVE_SUFFIX, Store
from opstore.store.live import LiveSession
from opstore.store.session import Session, SessionChangedError
from opstore.store.snapshot import Snapshot
from opstore.table import Table


def verify_store(store: Store, arguments: Sequence[str]) -> Table:
    """Verify the sessions and files named by `arguments`, or by default the entire store."""
    for argument in arguments:
        if argument not in store and not os.path.exists(argument):
            raise NoMatchError.from_candidates("session or file", argument, store.list_names())
    return Table.from_rows(
        ("name", "status", "detail"), _iter_status_rows(store, arguments or store.list_names())
    )


def _iter_status_rows(store: Store, arguments: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    referenced_hashes: set[str] = set()
    for argument in arguments:
        path = (store.find_session_path(argument) or argument).rstrip("/")
        try:
            content_hashes = _verify_path(path)
            referenced_hashes.update(content_hashes if argument in store else ())
            yield argument, "ok", ""
        except (OpstoreError, OSError) as error:
            yield argument, _classify_error(error, path), str(error)
    for content_hash in sorted(referenced_hashes):
        try:
            if blob_path := store.find_blob(content_hash):
                check_blob(blob_path, content_hash)
        except (OpstoreError, OSError) as error:
            yield (
                f"kept/{content_hash}",
                _classify_error(error, store.get_blob_path(content_hash)),
                str(error),
            )


def _classify_error(error: Exception, path: str) -> str:
    """Return the status for `error`. A system error says nothing about the bytes at `path`."""
    if isinstance(error, FileNotFoundError) and os.path.isdir(path):
        return "damaged"
    return "unreadable" if isinstance(error, OSError | SessionChangedError) else "damaged"


def _verify_path(path: str) -> list[str]:
    """Verify the sessions at `path`. Return the hashes of the blobs that they refer to."""
    sessions: Sequence[Session]
    archive = None
    if path.endswith(LIVE_SUFFIX):
        LiveSession("", path).check_pages()
        sessions = [open_live_session("", path)]
    elif is_archive(path):
        archive = Archive(path)
        sessions = archive.open_sessions()
    else:
        sessions = [Snapshot("", path)]
    hashes: list[str] = []
    for session in sessions:
        check_session(session)
        hashes += list_referenced_blobs(session)
    if archive:
        archive.check_blobs()
    return hashes
