"""Charts of cost over time on a terminal: a row of bars for each lane, and its peaks."""

lazy from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from opstore.model.chart import Chart, Lane
from opstore.render.layout import format_event_title, format_omitted_rows, format_sessions_line
from opstore.render.terminal import shorten_symbol
from opstore.table import Table, escape_control_characters
from opstore.units import format_interval

type Line = list[tuple[str, str]]

_LEVELS = " ▁▂▃▄▅▆▇█"
_NAME_WIDTH = 23
LABEL_WIDTH = _NAME_WIDTH + len(" 100.00% ")
_TICK_SPACING = 10
_MIN_BAR_COUNT = 20


def get_bar_count(width: int) -> int:
    """Return how many bars fit beside the labels in `width` cells."""
    return max(width - LABEL_WIDTH, _MIN_BAR_COUNT)


def format_bars(periods: Sequence[int], full_period: float) -> str:
    """Return a character for each period. Only a period of 0 is blank."""
    return "".join(
        _LEVELS[min(max(round(8 * period / full_period), 1), 8) if period else 0]
        for period in periods
    )


def format_chart_lines(table: Table, charts: Sequence[Chart], width: int) -> list[Line]:
    """Return lines of (text, style) pairs. Bars that do not fit in `width` continue below."""
    lines: list[Line] = [[(format_sessions_line(table), "dim")]]
    for chart in charts:
        step, bar_count = chart.bar_starts.step, get_bar_count(width)
        title = f"{format_event_title(table, chart.event.name)}; a bar is {format_interval(step)}"
        lines += [[]] * (chart is not charts[0]) + [[(title, "bold")]]
        # A thread that is busy for a whole bar fills it.
        min_scale = step if chart.event.unit == "nanoseconds" else 1
        full_period = max(min_scale, *(max(lane.periods) for lane in chart.lanes))
        for first in range(0, len(chart.bar_starts), bar_count):
            bars = slice(first, first + bar_count)
            lines.append(
                [(" " * LABEL_WIDTH + _format_ticks(chart.bar_starts[bars], bar_count), "dim")]
            )
            lines += [_format_lane(lane, bars, full_period) for lane in chart.lanes]
        lines += [
            [(format_omitted_rows(entry) + " (--top N shows more)", "dim")]
            for entry in table.omitted
            if entry["event"] == chart.event.name
        ]
        if any(lane.peaks for lane in chart.lanes):
            lines += _format_peaks(chart, width)
    return lines


def _format_ticks(starts: range, max_width: int) -> str:
    text = ""
    for index in range(0, len(starts), _TICK_SPACING):
        label = f"|{round(starts[index] / 1e9, 3):.10g}s"
        if len(text) <= index <= max_width - len(label):
            text = text.ljust(index) + label
    return text


def _format_name(lane: Lane) -> str:
    name = escape_control_characters(lane.name)
    if cell_len(name) > _NAME_WIDTH:
        name = "…" + name[1 - _NAME_WIDTH :]
    return set_cell_size(name, _NAME_WIDTH)


def _format_lane(lane: Lane, bars: slice, full_period: int) -> Line:
    line = [(_format_name(lane), "cyan"), (f" {lane.percent:6.2f}% ", "")]
    peak_bars = {index for peak in lane.peaks for index in peak.bars}
    characters = enumerate(format_bars(lane.periods[bars], full_period).rstrip(), bars.start)
    return line + [(bar, "yellow" if index in peak_bars else "blue") for index, bar in characters]


def _format_peaks(chart: Chart, width: int) -> list[Line]:
    peaks = [(peak, lane) for lane in chart.lanes for peak in lane.peaks]
    peaks.sort(key=lambda pair: pair[0].bars.start)
    step, ranges = chart.bar_starts.step, []
    for peak, _ in peaks:
        start = chart.bar_starts[peak.bars.start]
        end = start + len(peak.bars) * step
        ranges.append(f"{round(start / 1e9, 6):.12g},{round(end / 1e9, 6):.12g}")
    range_width = max(map(len, ["--time", *ranges]))
    lines: list[Line] = [
        [],
        [(f"{'peak of':{_NAME_WIDTH}} {'--time':{range_width}}  top symbol", "dim")],
    ]
    for (peak, lane), text in zip(peaks, ranges, strict=True):
        prefix = f" {text:{range_width}}  {peak.percent:3.0f}% "
        symbol_width = max(width - _NAME_WIDTH - len(prefix), 1)
        symbol = shorten_symbol(escape_control_characters(peak.symbol), symbol_width)
        symbol = set_cell_size(symbol, min(cell_len(symbol), symbol_width))
        lines.append([(_format_name(lane), "cyan"), (prefix, ""), (symbol, "bold")])
    return lines
