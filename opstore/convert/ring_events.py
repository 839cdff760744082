"""Records as a recorder drains them from its rings: live, or replayed from its journal."""

import sys
from collections.abc import Callable, Iterator

from opstore.convert.ordering import OrderedEvents
from opstore.convert.tasks import Tasks
from opstore.perf.attr_table import EventAttrTable
from opstore.perf.framing import Records, split_records
from opstore.perf.samples import Samples
from opstore.perf.sideband import MmapRecord


def split_ring_records(data: bytes) -> Records:
    """Return the records in `data`, which has this machine's byte order."""
    return split_records(memoryview(data), "<" if sys.byteorder == "little" else ">")[0]


class RingEvents(OrderedEvents):
    """Orders batches in which no sample precedes a sideband record that it depends on."""

    def __init__(
        self,
        attr_table: EventAttrTable,
        tasks: Tasks,
        transform_mapping: Callable[[int, MmapRecord], MmapRecord],
        no_idle: bool,
    ) -> None:
        super().__init__(attr_table, tasks, transform_mapping, detects_lost_execs=False)
        self._no_idle = no_idle
        self._excluded_idle_count = self._lost_count = 0

    def iter_samples(
        self, records: Records, extract_stacks: Callable[[Samples], Samples] | None = None
    ) -> Iterator[Samples]:
        """Yield the samples in `records`, by layout, and apply all of their sideband records."""
        self.feed_records(records)
        for samples in self.flush_samples(finished=True):
            if extract_stacks:
                samples = extract_stacks(samples)
            if self._no_idle:
                is_busy = samples.pid != 0
                self._excluded_idle_count += len(samples) - int(is_busy.sum())
                samples = samples.filter_rows(is_busy)
            if len(samples):
                yield samples
        self.apply_until(self.tasks.host.last_time)

    def get_counters(self) -> dict[str, int]:
        """Return the cumulative counts of lost and excluded samples, by stored counter name."""
        counters = self.get_loss_counters()
        # Ticks that were skipped after the last read-back must not be subtracted from it.
        self._lost_count = max(self._lost_count, counters["lost"])
        return counters | {"lost": self._lost_count, "idle_left_out": self._excluded_idle_count}
