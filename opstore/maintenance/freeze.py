"""Freezing live sessions into snapshots, and compacting their segments."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from opstore.encoding.columns import Part
from opstore.encoding.segment import Segment
from opstore.errors import translate_decode_errors
from opstore.maintenance.recovery import commit_journal
from opstore.model.metadata import ImageTotals, SessionMetadata
from opstore.store.file_readers import ReadScope
from opstore.store.files import check_overwrite, open_output_file
from opstore.store.live import LiveSession
from opstore.store.live_writer import LiveWriter
from opstore.store.session import Session
from opstore.store.session_data import SessionData, merge_metadata, strip_counts
from opstore.store.snapshot import encode_snapshot
from opstore.store.writer import StoreWriter
lazy from opstore.encoding.encode import EncodedSegment, encode_block
lazy from opstore.profile.block import Block
lazy from opstore.profile.merge import MAX_BLOCK_ROWS, compact_blocks

_SEGMENTS_PER_TIER = 8


def freeze_session(
    writer: StoreWriter, name: str, copy_to: str | None = None, force: bool = False
) -> int:
    """Replace a live session by its snapshot. Return the snapshot's size."""
    if copy_to:
        check_overwrite(copy_to, force)
    with writer.lock_session(name):
        commit_journal(writer, name)
        session = writer.store.open_session(name)
        data = encode_session_snapshot(session)
        if copy_to:
            with open_output_file(copy_to, force) as file:
                file.write(data)
        if session.state == "live":
            writer.publish_snapshot(name, data, writer.store.get_added_time(name))
    return len(data)


def encode_session_snapshot(session: Session, metadata: SessionMetadata | None = None) -> bytes:
    """Return `session` as a snapshot, verifying the checksum of every part."""
    segments = session.open_segments()
    metadata = metadata or session.metadata
    if session.state == "live" and len(segments) > 1:
        return encode_frozen_snapshot(
            SessionData(
                strip_counts(metadata), reencode_blocks(read_blocks(session), is_live=False)
            )
        )
    parts = [{name: segment.read(name) for name in segment.parts} for segment in segments]
    if session.state == "frozen":
        return encode_snapshot(metadata, session.read_totals(), parts)
    with translate_decode_errors(session.path):
        return _encode_recompressed_snapshot(metadata, session.read_totals(), parts)


def encode_frozen_snapshot(session_data: SessionData, recorder: str = "") -> bytes:
    """Return a recompressed snapshot. `recorder` names the recorder that may expire it."""
    metadata = session_data.build_metadata()
    if recorder:
        metadata = metadata._replace(recorder=recorder)
    parts = [segment.parts for segment in session_data.segments]
    return _encode_recompressed_snapshot(metadata, session_data.sum_totals(), parts)


def _encode_recompressed_snapshot(
    metadata: SessionMetadata, totals: ImageTotals, segments: list[dict[str, bytes]]
) -> bytes:
    with ThreadPoolExecutor(2) as pool:
        pending = [
            {name: pool.submit(Part(data).recompress_frames) for name, data in parts.items()}
            for parts in segments
        ]
        parts = [{name: future.result() for name, future in futures.items()} for futures in pending]
    return encode_snapshot(metadata, totals, parts)


def load_session_data(
    sessions: Sequence[Session], is_live: bool, blocks: Iterable[Block] | None = None
) -> SessionData:
    """Return the sum of sessions, or of some blocks that were taken from them."""
    metadata = strip_counts(merge_metadata([session.metadata for session in sessions]))
    if blocks is None:
        segments = (segment for session in sessions for segment in session.open_segments())
        blocks = (segment.read_block(metadata.time_axis) for segment in segments)
    return SessionData(metadata, reencode_blocks(blocks, is_live))


def read_blocks(session: Session, segments: Sequence[Segment] | None = None) -> Iterable[Block]:
    """Decode the block and timeline of each of `segments`, by default all of `session`, lazily."""
    time_axis = session.metadata.time_axis
    return (segment.read_block(time_axis) for segment in segments or session.open_segments())


def reencode_blocks(
    blocks: Iterable[Block], is_live: bool, max_row_count: int | None = None
) -> list[EncodedSegment]:
    """Merge `blocks` into few segments, with address ranges if they are for a `live` session."""
    return [
        encode_block(block, with_address_ranges=is_live)
        for block in compact_blocks(blocks, max_row_count)
    ]


def compact_session(live_writer: LiveWriter, max_row_count: int | None = None) -> None:
    """Merge each full tier of similarly sized segments, so that a row is rewritten few times."""
    tiers: dict[int, list[int]] = {}
    for entry in live_writer.index:
        if entry["weight"] < (max_row_count or MAX_BLOCK_ROWS) // 4:
            tiers.setdefault(max(entry["weight"], 4096).bit_length() // 3, []).append(entry["id"])
    for ids in tiers.values():
        if len(ids) >= _SEGMENTS_PER_TIER:
            with ReadScope():  # Otherwise each part would reopen the session.
                session = LiveSession("", live_writer.path)
                pairs = zip(session.read_index(), session.open_segments(), strict=True)
                merged = reencode_blocks(
                    read_blocks(
                        session, [segment for entry, segment in pairs if entry["id"] in ids]
                    ),
                    True,
                    max_row_count,
                )
            live_writer.commit_segments(merged, removed=ids)
