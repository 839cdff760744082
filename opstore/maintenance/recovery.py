"""The samples in a live session's journal: reading them in memory, and committing them."""

import os
from contextlib import closing

from opstore.errors import translate_decode_errors
from opstore.store.directory import Store
from opstore.store.journal import JOURNAL_FILE, has_journal, read_journal, remove_journal
from opstore.store.live import LiveSession
from opstore.store.session import Session
lazy from opstore.maintenance.journal_replay import replay_journal
lazy from opstore.store.blobs import BlobWriter
lazy from opstore.store.live_writer import LiveWriter
lazy from opstore.store.replayed_session import ReplayedSession
lazy from opstore.store.writer import StoreWriter


def open_live_session(name: str, path: str) -> Session:
    """Open the live session at `path` with the samples of its journal. It writes nothing."""
    if not has_journal(path):
        return LiveSession(name, path)
    # In this order, a concurrent commit can only make the journal redundant.
    frames = read_journal(path)
    session = LiveSession(name, path)
    store = Store(os.path.dirname(os.path.abspath(path)))
    with translate_decode_errors(os.path.join(path, JOURNAL_FILE)):
        replayed_data = replay_journal(frames, session.metadata, store, None)
    return ReplayedSession(session, replayed_data) if replayed_data else session


def commit_journal(writer: StoreWriter, name: str) -> None:
    """Commit and remove the journal of a killed recorder. The caller holds the session's lock."""
    path = writer.store.get_live_path(name)
    if not has_journal(path) or writer.store.find_session_path(name) != path:
        return
    with closing(LiveWriter.open(path)) as live_writer, closing(BlobWriter(writer)) as blob_writer:
        with translate_decode_errors(os.path.join(path, JOURNAL_FILE)):
            replayed_data = replay_journal(
                read_journal(path), live_writer.metadata, writer.store, blob_writer
            )
        if replayed_data:
            blob_writer.commit_blobs()
            live_writer.append_data(replayed_data)
    remove_journal(path)
