"""A flame graph as a static SVG image, for a README or a ticket."""

from collections.abc import Iterator
from html import escape
from zlib import crc32

from opstore.export.events import get_single_event
from opstore.export.labels import Labeler
from opstore.model.metadata import EventTotal
from opstore.query.execution import QueryExecution
from opstore.reports.calltree import Function
from opstore.reports.flamegraph import (
    COLOURS,
    PRUNED,
    build_flame_tree,
    classify_frame,
    layout_flame_graph,
)
from opstore.store.files import open_output_file
from opstore.table import Table, escape_control_characters
from opstore.units import format_amount, format_total

_WIDTH, _MARGIN, _HEADER_HEIGHT, _ROW_HEIGHT = 1200, 10, 34, 17
_CHARACTER_WIDTH = 6.7
_MIN_LABELED_WIDTH = 30
_MAX_FRAMES = 5000
_HATCHING = (
    '<pattern id="pruned" width="4" height="4" patternUnits="userSpaceOnUse">'
    '<path d="M0 4L4 0" stroke="#999"/></pattern>'
)


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write a flame graph to `path`. The selection must have one event."""
    event = get_single_event(execution, "flame graph")
    with open_output_file(path, force) as file:
        file.write("\n".join(_render_elements(execution, event)).encode())


def _render_elements(execution: QueryExecution, event: EventTotal) -> Iterator[str]:
    call_tree = build_flame_tree(execution)
    samples, period = call_tree.compute_self_costs(event.name)
    graph = layout_flame_graph(
        call_tree.tree, {"samples": samples, "period": period}, 1 / _WIDTH, _MAX_FRAMES
    )
    total_period = int(period.sum())
    scale = (_WIDTH - 2 * _MARGIN) / (total_period or 1)
    height = _HEADER_HEIGHT + _ROW_HEIGHT * (int(graph["depth"].max(initial=0)) + 1) + _MARGIN
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="monospace" font-size="11">{_HATCHING}'
        '<rect width="100%" height="100%" fill="#fff"/>'
    )
    first, *others = execution.profile.list_session_names()
    title = (
        f"{first.rpartition('/')[2]}{f' and {len(others)} more' * bool(others)}: {event.name}, "
        f"{format_total(event.name, int(samples.sum()), total_period, event.unit)}"
    )
    yield f'<text x="{_MARGIN}" y="21" font-size="14">{escape(escape_control_characters(title))}</text>'
    kinds = {"pruned"} if PRUNED in graph["function"] else set()
    is_labeled = (graph["function"] != PRUNED) & (graph["period"] * scale >= _MIN_LABELED_WIDTH)
    labeler = Labeler(
        escape_control_characters(call_tree.functions[index].name)
        for index in graph["function"][is_labeled].tolist()
    )
    for frame in Table({name: column.tolist() for name, column in graph.items()}):
        function = None if frame["function"] == PRUNED else call_tree.functions[frame["function"]]
        kinds |= {classify_frame(function)} if function else set()
        amount = format_amount(event.name, frame["samples"], frame["period"])
        cost = f"{amount}, {frame['period'] / event.period:.2%}"
        x, y = _MARGIN + frame["start"] * scale, _HEADER_HEIGHT + frame["depth"] * _ROW_HEIGHT
        yield _render_frame(function, cost, x, y, frame["period"] * scale, labeler)
    for index, kind in enumerate(sorted(kinds, reverse=True), -len(kinds)):
        x = _WIDTH + 72 * index
        yield f'<rect x="{x}" y="12" width="10" height="10" fill="{_get_fill(kind)}"/>'
        yield f'<text x="{x + 14}" y="21">{kind}</text>'
    yield "</svg>\n"


def _render_frame(
    function: Function | None, cost: str, x: float, y: int, width: float, labeler: Labeler
) -> str:
    name = escape_control_characters(function.name) if function else "[pruned]"
    fill = (
        _get_fill(classify_frame(function), crc32(name.encode()) % 11 - 5)
        if function
        else _get_fill("pruned")
    )
    label = ""
    if function and width >= _MIN_LABELED_WIDTH:
        text = labeler.fit_label(name, int((width - 6) / _CHARACTER_WIDTH))
        label = f'<text x="{x + 3:.1f}" y="{y + 12}">{escape(text)}</text>'
    return (
        f"<g><title>{escape(name)} ({cost})</title>"
        f'<rect x="{x:.1f}" y="{y}" width="{width - 0.5 * (width > 2):.1f}" height="{_ROW_HEIGHT - 1}" '
        f'fill="{fill}"/>{label}</g>'
    )


def _get_fill(kind: str, shade: int = 0) -> str:
    if kind == "pruned":
        return "url(#pruned)"
    hue, saturation, lightness = COLOURS[kind]
    return f"hsl({hue + shade},{saturation}%,{lightness + shade}%)"
