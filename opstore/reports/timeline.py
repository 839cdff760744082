"""Cost over time: a row for each interval, and the chart that a terminal draws of them."""

from itertools import groupby
lazy from collections.abc import Sequence
lazy from statistics import median

from opstore.model.chart import Chart, Lane, Peak
from opstore.model.context import CONTEXT_FIELDS, NO_ID
from opstore.model.image import KERNEL
from opstore.model.metadata import DURATION_EVENTS
from opstore.model.time_axis import NO_INTERVAL
from opstore.query.aggregate import get_column_name, query_rows
from opstore.query.execution import QueryExecution
from opstore.reports.ranking import RowLimit, rank_rows
from opstore.table import aggregate_rows, concatenate_rows, filter_rows, take_rows
lazy from opstore.table import Columns, Table

_MAX_PEAKS_PER_LANE = 3
_MIN_PEAK_SHARE = 0.01
"""The share of its chart's total below which a peak is not named."""
_MIN_PEAK_RATIO = 1.5
"""How far above a lane's median its maximum must be for the lane to have peaks."""

type _LaneKey = tuple[object, ...]


def report_timeline(execution: QueryExecution, by: Sequence[str], limit: RowLimit) -> Table:
    """Return the cost of each interval and combination of the other keys in `by`, in time order."""
    time_filter = execution.profile.get_time_filter()
    step = time_filter.round_step(execution.profile.query.time_step)
    rows = query_rows(execution, "images", by)
    if len(by) == 1 and rows["event"]:
        starts = range(time_filter.start, time_filter.end, step)
        events = sorted(set(rows["event"]))
        empty_rows: Columns = {
            "time": [*starts] * len(events),
            "event": [event for event in events for _ in starts],
            **dict.fromkeys(("samples", "period"), (0,) * (len(starts) * len(events))),
        }
        rows = aggregate_rows([rows, empty_rows])
    table = rank_rows(execution, rows, [get_column_name(key) for key in by], limit)
    keys = [
        (event, time is None, time or 0)
        for event, time in zip(table.columns["event"], table.columns["time"], strict=True)
    ]
    table.columns = take_rows(table.columns, sorted(range(len(keys)), key=keys.__getitem__))
    return table


def build_charts(
    execution: QueryExecution, by: Sequence[str], limit: RowLimit, max_columns: int
) -> tuple[Table, list[Chart]]:
    """Return a chart for each event, with a lane for each thread or each value of the other keys.

    The table has the lanes' totals. Without `--interval`, a chart has at most `max_columns` bars.
    """
    profile = execution.profile
    time_filter = profile.get_time_filter()
    min_step = -(-(time_filter.end - time_filter.start) // (max_columns * time_filter.resolution))
    step_seconds = profile.query.time_step or min_step * time_filter.resolution / 1e9
    step = time_filter.round_step(step_seconds)
    profile = profile._replace(query=profile.query._replace(time_step=step_seconds))
    keys = [key for key in by if key != "time"] or ["tid"]
    if keys == ["tid"]:
        keys = ["comm", "tid"]
    columns = list(map(get_column_name, keys))
    table = rank_rows(execution, query_rows(execution, "images", keys), columns, limit)
    starts = range(time_filter.start, time_filter.end, step)
    costs_by_lane: dict[_LaneKey, list[dict[str, int]]] = {
        (row["event"], *(NO_ID if row[name] is None else row[name] for name in columns)): [
            {} for _ in starts
        ]
        for row in table
    }
    if "tid" in keys:  # Only the threads that are drawn need their symbols.
        tids = frozenset(key[keys.index("tid") + 1] for key in costs_by_lane)
        values = (*profile.sample_filter.context_values, (CONTEXT_FIELDS.index("tid"), tids))
        profile = profile._replace(
            sample_filter=profile.sample_filter._replace(context_values=values)
        )
    rows = _query_peak_symbols(QueryExecution(profile, execution), [*keys, "time"])
    lane_keys = zip(*(rows[name] for name in ("event", *columns)), strict=True)
    for key, time, symbol, period in zip(
        lane_keys, rows["time"], rows["symbol"], rows["period"], strict=True
    ):
        if key in costs_by_lane and time != NO_INTERVAL:
            costs = costs_by_lane[key][min((time - starts.start) // step, len(starts) - 1)]
            costs[symbol] = costs.get(symbol, 0) + period
    charts = {name: Chart(event, starts, []) for name, event in table.events.items()}
    for row, (key, bins) in zip(table, costs_by_lane.items(), strict=False):
        name = " ".join(str(value) for value in key[1:] if value not in ("", NO_ID)) or "all"
        periods = [sum(costs.values()) for costs in bins]
        min_period = _MIN_PEAK_SHARE * table.total_periods[row["event"]]
        spans = [
            span
            for span in find_peaks(periods)
            if sum(periods[span.start : span.stop]) >= min_period
        ]
        peaks = [_describe_peak(span, bins) for span in spans]
        charts[row["event"]].lanes.append(Lane(name, row["percent"], periods, peaks))
    table.notes = list(dict.fromkeys([*execution.list_warnings(), *table.notes]))
    return table, [chart for chart in charts.values() if chart.lanes]


def _query_peak_symbols(execution: QueryExecution, by: Sequence[str]) -> Columns:
    """Return self costs by symbol. Every wait ends in the scheduler, so its user frame is taken."""
    profile = execution.profile
    rows = query_rows(execution, "symbols", by)
    is_wait = [event in DURATION_EVENTS for event in rows["event"]]
    if not any(is_wait):
        return rows
    stack_filter = profile.stack_filter._replace(hide=(*profile.stack_filter.hide, KERNEL))
    profile = profile._replace(
        query=profile.query._replace(stack_filter=stack_filter),
        image_names=profile.image_names | {KERNEL},
    )
    wait_rows = query_rows(QueryExecution(profile, execution), "symbols", by)
    return concatenate_rows(
        [
            filter_rows(rows, [not value for value in is_wait]),
            filter_rows(wait_rows, [event in DURATION_EVENTS for event in wait_rows["event"]]),
        ]
    )


def find_peaks(periods: Sequence[int]) -> list[range]:
    """Return the largest runs of bars that stand out from the median, in time order.

    A lane that is level has its busy runs instead.
    """
    middle, maximum = median(periods), max(periods)
    threshold = (middle + maximum) / 2 if maximum > _MIN_PEAK_RATIO * middle else 0
    spans = []
    for is_peak, group in groupby(range(len(periods)), lambda index: periods[index] > threshold):
        if is_peak:
            indexes = list(group)
            spans.append(range(indexes[0], indexes[-1] + 1))
    spans.sort(key=lambda span: -sum(periods[span.start : span.stop]))
    return sorted(spans[:_MAX_PEAKS_PER_LANE], key=lambda span: span.start)


def _describe_peak(span: range, bins: list[dict[str, int]]) -> Peak:
    totals: dict[str, int] = {}
    for index in span:
        for symbol, period in bins[index].items():
            totals[symbol] = totals.get(symbol, 0) + period
    symbol = max(sorted(totals), key=totals.__getitem__)
    return Peak(span, symbol, 100 * totals[symbol] / sum(totals.values()))
