"""Merging sessions into a new snapshot."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing

from opstore.errors import NoMatchError
from opstore.maintenance.edit import PINNED
from opstore.maintenance.freeze import encode_frozen_snapshot, load_session_data
from opstore.model.input_ids import find_overlapping_inputs
from opstore.model.metadata import generate_id
from opstore.store.blob_references import list_missing_blobs, list_referenced_blobs
from opstore.store.blobs import BlobWriter
from opstore.store.session import Session
from opstore.store.writer import StoreWriter
lazy from opstore.profile.block import Block

_PARTIAL_INPUT = -1


def merge_sessions(
    writer: StoreWriter,
    sessions: Sequence[Session],
    name: str,
    labels: Mapping[str, str],
    selected_blocks: Iterable[Block] | None = None,
) -> int:
    """Publish the sum of `sessions`, or of `selected_blocks`, as `name`. Return the samples."""
    with writer.lock_new_session(name), closing(BlobWriter(writer)) as blob_writer:
        session_data = load_session_data(sessions, False, selected_blocks)
        if not session_data.count_samples():
            raise NoMatchError("no samples match the selection")
        metadata = session_data.base_metadata
        merged_labels = {
            key: value for key, value in metadata.labels.items() if key != PINNED
        } | dict(labels)
        metadata = metadata._replace(id=generate_id(), labels=frozendict(merged_labels))
        if find_overlapping_inputs(metadata.inputs):  # The user allowed duplicates.
            inputs = frozendict({metadata.id: session_data.count_samples()})
            metadata = metadata._replace(inputs=inputs)
        if selected_blocks is not None:
            metadata = metadata._replace(
                inputs=frozendict.fromkeys(metadata.inputs, _PARTIAL_INPUT), run=None
            )
        for session in sessions:
            for content_hash in list_referenced_blobs(session) if session.find_blob else ():
                if session.find_blob and (path := session.find_blob(content_hash)):
                    with open(path, "rb") as file:
                        blob_writer.add_file(content_hash, file.fileno(), os.fstat(file.fileno()))
        blob_writer.commit_blobs()
        # A session that is read in place may come without its blobs.
        external = (s for s in sessions if s.path != writer.store.find_session_path(s.name))
        if any(list_missing_blobs(writer.store, session) for session in external):
            metadata = metadata._replace(files_kept=False)
        session_data.base_metadata = metadata
        writer.publish_snapshot(name, encode_frozen_snapshot(session_data))
    return session_data.count_samples()
