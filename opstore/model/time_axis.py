"""The intervals by which a session keeps its counts."""

lazy from collections.abc import Iterable

from opstore.model.record import Record

DEFAULT_RESOLUTION = 10_000_000
DEFAULT_MAX_INTERVALS = 512
MAX_INTERVALS = 1 << 20
NO_INTERVAL = -1
_INTERVALS_PER_EPOCH = 10
_MAX_CLOCK_DRIFT = 1_000_000


class TimeAxis(Record):
    """Consecutive intervals of `resolution` that cover `length`. Times are in nanoseconds."""

    resolution: int = DEFAULT_RESOLUTION
    max_intervals: int = DEFAULT_MAX_INTERVALS
    """`resolution` is doubled until there are no more intervals than this."""
    length: int = 0
    start: int = 0
    """The start of the first interval since the Unix epoch, or 0 if it is unknown."""
    clock_start: int = 0
    """The same on the recording's clock, or 0 if the parts of a sum have different clocks."""
    series: str = ""
    """Shared by the epochs of one recording, which reports put on one axis."""

    @property
    def interval_count(self) -> int:
        """The number of intervals. The last may be shorter than `resolution`."""
        return -(-self.length // self.resolution)

    def extend_length(self, length: int) -> TimeAxis:
        """Return the axis with at least `length`, and the resolution that this requires."""
        length, resolution = max(length, self.length), self.resolution
        while length > resolution * self.max_intervals:
            resolution *= 2
        return self._replace(length=length, resolution=resolution)

    def get_offset(self, other: TimeAxis) -> int | None:
        """Return the start of `other` on this axis, or None if only one of them has a date."""
        if self.start and other.start:
            return other.start - self.start
        return None if self.start or other.start else other.clock_start - self.clock_start

    def map_intervals(self, target: TimeAxis) -> list[int]:
        """Return the interval of `target` that holds the middle of each one, or `NO_INTERVAL`."""
        offset = target.get_offset(self)
        if offset is None or offset < 0 or offset + self.length > target.length:
            return [NO_INTERVAL] * self.interval_count
        first_middle, last_index = offset + self.resolution // 2, target.interval_count - 1
        return [
            min((first_middle + index * self.resolution) // target.resolution, last_index)
            for index in range(self.interval_count)
        ]


class TimeRange(Record):
    """The bounds of `--time`, in seconds. None is the start or the end of the recording."""

    start: float | None = None
    end: float | None = None
    is_inverted: bool = False
    """Whether to select the samples outside the bounds."""


def create_time_axis(
    resolution_seconds: float | None, epoch_seconds: float | None = None
) -> TimeAxis | None:
    """Return an empty axis. A `resolution_seconds` of None is the default, and 0 is no axis."""
    if resolution_seconds is None:
        epoch_resolution = round((epoch_seconds or 0) * 1e9) // _INTERVALS_PER_EPOCH
        return TimeAxis(max(epoch_resolution, DEFAULT_RESOLUTION))
    if not resolution_seconds:
        return None
    return TimeAxis(max(round(resolution_seconds * 1e9), 1), MAX_INTERVALS)


def merge_time_axes(optional_axes: Iterable[TimeAxis | None]) -> TimeAxis | None:
    """Return the axis that covers the given ones. If any has a date, it covers only those."""
    axes = [axis for axis in optional_axes if axis]
    if not (axes := [axis for axis in axes if axis.start] or axes):
        return None
    first = min(axes, key=lambda axis: (axis.start, axis.clock_start))
    offsets = [first.get_offset(axis) or 0 for axis in axes]
    has_one_clock = all(
        abs(axis.clock_start - first.clock_start - offset) <= _MAX_CLOCK_DRIFT
        for axis, offset in zip(axes, offsets, strict=True)
    )
    return TimeAxis(
        max(axis.resolution for axis in axes),
        min(axis.max_intervals for axis in axes),
        start=first.start,
        clock_start=first.clock_start if has_one_clock else 0,
        series=first.series if all(axis.series == first.series for axis in axes) else "",
    ).extend_length(max(axis.length + offset for axis, offset in zip(axes, offsets, strict=True)))
