"""Turning rows of counts into a report: order, percentages and omitted rows."""

from itertools import compress, islice
from operator import lt
lazy from collections.abc import Collection, Mapping, Sequence
lazy from typing import Any

from opstore.errors import NoMatchError
from opstore.model.column import ColumnSpec
from opstore.model.metadata import DURATION_EVENTS
from opstore.model.record import Record
from opstore.model.time_axis import NO_INTERVAL
from opstore.reports.diagnostics import list_session_warnings
from opstore.table import (
    LazyColumn,
    Table,
    count_rows,
    filter_rows,
    is_constant_column,
    take_rows,
    take_values,
)
lazy from opstore.model.context import NO_ID
lazy from opstore.query.execution import QueryExecution
lazy from opstore.table import Columns

_TIE_BREAKERS = ("image", "build", "symbol_address", "symbol", "address", "file", "line")
_STANDARD_KEYS = ("image", "symbol", "address", "file", "line", "pid", "tid", "cpu", "time")
_SCHEDULER_SYMBOLS = ("schedule", "__schedule")
_COUNTS = ("samples", "period", "total_samples", "total_period", "event")


class RowLimit(Record):
    """Which rows to show: at most `top` for each event, none under `threshold` percent."""

    top: int | None = None
    threshold: float = 0
    relative: bool = False
    """Whether percentages are of the selected rows instead of the event's total."""


def rank_rows(
    execution: QueryExecution,
    rows: Columns,
    keys: Sequence[str],
    limit: RowLimit,
    extra_columns: Sequence[str] = (),
    remainders: Mapping[str, tuple[int, int, int]] = {},
) -> Table:
    """Return `rows` sorted by event and cost, within `limit`. No rows is a `NoMatchError`.

    The columns are the counts, `keys`, `extra_columns`, then the unit and the build. `remainders`
    has, by event, the number, samples and period of any further rows, all beyond `limit`.
    """
    if not count_rows(rows):
        raise NoMatchError("no samples match the selection")
    events = execution.profile.sum_event_totals()
    cost = "total_period" if "total_period" in rows else "period"
    parts, total_periods = [], {}
    omitted: list[dict[str, Any]] = []
    for name, event in events.items():
        event_rows = (
            rows
            if len(events) == 1
            else filter_rows(rows, [event_name == name for event_name in rows["event"]])
        )
        other_count, other_samples, other_period = remainders.get(name, (0, 0, 0))
        all_counts: Columns = {
            "samples": [sum(event_rows["samples"]), other_samples],
            "period": [sum(event_rows["period"]), other_period],
        }
        total_period = total_periods[name] = (
            sum(all_counts["period"]) if limit.relative else event.period
        ) or 1
        shown = _take_largest(event_rows, cost, limit.top, limit.threshold * total_period / 100)
        shown["percent"] = compute_percents(shown["period"], total_period)
        if cost == "total_period":
            shown["total_percent"] = compute_percents(shown[cost], total_period)
        shown["unit"] = [event.unit] * count_rows(shown)
        parts.append(shown)
        omitted += summarize_omitted_rows(
            name,
            count_rows(event_rows) + other_count - count_rows(shown),
            all_counts,
            shown,
            total_period,
        )

    order = ["samples", "percent", "period", "event", *keys, *extra_columns, "unit"]
    order += [name for name in ("build", "symbol_address") if name in rows and name not in order]
    # A label may have the name of a documented column, such as `size` or `depth`.
    label_specs = [ColumnSpec(key) for key in keys if key not in _STANDARD_KEYS]
    columns: Columns = {
        name: parts[0][name] if len(parts) == 1 else [v for p in parts for v in p[name]]
        for name in order
    }
    warnings = [
        *execution.list_warnings(),
        *list_session_warnings(execution.profile.sessions, "symbol" in rows),
    ]
    if cost == "period" and _is_led_by_scheduler(columns, events):
        warnings.append(
            "waits end in the scheduler: --inclusive or --hide '[kernel]' shows the code that waited"
        )
    table = Table(columns, execution.profile.list_session_names(), warnings, label_specs)
    for spec in table.specs:
        columns[spec.name] = _format_values(spec, columns[spec.name])
    table.omitted, table.events, table.total_periods = omitted, events, total_periods
    table.time_range = execution.profile.get_used_time_range()
    return table


def _is_led_by_scheduler(columns: Columns, event_names: Collection[str]) -> bool:
    """Return whether the first symbol of `off-cpu` or `wall-clock` is the kernel's `schedule`."""
    events = columns["event"]
    first_rows = [events.index(n) for n in DURATION_EVENTS if n in event_names and n in events]
    return "symbol" in columns and any(
        columns["symbol"][row] in _SCHEDULER_SYMBOLS for row in first_rows
    )


def compute_tie_order(rows: Columns) -> list[int]:
    """Return the order of rows of equal cost. It takes linear time if `rows` are in it."""
    other_names = [name for name in rows if name not in _TIE_BREAKERS and name not in _COUNTS]
    columns = [rows[name] for name in (*_TIE_BREAKERS, *sorted(other_names)) if name in rows]
    columns = [values for values in columns if not is_constant_column(values)]
    if not columns or all(map(lt, columns[0], islice(columns[0], 1, None), strict=False)):
        return list(range(count_rows(rows)))
    ties = list(zip(*columns, strict=True))
    return sorted(range(len(ties)), key=ties.__getitem__)


def _take_largest(rows: Columns, cost: str, top: int | None, min_cost: float) -> Columns:
    costs = rows[cost]
    if top is not None and top < len(costs):
        min_cost = max(min_cost, sorted(costs)[-top] if top else float("inf"))
    if min_cost:
        rows = take_rows(
            rows, list(compress(range(len(costs)), [value >= min_cost for value in costs]))
        )
    order = compute_tie_order(rows)
    if cost != "period":
        order.sort(key=rows["period"].__getitem__, reverse=True)
    order.sort(key=rows[cost].__getitem__, reverse=True)
    order = order[:top]
    return {
        name: [values[0]] * len(order) if is_constant_column(values) else take_values(values, order)
        for name, values in rows.items()
    }


def compute_percent(period: int, total_period: int) -> float:
    """Return `period` as a percentage of `total_period`, to the precision of every report."""
    return round(100 * period / (total_period or 1), 6)


def compute_percents(periods: Sequence[int], total_period: int) -> list[float]:
    """Return `compute_percent` of each period, computing it once per distinct value."""
    percents = {period: compute_percent(period, total_period) for period in set(periods)}
    return [percents[period] for period in periods]


def summarize_omitted_rows(
    event: str,
    row_count: int,
    all_rows: Columns | None = None,
    shown_rows: Columns | None = None,
    total_period: int = 0,
) -> list[dict[str, Any]]:
    """Return the entry of `Table.omitted` for `row_count` rows of `event`; none if that is 0.

    With `all_rows` and `shown_rows`, the entry has the difference of their costs.
    """
    if not row_count:
        return []
    cost = {}
    if all_rows and shown_rows:
        samples, period = (sum(all_rows[n]) - sum(shown_rows[n]) for n in ("samples", "period"))
        cost = {
            "samples": samples,
            "percent": compute_percent(period, total_period),
            "period": period,
        }
    return [cost | {"event": event, "rows": row_count}]


def _format_addresses(addresses: Sequence[int]) -> list[str]:
    # One `%` for all values takes half the time of an f-string for each.
    return ("%x " * len(addresses) % tuple(addresses)).split()


def _format_values(spec: ColumnSpec, values: Sequence[Any]) -> Sequence[Any]:
    if spec.type == "address":
        return LazyColumn(values, _format_addresses)
    if spec.role == "interval":
        return [None if value == NO_INTERVAL else value / 1e9 for value in values]
    if spec.name in ("pid", "tid", "cpu"):
        return [None if value == NO_ID else value for value in values]
    return values
