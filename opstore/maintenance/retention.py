"""Selecting the sessions that have expired, and the blobs that no session refers to."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opstore.errors import OpstoreError
from opstore.maintenance.edit import PINNED
from opstore.store.blob_references import list_referenced_blobs
from opstore.store.directory import Store, is_content_hash
from opstore.store.leases import is_leased
from opstore.store.session import Session
from opstore.store.time_range import get_time_range


@dataclass
class Retention:
    """A retention policy: a session count, an age in seconds, and a total size in bytes."""

    keep_last: int | None = None
    older_than: float | None = None
    max_size: int | None = None

    def find_expired(
        self, store: Store, sessions: Sequence[Session], on_unreadable: Callable[[str], None]
    ) -> list[Session]:
        """Return the sessions to remove. The newest `keep_last` stay, whatever the other rules say.

        A session whose size cannot be read stays, and its error is passed to `on_unreadable`.
        """
        has_limit = self.older_than is not None or self.max_size is not None
        if not has_limit and self.keep_last is None:
            return []
        end_times = {session.name: get_time_range(session)[1] for session in sessions}
        oldest_first = sorted(
            sessions,
            key=lambda session: (end_times[session.name], store.get_added_time(session.name)),
        )
        newest_first = oldest_first[::-1]
        protected = {session.name for session in newest_first[: self.keep_last or 0]}
        protected |= {session.name for session in sessions if PINNED in session.metadata.labels}
        cutoff = time.time() - self.older_than if self.older_than is not None else float("-inf")
        expired, total_size = [], 0
        counted_hashes: set[str] = set()
        for session in sorted(newest_first, key=lambda session: session.name not in protected):
            if self.max_size is not None and total_size <= self.max_size:
                try:
                    new_hashes = list_referenced_blobs(session).keys() - counted_hashes
                except OpstoreError as error:
                    on_unreadable(str(error))
                    continue
                blob_paths = filter(None, map(store.find_blob, new_hashes))
                total_size += session.size + sum(map(os.path.getsize, blob_paths))
                counted_hashes |= new_hashes
            exceeds_size = self.max_size is not None and total_size > self.max_size
            exceeds_age = end_times[session.name] < cutoff
            if session.name not in protected and (exceeds_size or exceeds_age or not has_limit):
                expired.append(session)
        return expired[::-1]


def find_unreferenced_blobs(
    store: Store, on_unreadable: Callable[[str], None], excluded_names: Iterable[str] = ()
) -> list[str]:
    """Return the hashes of the blobs that are neither leased nor referenced by a session.

    Sessions in `excluded_names` do not count.
    An unreadable session may need any blob, so its error is passed to `on_unreadable`, and the
    result is empty.
    """
    directory = store.get_blob_path("")
    hashes = set(filter(is_content_hash, os.listdir(directory) if os.path.isdir(directory) else ()))
    is_complete = True
    for name in sorted(set(store.list_names()) - set(excluded_names)):
        if not hashes:
            break
        try:
            hashes.difference_update(list_referenced_blobs(store.open_session(name)))
        except OpstoreError as error:
            on_unreadable(str(error))
            is_complete = False
    if not is_complete:
        return []
    return sorted(content_hash for content_hash in hashes if not is_leased(store, content_hash))
