"""The result of every report, and arithmetic on columns that needs no numpy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, islice
lazy import html
lazy from typing import Any

from opstore.model.column import STANDARD_COLUMNS, ColumnSpec
from opstore.model.metadata import EventTotal

COUNT_COLUMNS = ("samples", "period", "total_samples", "total_period")
_MIN_PENDING_ROWS = 50_000
_PRINTABLE_ASCII = bytes(range(32, 127))
_PREVIEW_ROW_COUNT, _PREVIEW_WIDTH = 20, 60


class LazyColumn(Sequence["Any"]):
    """The column `convert(values)`, of which only the rows that are read are converted."""

    def __init__(
        self, values: Sequence[Any], convert: Callable[[Sequence[Any]], list[Any]]
    ) -> None:
        self._values, self._convert = values, convert

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._convert(self._values[index])
        return self._convert([self._values[index]])[0]


class Table(Sequence[dict[str, "Any"]]):
    """Named columns of equal length. Iterating yields each row as a dictionary.

    It is a `Sequence`, which is what polars and pandas accept as a list of records.
    """

    def __init__(
        self,
        columns: Columns,
        sessions: Iterable[str] = (),
        notes: Iterable[str] = (),
        specs: Iterable[ColumnSpec] = (),
    ) -> None:
        # Renderers read these in batches, so that a `LazyColumn` is never converted whole.
        self.lazy_columns = columns
        self._own_specs = {spec.name: spec for spec in specs}
        self.sessions = list(sessions)
        self.notes = list(notes)
        # For each event, how many rows were cut from the end, and what they add up to.
        self.omitted: list[dict[str, Any]] = []
        self.events: dict[str, EventTotal] = {}
        # For each event, the period that is 100 percent.
        self.total_periods: dict[str, int] = {}
        self.title = ""
        # In a comparison, the change in elapsed, user and system time.
        self.run_totals: Table | None = None
        # The seconds that `--time` was rounded to.
        self.time_range: tuple[float, float] | None = None

    @property
    def columns(self) -> Columns:
        """The values of each column, by name."""
        for name, values in self.lazy_columns.items():
            if type(values) is LazyColumn:
                self.lazy_columns[name] = values[:]
        return self.lazy_columns

    @columns.setter
    def columns(self, columns: Columns) -> None:
        self.lazy_columns = columns

    @property
    def specs(self) -> list[ColumnSpec]:
        """The description of each column, in order. One that nothing describes is text."""
        specs_by_name = STANDARD_COLUMNS | self._own_specs
        return [specs_by_name.get(name) or ColumnSpec(name) for name in self.lazy_columns]

    def __len__(self) -> int:
        return count_rows(self.lazy_columns)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows())

    def __getitem__(self, index: int) -> dict[str, Any]:  # type: ignore[override]
        return {name: values[index] for name, values in self.columns.items()}

    def __repr__(self) -> str:
        lines = self._format_preview()
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        aligners = [str.ljust if spec.type == "text" else str.rjust for spec in self.specs]
        text_lines = (
            "  ".join(
                align(cell, width)
                for align, cell, width in zip(aligners, cells, widths, strict=True)
            ).rstrip()
            for cells in lines
        )
        return "\n".join([*text_lines, *self._list_preview_notes()])

    def _repr_html_(self) -> str:
        """Return the form that notebooks show."""
        heading, *rows = (list(map(html.escape, cells)) for cells in self._format_preview())
        body = "".join(f"<tr><td>{'</td><td>'.join(cells)}</td></tr>" for cells in rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._list_preview_notes())
        # The class keeps MathJax from reading the dollar signs in a name as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table><thead><tr><th>{"</th><th>".join(heading)}'
            f"</th></tr></thead><tbody>{body}</tbody></table>{notes}</div>"
        )

    def _format_preview(self) -> list[list[str]]:
        """Return the column names and the first rows, as printable text."""

        def format_cell(value: object) -> str:
            text = (
                "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
            )
            text = escape_control_characters(text)
            return text if len(text) <= _PREVIEW_WIDTH else f"{text[: _PREVIEW_WIDTH - 1]}…"

        rows = islice(self.rows(), _PREVIEW_ROW_COUNT)
        return [list(map(format_cell, row)) for row in (self.columns, *rows)]

    def _list_preview_notes(self) -> list[str]:
        size = f"[{len(self):,} rows x {len(self.columns)} columns]"
        return [size, *map(escape_control_characters, self.notes)]

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield each row as a tuple."""
        return zip(*self.columns.values(), strict=True)

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
        """Return a table of `rows`, with columns called `names`."""
        return cls(transpose_rows(names, rows))


def escape_control_characters(text: str) -> str:
    """Spell out control characters and bytes that are not UTF-8, so that a name stays text."""
    if text.isprintable():
        return text
    text = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def count_rows(columns: Columns) -> int:
    """Return the length of the columns."""
    return len(next(iter(columns.values()), ()))


def transpose_rows(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> Columns:
    """Return `rows` as columns called `names`."""
    values = list(zip(*rows, strict=True)) or [()] * len(names)
    return dict(zip(names, values, strict=True))


def take_values(values: Sequence[Any], indexes: Iterable[int]) -> list[Any]:
    """Return the values at `indexes`."""
    if isinstance(indexes, range) and indexes == range(len(values)):
        return list(values)
    if len(values) == 1 and isinstance(indexes, list) and not any(indexes):
        return [values[0]] * len(indexes)
    return [values[index] for index in indexes]


def is_constant_column(values: Sequence[Any]) -> bool:
    """Return whether there are `values`, and all are equal."""
    return bool(values) and values[0] == values[-1] and values.count(values[0]) == len(values)


def take_rows(columns: Columns, indexes: Sequence[int]) -> Columns:
    """Return the rows at `indexes`."""
    return {name: take_values(values, indexes) for name, values in columns.items()}


def filter_rows(columns: Columns, mask: Sequence[object]) -> Columns:
    """Return the rows for which `mask` is true."""
    return take_rows(columns, list(compress(range(len(mask)), mask)))


def concatenate_rows(parts: Sequence[Columns]) -> Columns:
    """Return the rows of all `parts`, with the columns of the first."""
    if len(parts) == 1:
        return parts[0]
    return {name: list(chain.from_iterable([part[name] for part in parts])) for name in parts[0]}


def aggregate_rows(parts: Sequence[Columns]) -> Columns:
    """Sum the count columns of rows that agree in all others, in order of first appearance."""
    columns = concatenate_rows(parts)
    keys = [name for name in columns if name not in COUNT_COLUMNS]
    row_by_key: dict[tuple[Any, ...], int] = {}
    rows = zip(*(columns[name] for name in keys), strict=True)
    row_indexes = [row_by_key.setdefault(row, len(row_by_key)) for row in rows]
    if len(row_by_key) == len(row_indexes):
        return columns
    result = transpose_rows(keys, row_by_key)
    for name in columns.keys() - keys:
        sums = [0] * len(row_by_key)
        for row_index, value in zip(row_indexes, columns[name], strict=True):
            sums[row_index] += value
        result[name] = sums
    return {name: result[name] for name in columns}


class RowAccumulator:
    """Computes `aggregate_rows` of a stream of parts, in memory that its result bounds."""

    __slots__ = ("_pending_row_count", "parts")

    def __init__(self) -> None:
        self.parts: list[Columns] = []
        self._pending_row_count = 0

    def add_rows(self, rows: Columns) -> None:
        """Add `rows` to `parts`, and sum these once the later ones outweigh the first."""
        self._pending_row_count += count_rows(rows) if self.parts else 0
        self.parts.append(rows)
        if self._pending_row_count > max(4 * count_rows(self.parts[0]), _MIN_PENDING_ROWS):
            self.parts, self._pending_row_count = [aggregate_rows(self.parts)], 0


type Columns = dict[str, Sequence[Any]]


def is_plain_text(values: Sequence[Any], special_characters: bytes = b"") -> bool:
    """Return whether all `values` are strings of printable ASCII without `special_characters`."""
    try:
        text = "".join(values)
    except TypeError:
        return False
    plain_characters = _PRINTABLE_ASCII.translate(None, special_characters)
    return text.isascii() and not text.encode().translate(None, plain_characters)


def escape_column(values: Sequence[Any]) -> Sequence[Any]:
    """Return `values` with the control characters of each string escaped."""
    if is_plain_text(values) or str not in set(map(type, values)):
        return values
    return [
        escape_control_characters(value) if isinstance(value, str) else value for value in values
    ]
