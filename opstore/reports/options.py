"""The options that every registered report receives."""

from opstore.model.record import Record
from opstore.reports.flat import SymbolFilter
from opstore.reports.ranking import RowLimit

DEFAULT_THRESHOLD = 0.5
"""The percentage below which a call tree omits nodes."""


class ReportOptions(Record):
    """How a report groups, filters and limits its rows."""

    by: tuple[str, ...] = ("image",)
    symbol_filter: SymbolFilter = SymbolFilter()
    limit: RowLimit = RowLimit()
    explicit: frozenset[str] = frozenset()
    """The report flags that are set, and `top` and `threshold` if the user gave them."""
