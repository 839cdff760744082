"""Tables for programs: every row and column, with names that stay text."""

import io
from functools import partial
from itertools import repeat
lazy import csv
lazy import json
lazy from collections.abc import Iterator, Sequence
lazy from html import escape
lazy from typing import Any, TextIO

from opstore.model.column import ColumnSpec
from opstore.render.batches import format_batch, format_distinct, iter_batches, join_rows
from opstore.table import count_rows, escape_column, is_constant_column, is_plain_text
lazy from opstore.render.batches import Cells
lazy from opstore.table import Columns, Table

_FORMULA_STARTS = ("=", "+", "-", "@")


def _format_separated_column(
    spec: ColumnSpec, separator: str, values: Sequence[Any]
) -> Sequence[str]:
    """Return the fields of a column of CSV or TSV."""
    if is_plain_text(values, "".join(['"', separator, *_FORMULA_STARTS]).encode()):
        return values
    is_percent = spec.unit.startswith("percent") and spec.name.endswith("percent")

    def format_cell(value: object) -> str:
        if isinstance(value, str):
            # A spreadsheet would run a cell that starts as a formula does.
            return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
        if isinstance(value, float) and is_percent:
            return f"{value:.6f}"
        return "" if value is None else str(value)

    cells = format_distinct(escape_column(values), format_cell)
    if is_plain_text(cells, f'"{separator}'.encode()):
        return cells
    # Each row has a second field, because `csv` quotes an empty field that is alone in its row.
    writer = csv.writer(buffer := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerows(zip(cells, repeat(""), strict=False))
    return buffer.getvalue().split(f"{separator}\n")[:-1]


def write_separated(table: Table, output: TextIO, separator: str) -> None:
    """Write CSV or TSV in which no cell can run as a spreadsheet formula."""
    headings = _format_separated_column(ColumnSpec(""), separator, list(table.lazy_columns))
    output.write(separator.join(headings) + "\n")
    formatters = [partial(_format_separated_column, spec, separator) for spec in table.specs]
    for rows in iter_batches(len(table)):
        columns: list[Cells] = []
        for values, format_column in zip(table.lazy_columns.values(), formatters, strict=True):
            columns += [format_batch(values[rows], format_column), separator]
        output.write(join_rows([*columns[:-1], "\n"], rows.stop - rows.start))


def _encode_json_values(values: Sequence[Any]) -> list[str]:
    # One call encodes a column. JSON escapes the line breaks within strings.
    return json.dumps(escape_column(values), separators=("\n", ""))[1:-1].split("\n")


def _format_json_column(values: Sequence[Any]) -> list[Cells]:
    if is_constant_column(values):
        return [*_encode_json_values(values[:1])]
    return ['"', values, '"'] if is_plain_text(values, b'"\\') else [_encode_json_values(values)]


def write_json(table: Table, output: TextIO) -> None:
    """Write one JSON object with `sessions`, `rows` and `omitted`."""
    keys = _encode_json_values(list(table.lazy_columns))
    output.write(f'{{"sessions": {json.dumps(escape_column(table.sessions))}, "rows": [')
    for rows in iter_batches(len(table)):
        columns: list[Cells] = [", {"]
        for key, values in zip(keys, table.lazy_columns.values(), strict=True):
            columns += [f"{key}: ", *_format_json_column(values[rows]), ", "]
        text = join_rows([*columns[:-1], "}"], rows.stop - rows.start)
        output.write(text if rows.start else text.removeprefix(", "))
    trailer: dict[str, object] = {"omitted": table.omitted}
    if table.time_range:
        trailer["time_range"] = table.time_range
    if table.run_totals:
        trailer["run_totals"] = list(table.run_totals)
    output.write(f"], {json.dumps(trailer)[1:]}\n")


def _format_xml_attributes(name: str, values: Sequence[Any]) -> list[Cells]:
    name = "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
    name = name if name[:1].isalpha() else f"_{name}"

    def format_attribute(value: object) -> str:
        return "" if value is None else f' {name}="{escape(str(value))}"'

    if is_constant_column(values):
        return [format_attribute(escape_column(values[:1])[0])]
    if is_plain_text(values, b"&<>\"'"):
        return [f' {name}="', values, '"']
    return [format_distinct(escape_column(values), format_attribute)]


def _iter_xml_elements(tag: str, columns: Columns) -> Iterator[str]:
    for rows in iter_batches(count_rows(columns)):
        attributes = [
            cells
            for name, values in columns.items()
            for cells in _format_xml_attributes(name, values[rows])
        ]
        yield join_rows([f"  <{tag}", *attributes, "/>\n"], rows.stop - rows.start)


def write_xml(table: Table, output: TextIO) -> None:
    """Write one element for each session, row and omitted group."""
    output.write('<?xml version="1.0" encoding="UTF-8"?>\n<report>\n')
    output.writelines(_iter_xml_elements("session", {"name": table.sessions}))
    output.writelines(_iter_xml_elements("row", table.lazy_columns))
    if table.run_totals:
        output.writelines(_iter_xml_elements("run_total", table.run_totals.columns))
    for omitted in table.omitted:
        columns: Columns = {name: [value] for name, value in omitted.items()}
        output.writelines(_iter_xml_elements("omitted", columns))
    output.write("</report>\n")
