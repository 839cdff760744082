"""Tables of several batches, in which columns are constant, plain or in need of escaping by turns."""

import csv
import io
import json
from xml.etree import ElementTree

import pytest

from opstore.render.batches import BATCH_ROWS
from opstore.render.formats import render_table
from opstore.table import LazyColumn, Table

ROW_COUNT = 3 * BATCH_ROWS + 1
SPECIAL_NAMES = ['f<a, "b">', "a\\b", "", "größe", "trailing ", "%s"]


def build_rows():
    rows = [
        {"samples": max(100 - index, 1), "image": "libc.so", "symbol": f"function_{index}"}
        for index in range(ROW_COUNT)
    ]
    for index, name in enumerate(SPECIAL_NAMES, BATCH_ROWS + 1):
        rows[index]["symbol"] = name
    rows[-1]["image"] = "libstdc++.so.6"
    return rows


def render_rows(rows, format_name):
    table = Table({name: [row[name] for row in rows] for name in rows[0]})
    render_table(table, format_name, output := io.StringIO())
    return output.getvalue()


def convert_to_text(rows):
    return [{name: str(value) for name, value in row.items()} for row in rows]


def test_json_equals_that_of_the_standard_library():
    expected = json.dumps({"sessions": [], "rows": build_rows(), "omitted": []}) + "\n"
    assert render_rows(build_rows(), "json") == expected


@pytest.mark.parametrize(("format_name", "separator"), [("csv", ","), ("tsv", "\t")])
def test_separated_values_equal_those_of_the_standard_library(format_name, separator):
    rows, expected = build_rows(), io.StringIO()
    writer = csv.DictWriter(expected, list(rows[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    assert render_rows(rows, format_name) == expected.getvalue()


def test_xml_has_every_row():
    root = ElementTree.fromstring(render_rows(build_rows(), "xml"))
    assert [element.attrib for element in root] == convert_to_text(build_rows())


def test_text_is_aligned_to_the_widest_cell_of_any_batch():
    rows = build_rows()
    expected = [f"{row['samples']:7}  {row['image']:14}  {row['symbol']}".rstrip() for row in rows]
    assert render_rows(rows, "text").splitlines()[1:] == expected


def test_markdown_quotes_every_name_that_is_not_empty():
    rows = build_rows()
    expected = [
        f"| {row['samples']} | `{row['image']}` | {row['symbol'] and f'`{row["symbol"]}`'} |"
        for row in rows
    ]
    assert render_rows(rows, "markdown").splitlines()[2:] == expected


def test_lazy_column_is_a_list_in_the_columns_of_a_table():
    column = LazyColumn([10, 255], lambda values: [f"{value:x}" for value in values])
    assert (len(column), column[-1], column[:1]) == (2, "ff", ["a"])
    assert Table({"address": column}).columns == {"address": ["a", "ff"]}
