"""Opening a session whose latest samples may be only in its recorder's journal."""

from opstore.maintenance.recovery import open_live_session
from opstore.store.directory import Store
from opstore.store.journal import has_journal
from opstore.store.session import Session
lazy from opstore.recorder.control import request_commit


def open_unfinished_session(store: Store, name: str) -> Session:
    """Open the live session `name`, with all but about the last second of its samples.

    A commit by the recorder is much faster than a replay, so that is requested first.
    """
    path = store.get_live_path(name)
    if has_journal(path):
        request_commit(store, name)
    try:
        return open_live_session(name, path)
    except FileNotFoundError:  # It was frozen or removed meanwhile.
        return store.open_session(name)
