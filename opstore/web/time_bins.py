"""The page's time axis: bins of equal length, each a whole number of stored intervals."""

from copy import copy
from typing import Any

import numpy as np

from opstore.encoding.segment import Segment
from opstore.encoding.time_summary import OMITTED
from opstore.errors import NoMatchError
from opstore.profile.arrays import Ints, append_value
from opstore.query.profile import Profile
from opstore.query.summed_session import SummedSession
from opstore.query.time_filter import TimeFilter, get_time_axis, read_binned_summary
from opstore.store.session import Session
from opstore.table import escape_control_characters

_MAX_BINS = 2048


class TimeBins:
    """Bins 0 to `count` - 1 divide the selected time. Bin `count` holds samples with no time.

    `count` is 0 if a session has no time axis.
    """

    def __init__(self, profile: Profile) -> None:
        self._sessions, self._sample_filter = profile.sessions, profile.sample_filter
        self._events = list(profile.sum_event_totals())
        self.event_periods: Ints | None = None
        """The period by event and bin, before any filter: the base of a range's shares."""
        self._filter: TimeFilter | None = None
        self.count, self._step, self._missing_reason = 0, 0, ""
        try:
            self._filter = time_filter = profile.get_time_filter()
        except NoMatchError as error:
            self._missing_reason = escape_control_characters(str(error))
            return
        length = time_filter.end - time_filter.start
        self._step = -(-length // (time_filter.resolution * _MAX_BINS)) * time_filter.resolution
        self.count = -(-length // self._step)

    def merge_bins(self, bins_per_group: int) -> TimeBins:
        """Return the bins with every `bins_per_group` merged into one."""
        merged = copy(self)
        merged.count, merged._step = -(-self.count // bins_per_group), self._step * bins_per_group
        merged.event_periods = None
        return merged

    def is_one_recording(self) -> bool:
        """Return whether the sessions follow each other on the axis, as epochs do."""
        sessions = self._sessions
        return bool(self._filter) and len({get_time_axis(s).series or s for s in sessions}) == 1

    def assign_bins(self, session: Session) -> Ints:
        """Return the bin of each selected interval of `session`, and last that of no time."""
        if not self._filter:
            return np.zeros(1, np.int64)
        if isinstance(session, SummedSession):  # Its intervals are the bins.
            return append_value(np.arange(self.count + 1), self.count)
        starts = np.array(self._filter.assign_bins(session, self._step)[:-1], np.int64)
        # The middle of a short last interval may lie past its end, which is what --time compares.
        _, end = self._filter.get_selected_span(session) or (0, 0)
        bins = (np.minimum(starts, end - 1) - self._filter.start) // self._step
        return append_value(np.where(starts < 0, -1, bins), self.count)

    def build_page_data(self, bins_per_group: int) -> dict[str, Any]:
        """Return the axis in nanoseconds, with every `bins_per_group` bins merged into one."""
        if not self._filter:
            return {"count": 0, "missingReason": self._missing_reason}
        group_starts = np.arange(0, self.count, bins_per_group)
        return {
            "count": len(group_starts),
            "start": self._filter.start,
            "end": self._filter.end,
            "step": self._step * bins_per_group,
            "isCoarsened": self._step * bins_per_group > self._filter.resolution,
            "isOneRecording": self.is_one_recording(),
            "totals": np.add.reduceat(self._get_event_periods(), group_starts, axis=1).tolist(),
        }

    def create_event_periods(self) -> Ints:
        """Return a zero for each event and bin."""
        return np.zeros((len(self._events), self.count), np.int64)

    def add_event_periods(self, periods: Ints, session: Session, segment: Segment) -> set[int]:
        """Add the unfiltered periods of `segment` to `periods`. Return the bins that it has."""
        if not self._filter:
            return set()
        bins = [OMITTED if index < 0 else index for index in self.assign_bins(session).tolist()]
        summary = read_binned_summary(session, segment, "images", bins) or {}
        names = [self._sample_filter.get_reported_name(event.name) for event in segment.events]
        columns = (summary.get(name, ()) for name in ("bin", "event", "period"))
        for index, event, period in zip(*columns, strict=True):
            if index < self.count and names[event] in self._events:
                periods[self._events.index(names[event]), index] += period
        return set(summary["bin"] if summary else bins) - {OMITTED}

    def _get_event_periods(self) -> Ints:
        if self.event_periods is None:
            self.event_periods = self.create_event_periods()
            for session in self._sessions:
                for segment in session.open_segments():
                    self.add_event_periods(self.event_periods, session, segment)
        return self.event_periods
