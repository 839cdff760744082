"""A thread that only drains the rings, so that symbolization and commits never stall them."""

import os
import select
import threading
import time
from collections.abc import Callable

from opstore.perf.sideband import Sideband
from opstore.recorder.live_converter import LiveConverter, RecordBatch

BATCH_BYTES = 2 << 20
# With a stack dump at every switch, small batches spend most of their time on fixed costs.
_SWITCH_DUMP_BATCH_BYTES = 8 << 20
# Above this limit the rings overflow, and the kernel counts the lost samples.
_MAX_PENDING_BYTES = 64 << 20
# While programs are starting, poll often enough to open their files before they exit.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.1


class RingBufferReader(threading.Thread):
    """Copies records from the rings of `converter` into batches, and opens the files they map."""

    def __init__(
        self,
        converter: LiveConverter,
        on_ready: Callable[[], None],
        ready_bytes: int | None = None,
    ) -> None:
        """`on_ready` is called on the reader thread while at least `ready_bytes` are pending.

        The default is a full batch.
        """
        super().__init__(daemon=True)
        self._converter = converter
        self._event_set = event_set = converter.event_set
        self._deferred_sideband: list[tuple[int, Sideband]] = []
        self._on_ready = on_ready
        has_switch_dumps = converter.switches and event_set.attr_table.attrs[-1].stack_user
        self._batch_bytes = _SWITCH_DUMP_BATCH_BYTES if has_switch_dumps else BATCH_BYTES
        self._ready_bytes = ready_bytes or self._batch_bytes
        self._lock = threading.Lock()
        self._batches: list[RecordBatch] = []
        self._pending_bytes = 0
        self._stop_event = threading.Event()
        self._wakeup_descriptor = os.eventfd(0)
        event_set.poller.register(self._wakeup_descriptor, select.EPOLLIN)

    def run(self) -> None:
        timeout_seconds = _MIN_POLL_SECONDS
        while not self._stop_event.is_set():
            if self._pending_bytes > _MAX_PENDING_BYTES:
                self._stop_event.wait(_MIN_POLL_SECONDS)
                continue
            self._event_set.wait_readable(timeout_seconds)
            with self._lock:
                has_mappings = self._drain_rings(completely=False)
                if self._pending_bytes >= self._ready_bytes:
                    self._on_ready()
            timeout_seconds = (
                _MIN_POLL_SECONDS if has_mappings else min(3 * timeout_seconds, _MAX_POLL_SECONDS)
            )

    def _drain_rings(self, completely: bool) -> bool:
        self._event_set.open_new_cpus()
        drain_time = time.monotonic_ns()
        data = self._event_set.rings.drain_records(completely)
        if not self._batches or len(self._batches[-1].data) >= self._batch_bytes:
            self._batches.append(RecordBatch())
        batch = self._batches[-1]
        batch.data += data
        self._pending_bytes += len(data)
        batch.complete_time = drain_time
        switches = self._converter.switches
        if switches and (start_time := self._event_set.take_switch_gap_start_time()) is not None:
            batch.switch_gaps.append(switches.read_gap(start_time))
        batch.sideband += self._deferred_sideband
        self._deferred_sideband = []
        if (start_time := self._event_set.take_gap_start_time()) is not None:
            gap = self._converter.read_sideband_gap()
            batch.sideband.append((start_time, gap))
            # The records that precede the snapshots arrive only with the next drain.
            self._deferred_sideband = [(snapshot.time, snapshot) for snapshot in gap.snapshots]
        mappings = self._converter.mapped_files.scan_records(data)
        batch.mappings += mappings
        batch.file_versions = self._converter.mapped_files.file_versions
        return bool(mappings)

    def take_batches(self, completely: bool = False) -> list[RecordBatch]:
        """Remove and return all pending records, in batches that can be converted one at a time."""
        with self._lock:
            lost_count = self._event_set.read_lost_count() if completely else 0
            self._drain_rings(completely)
            if lost_count:
                self._converter.set_read_back_count(lost_count)
            self._event_set.register_new_ids()
            batches, self._batches, self._pending_bytes = self._batches, [], 0
        return batches

    def stop_thread(self) -> None:
        """Wake the thread and wait for it to exit."""
        self._stop_event.set()
        os.eventfd_write(self._wakeup_descriptor, 1)
        self.join()
        os.close(self._wakeup_descriptor)
