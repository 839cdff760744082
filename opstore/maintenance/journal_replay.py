"""Converts a journal's records to a segment, as the recorder's next commit would have."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from opstore.binary.symbol_table import Symbol, SymbolTable, build_symbol_table
from opstore.convert.converter import SampleConverter
from opstore.convert.journal_frames import Checkpoint, RecordFrame, apply_file_version
from opstore.convert.ring_events import RingEvents, split_ring_records
from opstore.convert.task_checkpoint import restore_tasks
from opstore.convert.tasks import Tasks
from opstore.encoding.encode import encode_block
from opstore.model.host import RecordingHost
from opstore.model.image import Image
from opstore.model.metadata import SessionMetadata
from opstore.profile.block import Block
from opstore.profile.merge import merge_blocks
from opstore.store.blobs import BlobWriter
from opstore.store.directory import Store
from opstore.store.journal import JournalFrame
from opstore.store.session_data import SessionData, strip_counts
from opstore.symbolize.kernel import KernelSymbolizer
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.symbolize.symbolizer import Symbolizer
from opstore.unwind.unwinder import Unwinder


class _JournalKernelSymbolizer(KernelSymbolizer):
    """Serves the kernel symbols that the recorder wrote to the journal."""

    def __init__(self, checkpoint: Checkpoint, frames: list[RecordFrame]) -> None:
        self._sources = {
            (image.kind, image.name): image.source for image in checkpoint.images.values()
        }
        self._symbols: dict[tuple[str, str], list[Symbol]] = defaultdict(list)
        for frame in frames:
            for kind, image_name, offset, size, name in frame.kernel_symbols:
                self._symbols[kind, image_name].append((offset, size, name))

    def find_table(self, image: Image) -> tuple[SymbolTable | None, str]:
        source = self._sources.get((image.kind, image.name), image.source)
        if not source.origin:
            return None, source.error
        return build_symbol_table(self._symbols[image.kind, image.name]), source.origin


def replay_journal(
    frames: Iterator[JournalFrame],
    metadata: SessionMetadata,
    store: Store,
    blob_writer: BlobWriter | None,
) -> SessionData | None:
    """Return the samples in `frames` that the session with `metadata` lacks, or None if none.

    Binaries come from the blobs of `store`. Raises `FormatError`.
    """
    if not (first_frame := next(frames, None)):
        return None
    checkpoint = Checkpoint.decode_frame(*first_frame)
    if metadata.inputs.get(checkpoint.session_id) != checkpoint.sample_count:
        return None
    if not (record_frames := [RecordFrame.decode_frame(*frame) for frame in frames]):
        return None
    host = RecordingHost(metadata.host, metadata.kernel, monotonic_clock=True, arch=metadata.arch)
    host.last_time, host.ended_at = record_frames[-1].clock_time, record_frames[-1].wall_time
    blocks, counters = _convert_records(checkpoint, record_frames, host)
    if not blocks:
        return None
    # Sources can only be kept with a `blob_writer`.
    with closing(
        Symbolizer(host, SymbolSearchPaths(), blob_writer, needs_sources=bool(blob_writer))
    ) as symbolizer:
        symbolizer.kernel = _JournalKernelSymbolizer(checkpoint, record_frames)
        if not blob_writer:
            symbolizer.files.find_blob = store.find_blob
        block = symbolizer.symbolize_block(merge_blocks(blocks))
    ended = round(host.ended_at / 1e9, 3)
    added_metadata = strip_counts(metadata)._replace(
        ended=ended,
        duration=round(max(ended - metadata.ended, 0), 6),
        counters=frozendict(counters),
        inputs=frozendict({checkpoint.session_id: int(block.rows.samples.sum())}),
    )
    return SessionData(added_metadata, [encode_block(block, with_address_ranges=bool(blob_writer))])


def _convert_records(
    checkpoint: Checkpoint, frames: list[RecordFrame], host: RecordingHost
) -> tuple[list[Block], dict[str, int]]:
    """Return blocks that have the committed images, and the counts of lost and excluded samples."""
    tasks = Tasks(host, find_jitdump=lambda _mapping: [])
    restore_tasks(tasks, checkpoint.tasks, checkpoint.mappings)
    ring_events = RingEvents(
        checkpoint.attr_table,
        tasks,
        lambda _time, mapping: apply_file_version(mapping, checkpoint.file_versions),
        checkpoint.no_idle,
    )
    records = split_ring_records(b"".join(frame.records for frame in frames))
    unwinder = Unwinder(lambda _image: (None, None))  # A journal has no stack memory.
    blocks = []
    with closing(ring_events):
        for samples in ring_events.iter_samples(records):
            block = SampleConverter(
                samples,
                tasks,
                checkpoint.events,
                checkpoint.session_id,
                unwinder,
                time_axis=checkpoint.time_axis,
            ).convert_samples()
            images = [
                checkpoint.images.get((image.name, image.key), image) for image in block.images
            ]
            blocks.append(replace(block, images=images))
    return blocks, ring_events.get_counters()
