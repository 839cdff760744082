"""The sessions that one recorder writes: the live session and the earlier, frozen epochs."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from opstore.binary.elf import Elf
from opstore.binary.symbol_table import Symbol
from opstore.encoding.encode import encode_block
from opstore.errors import OpstoreError
from opstore.maintenance.edit import remove_session
from opstore.maintenance.freeze import (
    compact_session,
    encode_frozen_snapshot,
    read_blocks,
    reencode_blocks,
)
from opstore.maintenance.resymbolize import resymbolize_block
from opstore.maintenance.retention import Retention, find_unreferenced_blobs
from opstore.model.frame import UNKNOWN
from opstore.model.host import RecordingHost
from opstore.model.image import Image
from opstore.model.metadata import UNFINISHED, RunTotals, SessionMetadata, generate_id
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import Ints
from opstore.profile.block import Block
from opstore.profile.merge import merge_blocks
from opstore.store.blob_references import list_image_blobs
from opstore.store.blobs import BlobWriter
from opstore.store.leases import BlobLeases
from opstore.store.live import LiveSession
from opstore.store.live_writer import LiveWriter
from opstore.store.locks import BusyError
from opstore.store.session import Session
from opstore.store.session_data import SessionData, strip_counts
from opstore.store.writer import StoreWriter, check_name, is_network_filesystem
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.symbolize.symbolizer import Symbolizer

# A recorder shares memory with its workload for months, so its segments are smaller than an import's.
_MAX_SEGMENT_ROWS = 400_000
_JIT_KINDS = ("anon", "jit")
# Each checkpoint of the journal repeats them.
_MAX_COMMITTED_IMAGES = 512


class SessionRotator:
    """Commits samples to the live session `name`, and freezes it at the end of each epoch."""

    def __init__(
        self,
        writer: StoreWriter,
        name: str | None,
        metadata: SessionMetadata,
        host: RecordingHost,
        search_paths: SymbolSearchPaths,
        retention: Retention | None,
        log_message: Callable[[str], None],
        time_axis: TimeAxis | None = None,
    ) -> None:
        """With a `retention`, even the first session is numbered, after any from earlier runs."""
        if is_network_filesystem(writer.store.path):
            raise OpstoreError(
                f"{writer.store.path} is on a network disk, where LMDB is unsafe. Use --store."
            )
        self._writer = writer
        self._base_metadata = metadata
        self._retention = retention
        self.time_axis = time_axis
        """The empty axis of the current epoch, or None if no times are kept."""
        self._blob_writer = BlobWriter(writer)
        self._log_message = log_message
        self._logged_errors: set[str] = set()
        # A binary can be copied again from its process. Sources and debug files may change on disk.
        self._source_leases = BlobLeases(writer.store)
        self._debug_leases = BlobLeases(writer.store)
        self._known_sources: dict[str, dict[str, tuple[str, bool]]] = {}
        self._create_symbolizer = partial(
            Symbolizer, host, search_paths, self._blob_writer, self._known_sources
        )
        self._symbolizer = self._create_symbolizer()
        self._session_locks = ExitStack()
        self.live_writer: LiveWriter | None = None
        self.committed_images: dict[tuple[str, str], Image] = {}
        """The files and kernel images last committed to the live session: see `CommittedImages`."""
        self._series_lock = ExitStack()
        self._committed_counters: Counter[str] = Counter()
        self._needs_jit_symbols = False
        self._last_frozen_name: str | None = None
        self.name = self.stem = name or ""
        if not (retention and name):
            self.name = self.stem = self._session_locks.enter_context(
                writer.lock_new_session(name, metadata.program)
            )
        if retention:
            self._lock_series()
            self._lock_next_session(min_number=1)
        else:
            self._session_locks.enter_context(writer.lock_recording(self.name))
        self.begin_epoch()

    def _lock_series(self) -> None:
        check_name(self.stem)
        series = f"{self.stem}/epochs"
        if self._writer.is_recording(series):
            raise OpstoreError(f"a recorder named {self.stem} is running. Choose another name.")
        self._series_lock.enter_context(self._writer.lock_recording(series))

    def begin_epoch(self) -> None:
        """Assign a new id to the current epoch, and set its start time to now."""
        self._epoch_id = generate_id()
        self._set_start_time(time.time())

    def _set_start_time(self, start_time: float) -> None:
        self._start_time, start = start_time, round(start_time * 1e9)
        if self.time_axis:
            # A recorder that is restarted continues its series of epochs.
            metadata = self._base_metadata
            series = f"{metadata.host}/{self.stem}" if self._retention else metadata.id
            self.time_axis = self.time_axis._replace(
                start=start,
                clock_start=start + time.monotonic_ns() - time.time_ns(),
                series=series,
            )

    def open_image_files(
        self, image: Image, attach_descriptors: Callable[[list[Image]], list[Image]]
    ) -> tuple[Elf | None, Elf | None]:
        """Return the binary and the debug file of `image`, each None if unavailable."""
        [image] = attach_descriptors([image])
        return self._symbolizer.open_image_files(image)

    def lookup_kernel_symbols(self, image: Image, offsets: Ints) -> list[Symbol]:
        """Return the symbols that contain `offsets` in the kernel or module `image`."""
        return self._symbolizer.lookup_kernel_symbols(image, offsets)

    def commit_blocks(
        self,
        blocks: list[Block],
        attach_descriptors: Callable[[list[Image]], list[Image]],
        counters: dict[str, int],
    ) -> None:
        """Symbolize `blocks` and append them to the live session. `counters` are cumulative."""
        if not blocks:
            return
        raw_block = merge_blocks(blocks) if blocks[1:] else blocks[0]
        with self._writer.lock_store():
            raw_block = replace(raw_block, images=attach_descriptors(raw_block.images))
            block = self._symbolize_and_store_blobs(
                lambda symbolizer: symbolizer.symbolize_block(raw_block)
            )
            self._needs_jit_symbols |= _has_unknown_jit_symbols(block)
            session_data = SessionData(self._build_commit_metadata(counters), [encode_block(block)])
            session_data.base_metadata = session_data.base_metadata._replace(
                inputs=frozendict({self._epoch_id: session_data.count_samples()})
            )
            if self.live_writer:
                self.live_writer.metadata = self.live_writer.metadata._replace(duration=0)
                self.live_writer.append_data(session_data)
                compact_session(self.live_writer, _MAX_SEGMENT_ROWS)
            else:
                self._writer.publish_session(self.name, session_data)
                self.live_writer = LiveWriter.open(self._writer.store.get_live_path(self.name))
        self._update_committed_images(raw_block.images, block.images)

    def _update_committed_images(self, mapped_images: list[Image], images: list[Image]) -> None:
        committed = self.committed_images
        for mapped_image, image in zip(mapped_images, images, strict=True):
            if mapped_image.kind in ("file", "vdso", "kernel", "module"):
                committed.pop(key := (mapped_image.name, mapped_image.key), None)
                committed[key] = image
        while len(committed) > _MAX_COMMITTED_IMAGES:
            del committed[next(iter(committed))]

    def _symbolize_and_store_blobs(self, symbolize_block: Callable[[Symbolizer], Block]) -> Block:
        """Return a symbolized block whose blobs are in the store. The caller holds the store lock."""
        symbolized_block = symbolize_block(self._symbolizer)
        self._blob_writer.commit_blobs()
        if not all(map(self._writer.store.find_blob, list_image_blobs(symbolized_block.images))):
            # A symbolizer stores each blob once, and this blob was removed with expired epochs.
            self._symbolizer.close()
            self._symbolizer = self._create_symbolizer()
            self._evict_missing_sources()
            symbolized_block = symbolize_block(self._symbolizer)
            self._blob_writer.commit_blobs()
        for image in symbolized_block.images:
            self._debug_leases.acquire_leases(image.source.debug_hashes.values())
            if image.source.binary_hash and (sources := image.source.source_hashes):
                self._source_leases.acquire_leases(source[0] for source in sources.values())
                self._known_sources.setdefault(image.source.binary_hash, {}).update(sources)
        return symbolized_block

    def _evict_missing_sources(self) -> None:
        """A lease does not stop a user from deleting the blob, so such a source is read again."""
        for sources in self._known_sources.values():
            for path, (content_hash, _) in list(sources.items()):
                if not self._writer.store.find_blob(content_hash):
                    del sources[path]

    def _build_commit_metadata(self, counters: dict[str, int]) -> SessionMetadata:
        counter_deltas, self._committed_counters, now = (
            Counter(counters) - self._committed_counters,
            Counter(counters),
            time.time(),
        )
        return self._base_metadata._replace(
            id=self._epoch_id,
            started=round(self._start_time, 3),
            ended=round(now, 3),
            duration=round(now - self._start_time, 6),
            incomplete=UNFINISHED,
            counters=frozendict(counter_deltas),
            files_kept=True,
        )

    def _build_final_metadata(
        self, live_writer: LiveWriter, counters: dict[str, int], end_time: float
    ) -> SessionMetadata:
        total_counters = Counter(live_writer.metadata.counters) + Counter(
            self._build_commit_metadata(counters).counters
        )
        duration = round(end_time - self._start_time, 6)
        axis = live_writer.metadata.time_axis
        return live_writer.metadata._replace(
            incomplete="",
            counters=frozendict(total_counters),
            ended=round(end_time, 3),
            duration=duration,
            time_axis=axis and axis.extend_length(round(duration * 1e9)),
        )

    def _iter_resymbolized_blocks(self, live_writer: LiveWriter) -> Iterator[Block]:
        """Yield the live session's blocks, resymbolizing those with unknown or deferred JIT symbols.

        Java writes its perf map only at exit, and other runtimes buffer theirs.
        """
        for block in read_blocks(LiveSession(self.name, live_writer.path)):
            if _has_unknown_jit_symbols(block):
                yield self._symbolize_and_store_blobs(
                    partial(resymbolize_block, _invalidate_jit_symbols(block))
                )
            else:
                yield block

    def _build_session_data(
        self, live_writer: LiveWriter, metadata: SessionMetadata, stays_live: bool
    ) -> SessionData:
        segments = reencode_blocks(
            self._iter_resymbolized_blocks(live_writer), stays_live, _MAX_SEGMENT_ROWS
        )
        self._blob_writer.commit_blobs()
        return SessionData(strip_counts(metadata), segments)

    def rotate_epoch(
        self, labels: dict[str, str], counters: dict[str, int], end_time: float
    ) -> str | None:
        """Freeze the session and begin the next. Return its name, unless it had no samples."""
        if not (live_writer := self.live_writer):
            self._set_start_time(end_time)
            return None
        metadata = self._build_final_metadata(live_writer, counters, end_time)
        metadata = metadata._replace(labels=metadata.labels | labels)
        with self._writer.lock_store():
            session_data = self._build_session_data(live_writer, metadata, stays_live=False)
            snapshot = encode_frozen_snapshot(
                session_data, recorder=self.stem if self._retention else ""
            )
            self._writer.publish_snapshot(self.name, snapshot)
        self._last_frozen_name, self.live_writer, self._needs_jit_symbols = self.name, None, False
        self.committed_images = {}
        self._lock_next_session(min_number=2)
        self._epoch_id = generate_id()
        self._set_start_time(end_time)
        self._apply_retention()
        return self._last_frozen_name

    def finish_recording(
        self, counters: dict[str, int], end_time: float, run_totals: RunTotals | None
    ) -> str | None:
        """Return the name of the last session with samples. It stays live unless retention is set.

        `run_totals` are stored only in a session that is the whole recording.
        """
        if self._retention or not (live_writer := self.live_writer):
            self.rotate_epoch({}, counters, end_time)
            return self._last_frozen_name
        metadata = self._build_final_metadata(live_writer, counters, end_time)
        live_writer.metadata = metadata._replace(run=None if self._last_frozen_name else run_totals)
        with self._writer.lock_store():
            if self._needs_jit_symbols:
                session_data = self._build_session_data(
                    live_writer, live_writer.metadata, stays_live=True
                )
                live_writer.metadata = session_data.build_metadata()
                live_writer.commit_segments(
                    session_data.segments, [entry["id"] for entry in live_writer.index]
                )
            else:
                live_writer.commit_segments()
            live_writer.close()
            self._writer.mark_added(self.name)
        return self.name

    def _list_epoch_numbers(self) -> dict[str, int]:
        prefix = f"{self.stem}-"
        names = (name for name in self._writer.store.list_names() if name.startswith(prefix))
        suffixes = {name: name.removeprefix(prefix) for name in names}
        return {name: int(suffix) for name, suffix in suffixes.items() if suffix.isdecimal()}

    def _format_epoch_name(self, number: int) -> str:
        return f"{self.stem}-{number:04}"

    def _lock_next_session(self, min_number: int) -> None:
        number = max([min_number - 1, *self._list_epoch_numbers().values()]) + 1
        self._session_locks.close()
        self.name = self._session_locks.enter_context(
            self._writer.lock_new_session(self._format_epoch_name(number))
        )
        self._session_locks.enter_context(self._writer.lock_recording(self.name))

    def _iter_recorded_epochs(self) -> Iterator[Session]:
        """Yield the epochs of this series and host.

        A killed recorder's last epoch is included: it is still live, and so has no `recorder`
        key.
        """
        for name, number in self._list_epoch_numbers().items():
            try:
                session = self._writer.store.open_session(name)
            except OpstoreError as error:
                self._log_unreadable(str(error))
                continue
            metadata = session.metadata
            is_orphaned = (
                metadata.incomplete == UNFINISHED
                and session.state == "live"
                and name == self._format_epoch_name(number)
                and not self._writer.is_recording(name)
            )
            is_marked = metadata.recorder == self.stem
            if (is_marked or is_orphaned) and metadata.host == self._base_metadata.host:
                yield session

    def _log_unreadable(self, error: str) -> None:
        if error not in self._logged_errors:
            self._logged_errors.add(error)
            self._log_message(f"retention skips a session, and frees no kept files: {error}")

    def _apply_retention(self) -> None:
        store, retention = self._writer.store, self._retention
        if not retention or (retention.older_than is None and retention.max_size is None):
            return
        # A busy store or session only defers the removal until the next epoch.
        with suppress(OpstoreError, BusyError):
            with self._writer.lock_store():
                expired = retention.find_expired(
                    store, list(self._iter_recorded_epochs()), self._log_unreadable
                )
                for session in expired:
                    remove_session(self._writer, session.name)
                    self._log_message(f"removed {session.name}")
            if not expired:
                return
            # Debug files are large, so they expire with their epochs to keep within `max_size`.
            self._debug_leases.release_leases()
            with self._writer.lock_store(exclusive=True):
                for content_hash in find_unreferenced_blobs(store, self._log_unreadable):
                    os.unlink(store.get_blob_path(content_hash))
                    self._log_message(f"removed kept file {content_hash}")

    def close(self) -> None:
        self._symbolizer.close()
        self._blob_writer.close()
        self._source_leases.close()
        self._debug_leases.close()
        self._session_locks.close()
        self._series_lock.close()


def _has_unknown_jit_symbols(block: Block) -> bool:
    jit_image_ids = {index for index, image in enumerate(block.images) if image.kind in _JIT_KINDS}
    symbols = zip(block.symbols.columns.image, block.symbols.columns.name, strict=True)
    return bool(jit_image_ids) and (
        any(image.mapping.window for image in block.images)
        or any(image in jit_image_ids and name == UNKNOWN for image, name in symbols)
    )


def _invalidate_jit_symbols(block: Block) -> Block:
    """Return `block` with its anonymous images marked unsymbolized, since their maps may have grown."""
    images = [
        image.with_source(origin="") if image.kind == "anon" else image for image in block.images
    ]
    return replace(block, images=images)
