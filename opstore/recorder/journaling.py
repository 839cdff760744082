"""Appends raw records to the session's journal in place of a commit, where a replay is exact."""

import os
import time

import numpy as np

from opstore.convert.journal_frames import Checkpoint, FileVersions, RecordFrame
from opstore.convert.task_checkpoint import encode_tasks
from opstore.recorder.address_scan import KernelSymbolCollector, UncommittedRanges
from opstore.recorder.live_converter import LiveConverter, RecordBatch
from opstore.recorder.rotation import SessionRotator
from opstore.store.directory import Store
from opstore.store.journal import JournalFrame, JournalWriter, remove_journal
from opstore.store.live_writer import LiveWriter

_MAX_JOURNAL_AGE_NS = 30 * 10**9
_MAX_JOURNAL_BYTES = 4 << 20
# From this size, the fixed costs of a commit are a small part of it.
_MAX_FRAME_BYTES = 1 << 20
# A sample that is drained after a commit may be slightly older than that commit.
_MAX_SAMPLE_DELAY_NS = 10**9


class Journaler:
    """Holds the records between two commits, in the journal and in `converter.journaled_records`."""

    def __init__(self, converter: LiveConverter, rotator: SessionRotator, store: Store) -> None:
        self._converter, self._rotator = converter, rotator
        event_set, options = converter.event_set, converter.event_set.options
        # Root gives its files to the store's owner, from whom the kernel may hide its addresses.
        reveals_kernel = event_set.samples_kernel and os.stat(store.path).st_uid != os.geteuid()
        # Stack memory must not reach the disk, and a checkpoint has no open waits.
        self._is_enabled = options.call_graph in ("", "fp") and not (
            options.off_cpu or reveals_kernel
        )
        self._writer: JournalWriter | None = None
        self._commit_time = self._record_bytes = 0
        self._file_versions: FileVersions = frozendict()
        self._ranges: UncommittedRanges | None = None
        self._kernel_symbols: KernelSymbolCollector | None = None

    def append_batches(self, batches: list[RecordBatch]) -> bool:
        """Journal `batches` and return True, or return False if they have to be committed."""
        batch, live_writer = batches[-1], self._rotator.live_writer
        if not (
            self._is_enabled and live_writer and len(batches) == 1 and self._accepts_batch(batch)
        ):
            return False
        if not (records := bytes(batch.data)):
            return True
        tasks, images = self._converter.tasks, self._rotator.committed_images
        if not self._ranges:
            tasks.prune_state(min_sample_time := self._commit_time - _MAX_SAMPLE_DELAY_NS)
            has_jitdump = any(space.jit for _, _, space in tasks.spaces.list_versions())
            if has_jitdump or tasks.has_gap_after(min_sample_time):
                return False
            self._ranges = UncommittedRanges(tasks, images, self._file_versions)
        words = np.frombuffer(records, np.uint64)
        if self._ranges.scan_records(words, batch.mappings):
            return False
        frames: list[JournalFrame] = []
        if not self._kernel_symbols:
            lookup_symbols = self._rotator.lookup_kernel_symbols
            self._kernel_symbols = KernelSymbolCollector(tasks, images, lookup_symbols)
            frames.append(self._build_checkpoint(live_writer).encode_frame())
        symbols = self._kernel_symbols.collect_new_symbols(words, batch.complete_time)
        frame = RecordFrame(records, time.monotonic_ns(), time.time_ns(), symbols)
        self._writer = self._writer or JournalWriter(live_writer.path)
        self._writer.append_frames([*frames, frame.encode_frame()])
        self._converter.journaled_records.append(records)
        self._record_bytes += len(records)
        return True

    def _accepts_batch(self, batch: RecordBatch) -> bool:
        return (
            not batch.sideband
            and batch.file_versions is self._file_versions
            and batch.complete_time - self._commit_time < _MAX_JOURNAL_AGE_NS
            and len(batch.data) < min(_MAX_FRAME_BYTES, _MAX_JOURNAL_BYTES - self._record_bytes)
        )

    def _build_checkpoint(self, live_writer: LiveWriter) -> Checkpoint:
        event_set, metadata = self._converter.event_set, live_writer.metadata
        return Checkpoint(
            metadata.id,
            metadata.inputs[metadata.id],
            event_set.events,
            event_set.attr_table,
            event_set.options.no_idle,
            self._rotator.time_axis,
            self._file_versions,
            self._rotator.committed_images,
            *encode_tasks(self._converter.tasks),
        )

    def mark_committed(self, complete_time: int, file_versions: FileVersions) -> None:
        """Empty the journal after a commit. The arguments are those of its last batch."""
        if self._writer and self._record_bytes:
            self._writer.truncate_frames()
        self._commit_time, self._file_versions, self._record_bytes = complete_time, file_versions, 0
        self._ranges = self._kernel_symbols = None

    def close(self) -> None:
        """Close the journal, and remove it if it is empty. The next append creates a new one."""
        if writer := self._writer:
            self._writer = None
            writer.close()
            if not self._record_bytes:
                remove_journal(writer.session_path)
