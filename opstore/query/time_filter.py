"""Selecting and grouping samples by time.

Times count from the start of each session. The epochs of one recording share the start of the
earliest. An interval belongs to the range or the row that holds its middle, so adjacent ranges add
up exactly.
"""

lazy from collections.abc import Sequence

from opstore.encoding.time_summary import OMITTED
from opstore.errors import NoMatchError
from opstore.model.time_axis import NO_INTERVAL, TimeAxis, TimeRange
from opstore.units import format_count, format_interval, format_time_range
lazy from opstore.encoding.segment import Segment
lazy from opstore.model.metadata import EventTotal
lazy from opstore.store.session import Session
lazy from opstore.table import Columns

_NO_END = 1 << 63


def get_time_axis(session: Session) -> TimeAxis:
    """Return the time axis of `session`, or raise `NoMatchError` with the reason that it has none."""
    if axis := session.metadata.time_axis:
        return axis
    if session.name == session.path:
        raise NoMatchError(f"{session.name} has no time axis: its samples have no timestamps")
    raise NoMatchError(
        f"{session.name} has no time axis: it was stored by an older release or with "
        "--time-resolution none, or its input has no timestamps. Import or record it again."
    )


class TimeFilter:
    """The intervals of `sessions` that `time_range` selects, by default all. Times are in ns."""

    def __init__(self, sessions: Sequence[Session], time_range: TimeRange | None = None) -> None:
        axes = list(map(get_time_axis, sessions))
        self.time_range = time_range
        self.resolution = max(axis.resolution for axis in axes)
        self._first_by_series = {
            axis.series: axis for axis in sorted(axes, key=lambda axis: -axis.start) if axis.series
        }
        self.length = max(self._get_offset(axis) + axis.length for axis in axes)
        self.has_several_origins = len({axis.series or id(axis) for axis in axes}) > 1
        self._event_totals: dict[Session, tuple[list[EventTotal], int]] = {}
        spans = [span for session in sessions if (span := self.get_selected_span(session))]
        if not spans:
            raise NoMatchError(self._describe_empty_range(axes[0]))
        self.start, self.end = min(span[0] for span in spans), max(span[1] for span in spans)

    def _get_offset(self, axis: TimeAxis) -> int:
        return self._first_by_series.get(axis.series, axis).get_offset(axis) or 0

    def _find_interval_bounds(self, axis: TimeAxis) -> range:
        """Return the intervals of `axis` whose middles are within the bounds of the range."""
        start, end, _ = self.time_range or TimeRange()
        bounds = [round((start or 0) * 1e9), _NO_END if end is None else round(end * 1e9)]
        given_bounds, origin = (
            [bound for bound in bounds if 0 < bound < _NO_END],
            self._get_offset(axis),
        )
        # Bounds past the end can only be meant as the timestamps that perf prints.
        if (
            0 < axis.clock_start - origin <= max(given_bounds, default=0)
            and min(given_bounds) > self.length
        ):
            origin = axis.clock_start

        def count_intervals_before(bound: int) -> int:
            if bound - origin >= axis.length:
                return axis.interval_count
            return max(-((origin + axis.resolution // 2 - bound) // axis.resolution), 0)

        return range(*map(count_intervals_before, bounds))

    def _describe_empty_range(self, axis: TimeAxis) -> str:
        message = f"no interval lies within --time: the samples run from {format_time_range(0, self.length / 1e9)}"
        if axis.clock_start:
            clock_start = (axis.clock_start - self._get_offset(axis)) / 1e9
            message += f" ({format_time_range(clock_start, clock_start + self.length / 1e9)} in perf's timestamps)"
        return f"{message}, in intervals of {format_interval(self.resolution)}"

    def get_selected_span(self, session: Session) -> tuple[int, int] | None:
        """Return the start and end of the intervals of `session` within the bounds, if any are."""
        axis = get_time_axis(session)
        if not (intervals := self._find_interval_bounds(axis)):
            return None
        offset = self._get_offset(axis)
        end = min(intervals.stop * axis.resolution, axis.length)
        return offset + intervals.start * axis.resolution, offset + end

    def has_selected_intervals(self, session: Session) -> bool:
        """Return whether `session` can have selected samples."""
        is_inverted = bool(self.time_range and self.time_range.is_inverted)
        return is_inverted or bool(self.get_selected_span(session))

    def get_selected_period(self, session: Session) -> tuple[float, float]:
        """Return the Unix time at which the selected part of `session` starts, and its seconds."""
        axis = get_time_axis(session)
        offset = self._get_offset(axis)
        start, end = self.get_selected_span(session) or (offset, offset)
        if self.time_range and self.time_range.is_inverted:
            return axis.start / 1e9, (axis.length - end + start) / 1e9
        return axis.start and (axis.start + start - offset) / 1e9, (end - start) / 1e9

    def list_step_warnings(self, seconds: float | None) -> list[str]:
        """Return what a report by time says about its origin, and about rounding `seconds`."""
        warnings, step = [], self.round_step(seconds)
        if self.has_several_origins and not self.time_range:
            warnings.append("time counts from the start of each session")
        if seconds and round(seconds * 1e9) != step:
            warnings.append(
                f"--interval uses {format_interval(step)}, a multiple of the "
                f"stored intervals of {format_interval(self.resolution)}"
            )
        return warnings

    def round_step(self, seconds: float | None) -> int:
        """Return the multiple of the resolution that is nearest to `seconds`, by default the first."""
        return max(round((seconds or 0) * 1e9 / self.resolution), 1) * self.resolution

    def assign_bins(self, session: Session, step: int = 0) -> list[int]:
        """Return the bin of each interval of `session`, and last that of samples with no time.

        A bin is `OMITTED`, `NO_INTERVAL`, or the start of a row of length `step`; 0 without `step`.
        """
        axis = get_time_axis(session)
        selected = self._find_interval_bounds(axis)
        is_inverted = bool(self.time_range and self.time_range.is_inverted)
        first_start = 0 if is_inverted else self.start
        first_middle = self._get_offset(axis) + axis.resolution // 2 - first_start
        bins = [
            OMITTED
            if (index in selected) == is_inverted
            else step and first_start + (first_middle + index * axis.resolution) // step * step
            for index in range(axis.interval_count)
        ]
        return [*bins, OMITTED if self.time_range else NO_INTERVAL]

    def list_event_totals(self, session: Session) -> list[EventTotal]:
        """Return the total of each event of `session` over the selected intervals."""
        return self._get_event_totals(session)[0]

    def _get_event_totals(self, session: Session) -> tuple[list[EventTotal], int]:
        if session not in self._event_totals:
            self._event_totals[session] = self._sum_event_totals(session)
        return self._event_totals[session]

    def _sum_event_totals(self, session: Session) -> tuple[list[EventTotal], int]:
        """Return the selected totals, and the number of samples that have no time."""
        counts = {event.name: [0, 0] for event in session.metadata.events}
        untimed_count, bins = 0, [*self.assign_bins(session)[:-1], NO_INTERVAL]
        for segment in session.open_segments() if self.has_selected_intervals(session) else ():
            summary = read_binned_summary(session, segment, "images", bins) or {}
            columns = (summary.get(name, ()) for name in ("bin", "event", "samples", "period"))
            for time_bin, event, samples, period in zip(*columns, strict=True):
                if time_bin == NO_INTERVAL:
                    untimed_count += samples
                else:
                    event_counts = counts.setdefault(segment.events[event].name, [0, 0])
                    event_counts[0] += samples
                    event_counts[1] += period
        totals = [
            event._replace(
                samples=counts[event.name][0],
                period=counts[event.name][1],
                # It is not kept by interval, so the range is taken to have the usual periods.
                sum_squared_periods=event.sum_squared_periods
                * counts[event.name][1]
                / (event.period or 1),
            )
            for event in session.metadata.events
        ]
        return totals, untimed_count

    def list_notes(self, sessions: Sequence[Session]) -> list[str]:
        """Return the statement of the range that is used, and of the samples that it cannot place."""
        note = (
            f"--time uses {format_time_range(self.start / 1e9, self.end / 1e9)}, "
            f"in whole intervals of {format_interval(self.resolution)}"
        )
        note += ", from the start of each session" * self.has_several_origins
        if untimed_count := sum(self._get_event_totals(session)[1] for session in sessions):
            return [note, f"--time leaves out {format_count(untimed_count, 'sample')} with no time"]
        return [note]


def read_binned_summary(
    session: Session, segment: Segment, kind: str, bins: Sequence[int]
) -> Columns | None:
    """Return the stored summary `kind` by `bin`, given the `bins` of `session`, or None."""
    if axis := segment.read_time_axis():
        intervals = [*axis.map_intervals(get_time_axis(session)), NO_INTERVAL]
        return segment.read_time_summary(kind, [bins[index] for index in intervals])
    if (summary := segment.read_summary(kind, [True] * len(segment.images))) is None:
        return None
    summary["bin"] = [bins[NO_INTERVAL]] * len(summary["event"])
    return summary if bins[NO_INTERVAL] != OMITTED else dict.fromkeys(summary, ())
