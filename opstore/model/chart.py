"""A chart of cost over time, as a report builds it and a terminal draws it."""

from opstore.model.metadata import EventTotal
from opstore.model.record import Record


class Peak(Record):
    """Consecutive bars of a lane, and the symbol with the largest share of their self cost."""

    bars: range
    symbol: str
    percent: float


class Lane(Record):
    """The period in each bar of one thread, or of another group of samples."""

    name: str
    percent: float
    periods: list[int]
    peaks: list[Peak]


class Chart(Record):
    """The lanes of one event. Times are in nanoseconds."""

    event: EventTotal
    bar_starts: range
    lanes: list[Lane]
