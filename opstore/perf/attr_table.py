"""The events of one recording, and which of them each record belongs to."""

from collections.abc import Sequence

import numpy as np

from opstore.errors import FormatError
from opstore.perf.abi import Attr, Sample
from opstore.perf.framing import Records
from opstore.profile.arrays import Addresses, Ints

MAX_EVENTS = 16384


class EventAttrTable:
    """The attributes of a recording's events, and the event index of each sample id."""

    def __init__(self) -> None:
        self.attrs: list[Attr] = []
        self.by_id: dict[int, int] = {}
        self.off_cpu_events: set[int] = set()
        """The indexes of the events that `perf record --off-cpu` added."""
        self._sorted_ids: tuple[Addresses, Ints] | None = None
        self.has_times = True
        """Whether every record has a time. If not, the order of the file is the order of events."""

    def add_attr(self, attr: Attr, ids: Sequence[int]) -> None:
        """Append an event with the sample ids `ids`. Raise `FormatError` beyond `MAX_EVENTS`."""
        if len(self.attrs) == MAX_EVENTS:
            raise FormatError(f"it has more events than the limit of {MAX_EVENTS}")
        self.attrs.append(attr)
        self.add_ids(len(self.attrs) - 1, ids)
        self.has_times &= Sample.TIME in attr.get_trailer_positions()

    def add_ids(self, event_index: int, ids: Sequence[int]) -> None:
        """Associate the sample ids `ids` with `event_index`."""
        self.by_id |= dict.fromkeys(ids, event_index)
        self._sorted_ids = None

    def lookup_events(self, ids: Addresses) -> Ints:
        """Return each id's event index, or -1. Id 0, of synthesized records, is event 0."""
        if self._sorted_ids is None:
            pairs = np.array(sorted(({0: 0} | self.by_id).items()), np.uint64)
            self._sorted_ids = pairs[:, 0].copy(), pairs[:, 1].astype(np.int32)
        known_ids, events = self._sorted_ids
        rows = np.searchsorted(known_ids, ids, "right") - 1
        return np.where(known_ids[rows] == ids, events[rows], -1)

    def read_record_events(
        self, records: Records, base_positions: Ints, positions: dict[int, int]
    ) -> Ints:
        """Return each record's event index, from its id relative to `base_positions`."""
        word_offset = positions.get(Sample.IDENTIFIER, positions.get(Sample.ID))
        if len(self.attrs) == 1 or word_offset is None:
            return np.zeros(len(base_positions), np.int32)
        return self.lookup_events(records.words.take(base_positions + word_offset, mode="clip"))

    def read_trailer_times(self, records: Records, rows: Ints) -> Ints:
        """Return the times of records other than samples."""
        positions = self.locate_trailer_field(records, rows, Sample.TIME)
        return np.maximum(records.words.take(positions, mode="clip").astype(np.int64), 0)

    def read_trailer_tids(self, records: Records, rows: Ints) -> Ints:
        """Return the tids of records other than samples. It is empty if an event has no tids."""
        if not all(Sample.TID in attr.get_trailer_positions() for attr in self.attrs):
            return np.zeros(0, np.uint32)
        return records.read_u32_pairs(self.locate_trailer_field(records, rows, Sample.TID))[1]

    def locate_trailer_field(self, records: Records, rows: Ints, field: Sample) -> Ints:
        """Return the word position of `field` in the sample id of records other than samples."""
        ends = records.starts[rows] + records.sizes[rows]
        events = self.read_record_events(records, ends, self.attrs[0].get_trailer_positions())
        distinct_events, inverse = np.unique(np.maximum(events, 0), return_inverse=True)
        offsets = [
            self.attrs[event_index].get_trailer_positions()[field]
            for event_index in distinct_events.tolist()
        ]
        positions: Ints = ends + np.array(offsets, np.int64)[inverse]
        return positions
