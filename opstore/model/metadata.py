"""What a session's header says about it."""

import os
lazy from collections.abc import Sequence
lazy from typing import Literal

from opstore.model.record import Record
from opstore.model.time_axis import TimeAxis

type CallData = Literal["", "arcs", "stacks"]
type Numbers = Sequence[int]
type Texts = Sequence[str]


UNFINISHED = "it is being recorded, or its recorder was killed"
"""The value of `incomplete` until a recorder finishes the session."""


class Event(Record):
    name: str
    unit: str


OFF_CPU_EVENT = Event("off-cpu", "nanoseconds")
WALL_CLOCK_EVENT = Event("wall-clock", "nanoseconds")
OFF_CPU_IMAGE = "[off-cpu]"
"""The image of waits that have no stack. Its symbols give the reason."""
DURATION_EVENTS = (OFF_CPU_EVENT.name, WALL_CLOCK_EVENT.name)
"""The events whose samples are waits of any length, so that a count of them measures no cost."""


class EventTotal(Record):
    name: str
    unit: str
    samples: int = 0
    period: int = 0
    sum_squared_periods: float = 0

    def add_counts(self, other: EventTotal) -> EventTotal:
        """Return this total plus the counts of `other`."""
        return self._replace(
            samples=self.samples + other.samples,
            period=self.period + other.period,
            sum_squared_periods=self.sum_squared_periods + other.sum_squared_periods,
        )


class ImageTotals(Record):
    """Columns with one row for each event, image name and build."""

    event: Texts = ()
    image: Texts = ()
    build: Texts = ()
    samples: Numbers = ()
    period: Numbers = ()


class RunTotals(Record):
    """What the recorded command and the children that it waited for took, in seconds."""

    elapsed: float
    user: float
    system: float
    status: int
    """As a shell gives it: 128 plus the number of a fatal signal."""


class SessionMetadata(Record):
    """The description in a session's header. docs/format.md defines each field."""

    id: str
    labels: frozendict[str, str] = frozendict()
    host: str = ""
    kernel: str = ""
    arch: str = ""
    cpu: str = ""
    program: str = ""
    started: float = 0
    ended: float = 0
    duration: float = 0
    incomplete: str = ""
    calls: CallData = ""
    events: tuple[EventTotal, ...] = ()
    counters: frozendict[str, int] = frozendict()
    sample_labels: tuple[str, ...] = ()
    inputs: frozendict[str, int] = frozendict()
    default_event: str = ""
    recorder: str = ""
    partly_dated: bool = False
    files_kept: bool = False
    time_axis: TimeAxis | None = None
    run: RunTotals | None = None


def generate_id() -> str:
    """Return a random id for a session, a recording or an image."""
    return os.urandom(8).hex()
