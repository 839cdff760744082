"""Labelling, renaming and removing sessions."""

from collections.abc import Mapping, Sequence
from contextlib import closing

from opstore.errors import NoMatchError
from opstore.maintenance.freeze import encode_session_snapshot
from opstore.store.live_writer import LiveWriter
from opstore.store.writer import StoreWriter

PINNED = "pinned"


def relabel_session(
    writer: StoreWriter, name: str, added: Mapping[str, str], removed: Sequence[str]
) -> None:
    """Set the labels `added` and delete the keys `removed`, preserving the added time."""
    with writer.lock_session(name):
        session = writer.store.open_session(name)
        labels = session.metadata.labels
        for key in removed:
            if key not in labels:
                raise NoMatchError.from_candidates(f"label of {name}", key, labels)
        labels = frozendict(
            {label: value for label, value in labels.items() if label not in removed} | dict(added)
        )
        if session.state == "frozen":
            data = encode_session_snapshot(session, session.metadata._replace(labels=labels))
            writer.publish_snapshot(name, data, writer.store.get_added_time(name))
            return
        with closing(LiveWriter.open(writer.store.get_live_path(name))) as live_writer:
            live_writer.metadata = live_writer.metadata._replace(labels=labels)
            live_writer.commit_segments()


def rename_session(writer: StoreWriter, old_name: str, new_name: str) -> None:
    """Rename a session. `new_name` must be unused."""
    writer.check_name_available(new_name)
    # Locking in one order keeps two opposite renames from waiting for each other.
    with writer.lock_session(min(old_name, new_name)), writer.lock_session(max(old_name, new_name)):
        if old_name not in writer.store:
            raise NoMatchError.from_candidates("session", old_name, writer.store.list_names())
        writer.check_name_available(new_name)
        writer.rename_session(old_name, new_name)


def remove_session(writer: StoreWriter, name: str) -> None:
    """Remove the session `name` under its lock. Its blobs remain until garbage collection."""
    with writer.lock_session(name):
        writer.remove_session(name)
