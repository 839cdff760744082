"""What people are shown of a table: which columns, under what title, with what last line."""

from functools import cached_property, partial
lazy from collections.abc import Iterator, Sequence
lazy from typing import Any

from opstore.model.metadata import DURATION_EVENTS
from opstore.render.batches import format_batch, format_distinct
from opstore.table import escape_control_characters, is_constant_column, is_plain_text
from opstore.units import (
    format_amount,
    format_cost,
    format_count,
    format_size,
    format_time_range,
    format_total,
)
lazy from opstore.model.column import ColumnSpec
lazy from opstore.render.batches import Cells
lazy from opstore.table import Table

_MAX_SESSION_NAMES = 4
# Names are long, so they go last.
_TRAILING_ROLES = ("image", "build", "symbol", "file", "line", "inline_chain")
_ARROWS = {"caller": "    <- ", "callee": "    -> "}
_TOTAL_ROW = "[total]"
_TIME_COLUMNS = {
    "samples": ("period", "duration"),
    "total_samples": ("total_period", "total duration"),
}

type SpecColumns = dict[ColumnSpec, Sequence[Any]]


class Column:
    """The heading and the formatted cells of one column."""

    def __init__(self, spec: ColumnSpec, values: Sequence[Any], event_units: Sequence[str]) -> None:
        self.spec = spec
        self.values = values
        self.is_number = spec.type != "text"
        heading = spec.name.replace("_percent", " %").replace("_", " ")
        self.heading = escape_control_characters(heading)
        self._unformatted = values
        if spec.unit == "event" and event_units:
            self._unformatted = [
                "" if value is None else format_cost(value, unit)
                for value, unit in zip(values, event_units, strict=True)
            ]

    @cached_property
    def cells(self) -> Sequence[str]:
        """The text of every row."""
        return self._format_values(self._unformatted)

    def format_rows(self, rows: slice) -> Cells:
        """Return the text of the batch `rows`."""
        return format_batch(self._unformatted[rows], self._format_values)

    def _format_values(self, values: Sequence[Any]) -> Sequence[str]:
        if is_plain_text(values):
            return values
        return format_distinct(values, partial(_format_cell, self.spec))


def _format_cell(spec: ColumnSpec, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return escape_control_characters(value)
    if spec.role == "interval":
        return f"{value:.3f}" if value == round(value, 3) else f"{value:.6f}"
    match spec.unit:
        case "percent_change":
            return f"{value:+.1f}%"
        case "percent":
            return f"{value:.2f}%"
        case "bytes":
            return format_size(value)
    if isinstance(value, float):
        return f"{value:.2f}" if value >= 1 or not value else f"{value:.3g}"
    return str(value)


def _indent_symbols(columns: SpecColumns, by_role: dict[str, ColumnSpec]) -> None:
    """Replace the columns that place a row in a tree or a call graph by indenting its symbol."""
    if "depth" in by_role:
        pairs = zip(columns.pop(by_role["depth"]), columns[by_role["symbol"]], strict=True)
        columns[by_role["symbol"]] = [" " * depth + symbol for depth, symbol in pairs]
    if "relation" not in by_role:
        return
    arrows = [_ARROWS.get(relation, "") for relation in columns.pop(by_role["relation"])]
    for role in ("image", "symbol"):
        related_names = columns.pop(by_role[f"related_{role}"])
        columns[by_role[role]] = [
            arrow * (role == "symbol") + related if arrow else name
            for arrow, name, related in zip(
                arrows, columns[by_role[role]], related_names, strict=True
            )
        ]
    for spec, values in columns.items():
        if spec.role == "self":
            pairs = zip(arrows, values, strict=True)
            columns[spec] = [None if arrow else value for arrow, value in pairs]
    del columns[by_role.pop("build")]


def _replace_sample_counts(columns: SpecColumns) -> SpecColumns:
    """Return `columns` with the time of each row where its sample count was."""
    values_by_name = {spec.name: values for spec, values in columns.items()}
    new_columns: SpecColumns = {}
    for spec, values in columns.items():
        source_name, heading = _TIME_COLUMNS.get(spec.name, ("", ""))
        if source_name in values_by_name:
            new_columns[spec._replace(name=heading, unit="event")] = values_by_name[source_name]
        else:
            new_columns[spec] = values
    return new_columns


def _select_event_columns(columns: SpecColumns, by_role: dict[str, ColumnSpec]) -> list[ColumnSpec]:
    """Return the columns that people are shown of one event's rows, in order."""
    hidden_roles = {"machine", "unit", "event", "build"}
    if "build" in by_role and not is_constant_column(columns[by_role["build"]]):
        builds = set(zip(columns[by_role["image"]], columns[by_role["build"]], strict=True))
        if len(builds) > len({image for image, _ in builds}):
            hidden_roles.remove("build")
    if {"verdict", "symbol"} <= by_role.keys() and set(columns[by_role["symbol"]]) <= {
        "",
        _TOTAL_ROW,
    }:
        columns[by_role["image"]] = [image or _TOTAL_ROW for image in columns[by_role["image"]]]
        hidden_roles.add("symbol")
    ranks = {"interval": -3, "inclusive": -2} | {
        role: rank for rank, role in enumerate(_TRAILING_ROLES)
    }
    visible = [spec for spec in columns if spec.role not in hidden_roles]
    return sorted(visible, key=lambda spec: ranks.get(spec.role, -1))


class Section:
    """The rows of one event, or of a table that has no events."""

    def __init__(self, table: Table, event: str | None, rows: slice) -> None:
        self.row_count = len(range(len(table))[rows])
        columns = {spec: table.lazy_columns[spec.name] for spec in table.specs}
        if self.row_count < len(table):
            columns = {spec: values[rows] for spec, values in columns.items()}
        if event in DURATION_EVENTS:
            columns = _replace_sample_counts(columns)
        by_role: dict[str, ColumnSpec] = {spec.role: spec for spec in columns}
        self.is_tree = "depth" in by_role or "relation" in by_role
        _indent_symbols(columns, by_role)
        self.title = "" if event is None else format_event_title(table, event)
        specs = list(columns) if event is None else _select_event_columns(columns, by_role)
        event_units = columns[by_role["unit"]] if "unit" in by_role else ()
        self.columns = [Column(spec, columns[spec], event_units) for spec in specs]
        omitted = next((entry for entry in table.omitted if entry["event"] == event), None)
        self.footer = format_omitted_rows(omitted) if omitted else ""


def format_event_title(table: Table, event: str) -> str:
    """Return the name of `event` with its totals."""
    title = escape_control_characters(event)
    if total := table.events.get(event):
        title += f": {format_total(event, total.samples, total.period, total.unit)}"
    return title


def format_omitted_rows(omitted: dict[str, Any]) -> str:
    """Return the last line for an entry of `Table.omitted`."""
    text = f"... {format_count(omitted['rows'], 'more row')}"
    if "samples" in omitted:
        amount = format_amount(omitted["event"], omitted["samples"], omitted["period"])
        text += f": {amount}, {omitted['percent']:.2f}%"
    return text


def iter_sections(table: Table) -> Iterator[Section]:
    """Yield a section for each event. The rows of one event are adjacent in `table`."""
    if table.run_totals:
        yield from iter_sections(table.run_totals)
    events = next(
        (table.lazy_columns[spec.name] for spec in table.specs if spec.role == "event"), None
    )
    if events is None:
        yield Section(table, None, slice(None))
        return
    start, shown_events = 0, set()
    while start < len(events):
        end = start + events.count(event := events[start])
        shown_events.add(event)
        yield Section(table, event, slice(start, end))
        start = end
    for entry in table.omitted:
        if entry["event"] not in shown_events:
            yield Section(table, entry["event"], slice(0))


def format_sessions_line(table: Table) -> str:
    """Return the title of `table`, or else the names of its sessions, and its time range."""
    line = _format_sessions(table)
    return f"{line}; {format_time_range(*table.time_range)}" if table.time_range else line


def _format_sessions(table: Table) -> str:
    names = table.sessions
    if table.title:
        return escape_control_characters(table.title)
    if len(names) > _MAX_SESSION_NAMES:
        return escape_control_characters(f"{len(names):,} sessions: {names[0]} ... {names[-1]}")
    return (
        escape_control_characters(f"session{'s' * (len(names) > 1)}: {', '.join(names)}")
        if names
        else ""
    )
