"""Bringing profiles into a store. Nothing is published until every input has been read."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress

from opstore.errors import OpstoreError, UsageError
from opstore.importer.conversion import convert_input
from opstore.importer.identity import coalesce_inputs, hash_anonymous_inputs
from opstore.maintenance.freeze import (
    compact_session,
    encode_frozen_snapshot,
    encode_session_snapshot,
    load_session_data,
)
from opstore.model.input_ids import find_overlapping_inputs
from opstore.model.metadata import SessionMetadata, generate_id
from opstore.readers.base import ReadOptions
from opstore.readers.input import Progress, open_input
from opstore.store.archive_reader import ARCHIVE_START
from opstore.store.blobs import BlobWriter
from opstore.store.directory import Store
from opstore.store.live_writer import LiveWriter
from opstore.store.session import MAGIC, Session
from opstore.store.session_data import SessionData, merge_metadata
from opstore.store.writer import StoreWriter, check_name
lazy from opstore.importer.snapshots import unpack_sessions
lazy from opstore.maintenance.recovery import commit_journal


def import_profiles(
    store: Store,
    paths: Sequence[str],
    options: ReadOptions,
    name: str | None = None,
    append: bool = False,
    labels: Mapping[str, str] = {},
    progress: Progress | None = None,
    allow_duplicates: bool = False,
) -> list[str]:
    """Import each file as a session, or all of them into the named one. Return the names.

    One session takes a recording only once. With `allow_duplicates`, each input counts as new.
    """
    if append and (name is None or options.epoch_seconds):
        raise UsageError("--append needs --name, and does not go with --epoch-every")
    if options.epoch_seconds and len(paths) > 1:
        raise UsageError("--epoch-every splits one recording at a time")
    if name is not None:
        check_name(name)
    with StoreWriter(store) as writer, closing(BlobWriter(writer)) as blob_writer:
        if name is not None and not append and not options.epoch_seconds:
            writer.check_name_available(name)
        converted: list[dict[int, SessionData]] = []
        snapshots: list[Session] = []
        for path in paths:
            with open_input(path, progress) as source:
                if not source.prefix.startswith((MAGIC, ARCHIVE_START)):
                    converted.append(
                        convert_input(source, options, blob_writer, not options.epoch_seconds)
                    )
                elif options.time_range or options.epoch_seconds:
                    raise OpstoreError(f"{source.name} holds counts, with no times to split by")
                else:
                    snapshots += unpack_sessions(source, writer, blob_writer)
        for epochs in converted:
            for session_data in epochs.values():
                session_data.base_metadata = session_data.base_metadata._replace(files_kept=True)
        new_input_count = len(converted)
        is_sum = name is not None and (append or len(snapshots) + len(converted) > 1)
        if is_sum:
            converted += [{0: load_session_data([session], is_live=True)} for session in snapshots]
            snapshots = []
        # The labels of an appended snapshot describe its own samples, not the whole session.
        inherits_labels = not (append and name is not None and name in store)
        for epochs in converted:
            for session_data in epochs.values():
                inherited = session_data.base_metadata.labels if inherits_labels else frozendict()
                session_data.base_metadata = session_data.base_metadata._replace(
                    labels=inherited | dict(labels)
                )
                if allow_duplicates:
                    input_id = generate_id()
                    session_data.base_metadata = session_data.base_metadata._replace(
                        id=input_id, inputs=frozendict({input_id: session_data.count_samples()})
                    )
        if options.epoch_seconds:
            return _publish_epochs(writer, blob_writer, converted[0], name)
        sessions = [epochs[0] for epochs in converted]
        # The ids of a snapshot's inputs are shared with its copies, so they must not change.
        new_inputs = sessions if allow_duplicates else sessions[:new_input_count]
        digests = hash_anonymous_inputs(new_inputs) if is_sum else {}
        if name is not None and sessions:
            _check_disjoint([data.base_metadata for data in sessions], "two of the inputs hold")
            segments = [segment for session_data in sessions for segment in session_data.segments]
            sessions = [
                SessionData(merge_metadata([data.base_metadata for data in sessions]), segments)
            ]
        names = _publish_snapshots(writer, blob_writer, snapshots, name, labels)
        return names + [
            add_session(writer, blob_writer, data, name, append, digests) for data in sessions
        ]


def _check_disjoint(parts: Sequence[SessionMetadata], subject: str) -> None:
    if find_overlapping_inputs([input_id for part in parts for input_id in part.inputs]):
        raise OpstoreError(
            f"{subject} samples of this recording, so nothing was imported. "
            "Add --allow-duplicates to count them again."
        )


def _publish_snapshots(
    writer: StoreWriter,
    blob_writer: BlobWriter,
    sessions: list[Session],
    name: str | None,
    labels: Mapping[str, str],
) -> list[str]:
    names = [name or session.name for session in sessions]
    for index, session_name in enumerate(names):
        try:
            check_name(session_name)
        except UsageError as error:
            raise OpstoreError(f"{sessions[index].path}: {error}") from None
        writer.check_name_available(session_name)
    if len(set(names)) < len(names):
        raise OpstoreError("two of the sessions have the same name. Import them one by one.")
    for session_name, session in zip(names, sessions, strict=True):
        with writer.lock_new_session(session_name):
            blob_writer.commit_blobs()
            data = encode_session_snapshot(
                session, session.metadata._replace(labels=session.metadata.labels | dict(labels))
            )
            writer.publish_snapshot(session_name, data)
    return names


def add_session(
    writer: StoreWriter,
    blob_writer: BlobWriter,
    session_data: SessionData,
    name: str | None,
    append: bool,
    digests: Mapping[str, str],
) -> str:
    """Publish `session_data` as a new session, or `append` it to `name`. Return the name.

    `digests` is the result of `hash_anonymous_inputs` for the inputs of `session_data`.
    """
    store, metadata = writer.store, session_data.base_metadata
    if not append or name is None:
        with writer.lock_new_session(name, metadata.program) as name:
            blob_writer.commit_blobs()
            session_data.base_metadata = coalesce_inputs(metadata, digests, name, metadata.id)
            writer.publish_session(name, session_data)
        return name
    with writer.lock_session(name):
        if os.path.isfile(store.get_frozen_path(name)):
            raise OpstoreError(
                f"session {name} is frozen, so its counts never change. "
                "Import under another name, and use `opstore merge`."
            )
        blob_writer.commit_blobs()
        if name not in store:
            session_data.base_metadata = coalesce_inputs(metadata, digests, name, metadata.id)
            writer.publish_session(name, session_data)
            return name
        commit_journal(writer, name)
        with closing(LiveWriter.open(store.get_live_path(name))) as live_writer:
            _check_disjoint([live_writer.metadata, metadata], f"session {name} already holds")
            session_id = live_writer.metadata.id
            session_data.base_metadata = coalesce_inputs(metadata, digests, name, session_id)
            live_writer.append_data(session_data)
            with suppress(OSError):  # The samples are in, and the next append will try again.
                compact_session(live_writer)
        writer.mark_added(name)
    return name


def _publish_epochs(
    writer: StoreWriter,
    blob_writer: BlobWriter,
    epochs: dict[int, SessionData],
    name_prefix: str | None,
) -> list[str]:
    with ExitStack() as exit_stack:
        if name_prefix is None:
            program = next(iter(epochs.values())).base_metadata.program
            name_prefix = exit_stack.enter_context(writer.lock_new_session(None, program))
        names = {number: f"{name_prefix}-{number + 1:04}" for number in epochs}
        for name in names.values():
            check_name(name)
            writer.check_name_available(name)
        blob_writer.commit_blobs()
        for number, session_data in epochs.items():
            with writer.lock_new_session(names[number]) as name:
                writer.publish_snapshot(name, encode_frozen_snapshot(session_data))
    return list(names.values())
