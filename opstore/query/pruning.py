"""Dropping the rows of a summary that `--top` will not show, before their ids become names."""

from heapq import nlargest
from itertools import compress

from opstore.encoding.top_symbols import Remainder
from opstore.table import Columns, concatenate_rows, count_rows, filter_rows, take_rows


def prune_summary(summary: Columns, top: int, event_count: int) -> tuple[Columns, list[Remainder]]:
    """Return each event's `top` costliest rows and any that tie, and each event's remainder."""
    parts, remainders = [], []
    for event in range(event_count):
        rows = summary
        if event_count > 1:
            rows = filter_rows(summary, [value == event for value in summary["event"]])
        periods = rows["period"]
        min_period = min(nlargest(top, periods), default=0)
        is_kept = map(min_period.__le__, periods)
        parts.append(kept := take_rows(rows, list(compress(range(len(periods)), is_kept))))
        samples, period = (sum(rows[name]) - sum(kept[name]) for name in ("samples", "period"))
        remainders.append((count_rows(rows) - count_rows(kept), samples, period))
    return concatenate_rows(parts), remainders
