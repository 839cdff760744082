"""The time range by which a session is listed, selected and expired."""

import os
import time

lazy from opstore.store.session import Session


def get_time_range(session: Session) -> tuple[float, float]:
    """Return the start and end of `session`, in seconds since the Unix epoch.

    Samples with no recording time are dated by when samples were last added to the session,
    which writers maintain as the modification time of its path.
    """
    meta = session.metadata
    if meta.ended and not meta.partly_dated:
        return meta.started or meta.ended, meta.ended
    try:
        added_time = os.stat(session.path).st_mtime
    except FileNotFoundError, NotADirectoryError:
        # It was read from a pipe, or moved after it was opened. The current time never expires it.
        added_time = time.time()
    return min(meta.started or added_time, added_time), max(meta.ended, added_time)


def get_start_time(session: Session) -> float:
    """Return the start of `get_time_range(session)`."""
    return get_time_range(session)[0]
