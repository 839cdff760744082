"""What a column of a report means, so that renderers need not infer it from names or values."""

lazy from typing import Literal

from opstore.model.record import Record

type ColumnType = Literal["text", "integer", "float", "boolean", "address"]
type ColumnUnit = Literal["", "percent", "percent_change", "bytes", "event"]
"""`event` is the unit of the row's event, such as nanoseconds."""
type ColumnRole = Literal[
    "attribute",  # Anything that has no special treatment.
    "self",  # A row's own cost.
    "inclusive",  # Its cost with callees.
    "rate",  # Its cost per second.
    "machine",  # For programs only.
    "event",  # Rows are grouped into a section for each value.
    "unit",
    "identifier",  # Never shortened.
    "description",  # Left out of a narrow terminal if it is the same in every row.
    "time",
    "interval",  # The start of a row, in seconds.
    "verdict",
    "image",
    "build",
    "symbol",
    "file",
    "line",
    "inline_chain",
    "depth",  # Shown as the indentation of the symbol.
    "relation",  # Whether the row is a caller or a callee.
    "related_image",
    "related_symbol",
]


class ColumnSpec(Record):
    name: str
    type: ColumnType = "text"
    unit: ColumnUnit = ""
    role: ColumnRole = "attribute"


STANDARD_COLUMNS = frozendict(
    (spec.name, spec)
    for spec in (
        ColumnSpec("samples", "integer", role="self"),
        ColumnSpec("percent", "float", "percent", "self"),
        ColumnSpec("period", "integer", "event", "machine"),
        ColumnSpec("total_samples", "integer", role="inclusive"),
        ColumnSpec("total_percent", "float", "percent", "inclusive"),
        ColumnSpec("total_period", "integer", "event", "machine"),
        ColumnSpec("inlined_samples", "integer"),
        ColumnSpec("per_second", "float", "event", "rate"),
        ColumnSpec("event", role="event"),
        ColumnSpec("unit", role="unit"),
        *(ColumnSpec(name, "integer") for name in ("pid", "tid", "cpu")),
        ColumnSpec("image", role="image"),
        ColumnSpec("build", role="build"),
        ColumnSpec("symbol", role="symbol"),
        ColumnSpec("symbol_address", "address", role="machine"),
        ColumnSpec("address", "address"),
        ColumnSpec("file", role="file"),
        ColumnSpec("line", "integer", role="line"),
        ColumnSpec("loop", "boolean"),
        ColumnSpec("inlined_into", role="inline_chain"),
        ColumnSpec("depth", "integer", role="depth"),
        ColumnSpec("relation", role="relation"),
        ColumnSpec("other_image", role="related_image"),
        ColumnSpec("other_symbol", role="related_symbol"),
        *(ColumnSpec(name, "float", "event") for name in ("before", "after")),
        *(
            ColumnSpec(name, "float", "percent_change")
            for name in ("change_percent", "low", "high")
        ),
        ColumnSpec("verdict", role="verdict"),
        ColumnSpec("name", role="identifier"),
        ColumnSpec("size", "integer", "bytes"),
        ColumnSpec("started", role="time"),
        ColumnSpec("duration", "float"),
        ColumnSpec("time", "float", role="interval"),
        *(ColumnSpec(name, role="description") for name in ("host", "events", "program")),
    )
)
"""The documented columns. A report passes its own spec for any other, and for a label's."""
