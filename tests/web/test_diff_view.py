"""The Diff view shows what `opstore diff` prints."""

# ruff: noqa: F811 (fixtures are imported)

import subprocess

import pytest

from tests.support.browser import browser, read_cells, select_view, view  # noqa: F401
from tests.support.commands import build_command_line, read_rows, run_expecting_error
from tests.support.stacks import add_session

MILLISECOND = 1_000_000


def add_sessions(**counts_by_name: dict[str, int]) -> None:
    for name, counts in counts_by_name.items():
        add_session(name, counts, period=MILLISECOND)


def read_tooltips(page, row: int) -> set[str]:
    """Return the tooltips of the frames in `row` of the graph."""
    box = page.locator("#graph").bounding_box()
    tooltips = set()
    for step in range(20):
        page.mouse.move(box["x"] + box["width"] * (step + 0.5) / 20, box["y"] + 19 * row + 9)
        if page.is_visible("#tip"):
            tooltips.add(" ".join(page.locator("#tip div").all_text_contents()[:2]))
    return tooltips


def assert_matches_diff(page, *arguments: str) -> None:
    expected = [
        (
            f"{row['before'] / 1e6:.1f} ms",
            f"{row['after'] / 1e6:.1f} ms",
            row["verdict"],
            row["symbol"],
        )
        for row in read_rows("opstore", "diff", *arguments)
    ]
    cells = read_cells(page, ".changes tbody tr")
    assert [(row[0], row[1], row[4], row[5]) for row in cells] == expected


def test_a_clone_is_selected_and_its_figures_are_per_run(view):
    add_sessions(
        old1={"main;parse.constprop.1": 100},
        old2={"main;parse.constprop.1": 120},
        new1={"main;parse.constprop.0": 200},
        new2={"main;parse.constprop.0": 240},
    )
    page = view("old*", "--against", "new*")
    page.click(".changes a:text-is('parse')")
    page.wait_for_selector(".changes .chosen")
    assert page.text_content("footer strong") == "parse.constprop.0"
    assert "110.0 ms → 220.0 ms · +100.0% · per run" in page.text_content("footer")
    page.keyboard.press("Escape")
    page.click("#graph", position={"x": 50, "y": 28})
    assert page.text_content("footer strong") == "parse.constprop.0"
    select_view(page, "tree")
    label = page.evaluate("getComputedStyle(document.querySelector('footer'), '::before').content")
    assert "AFTER, sum of 2 runs" in label


@pytest.mark.parametrize(
    ("option", "symbol", "expected"),
    [
        ("--focus", "added", "added 0.0 ms → 80.0 ms · new · per run"),
        ("--focus", "removed", "removed 50.0 ms → 0.0 ms · -100.0% · per run"),
        ("--ignore", "removed", "added 0.0 ms → 80.0 ms · new · per run"),
    ],
)
def test_a_pattern_may_match_on_one_side(view, option, symbol, expected):
    add_sessions(
        old={"main;work": 100, "main;removed": 50}, new={"main;work": 100, "main;added": 80}
    )
    page = view("old", "--against", "new", option, symbol)
    assert_matches_diff(page, "old", "new", option, symbol)
    assert expected in read_tooltips(page, 1)


def test_options_that_diff_rejects_are_errors():
    add_sessions(old={"main;work": 1}, new={"main;work": 2})
    arguments = ("opstore", "view", "old", "-o", "page.html")
    assert "absent" in run_expecting_error(*arguments, "--against", "new", "--focus", "absent")
    assert "--runtime-symbols" in run_expecting_error(
        *arguments, "--against", "new", "--hide-native"
    )
    assert "--against" in run_expecting_error(*arguments, "--normalize", "total", status=2)


def test_normalization_applies_to_the_table_and_the_graph(view):
    add_sessions(old={"main;work": 100, "main;draw": 100}, new={"main;work": 600, "main;draw": 200})
    page = view("old", "--against", "new", "--normalize", "total")
    assert_matches_diff(page, "old", "new", "--normalize", "total")
    assert read_tooltips(page, 1) == {
        "work 100.0 ms → 150.0 ms · +50.0% · at equal totals",
        "draw 100.0 ms → 50.0 ms · -50.0% · at equal totals",
    }


@pytest.mark.parametrize("sides", [("stacks", "flat"), ("flat", "stacks")])
def test_stacks_on_one_side_give_one_frame_for_each_function(view, sides):
    add_sessions(stacks={"main;work": 100, "main;draw": 60}, flat={"work": 100, "draw": 60})
    page = view(sides[0], "--against", sides[1])
    assert_matches_diff(page, *sides)
    assert read_tooltips(page, 1) == {
        "work 100.0 ms → 100.0 ms · +0.0% · per run",
        "draw 60.0 ms → 60.0 ms · +0.0% · per run",
    }


def test_hide_native_matches_script_functions_that_moved(view):
    for name, count in (("old", 100), ("new", 300)):
        stack = f"main;<module> (/{name}/app.py);K.run (/{name}/app.py);malloc"
        add_sessions(**{name: {stack: count}})
    page = view("old", "--against", "new", "--hide-native")
    assert_matches_diff(page, "old", "new", "--hide-native")
    assert read_tooltips(page, 0) == {
        "<module> (/new/app.py) 100.0 ms → 300.0 ms · +200.0% · per run"
    }


def test_the_two_clock_events_are_compared(view):
    add_session("old", {"main;work": 100}, period=MILLISECOND)
    add_session("new", {"main;work": 200}, period=MILLISECOND, event="task-clock")
    assert_matches_diff(view("old", "--against", "new"), "old", "new")


def test_run_totals_and_time_ranges_of_real_recordings(view):
    for name in ("old", "new"):
        loop = "i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done"
        # A recorder forked from this process would inherit the browser driver's pipes.
        command = build_command_line("opstore", "record", "--name", name, "--", "sh", "-c", loop)
        subprocess.run(command, check=True, capture_output=True, timeout=30)
    page = view("old", "--against", "new")
    measures = [row[5] for row in read_cells(page, ".totals tbody tr")]
    assert measures == ["elapsed", "user", "system", "user+system"]
    page = view("old", "--against", "new", "--time", "0,0.1")
    expected = read_rows("opstore", "diff", "old", "new", "--time", "0,0.1")[0]
    assert read_cells(page, ".changes tbody tr")[0][1] == f"{expected['after'] / 1e6:.1f} ms"
    assert page.locator(".totals").count() == 0
