"""Tables in a notebook and in data frames."""

import re

import pandas
import polars

import opstore
from tests.support.machine import REPOSITORY

NAME = "<script>$x$\x1b[2J"


def test_data_frames_take_a_table():
    opstore.add("run", {("main", f"f{index}"): index + 1 for index in range(300)})
    table = opstore.open("run").inclusive()
    assert polars.DataFrame(table).to_dicts() == list(table)
    assert pandas.DataFrame(table).to_dict("records") == list(table)


def test_previews_keep_names_as_text():
    opstore.add("run", {(NAME,): 75, **{(f"f{index}",): 1 for index in range(25)}})
    table = opstore.open("run").symbols()
    heading, first_row, *_, size = repr(table).splitlines()
    assert (heading.split()[:2], first_row.split()[:2]) == (["samples", "percent"], ["75", "75.00"])
    assert "<script>$x$\\x1b[2J" in first_row
    assert size == "[26 rows x 9 columns]"
    assert "<td>&lt;script&gt;$x$\\x1b[2J</td>" in table._repr_html_()


def test_diff_takes_a_selector_with_the_same_filters():
    opstore.add("old", {("main", "parse"): 100, ("main", "draw"): 5})
    for name in ("new-1", "new-2"):
        opstore.add(name, {("main", "parse"): 300, ("main", "draw"): 50})
    table = opstore.open("old", focus="parse").diff("new-*")
    assert [(row["symbol"], row["change_percent"]) for row in table] == [
        ("[total]", 200),
        ("parse", 200),
    ]


def test_polars_example_reads_the_dataset():
    opstore.add("run", {("main", "parse"): 7, ("main",): 2})
    opstore.open("run").export("parquet", "fleet")
    [example] = re.findall(
        r"```python\n(import polars.*?)```", (REPOSITORY / "docs/fleets.md").read_text(), re.DOTALL
    )
    exec(example, names := {})
    assert dict(names["costs"].select("symbol", "period").collect().rows()) == {
        "parse": 7,
        "main": 2,
    }
