"""`Query`: the immutable description of which samples to read."""

from opstore.model.record import Record
from opstore.model.time_axis import TimeRange
from opstore.query.selector import Selection
from opstore.query.stack_filter import StackFilter


class Query(Record):
    """A selection and the options that filter its samples.

    A new sample filter is a field here, which `sample_filter.py` resolves and applies. Every field
    is part of the result cache's key.
    """

    selection: Selection
    stack_filter: StackFilter = StackFilter()
    no_idle: bool = False
    allow_duplicates: bool = False
    """Whether to sum sessions even if they hold the same samples."""
    time_range: TimeRange | None = None
    time_step: float | None = None
    """The seconds in a row of a report by time. None is the resolution of the sessions."""
