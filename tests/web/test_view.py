"""The page, driven in Chromium, shows the numbers that the commands print."""

# ruff: noqa: F811 (fixtures are imported)

import stat
from pathlib import Path

import pytest

from tests.support.binaries import compile_source, list_functions, write_recording_at
from tests.support.browser import browser, parse_number, read_cells, read_counts, select_view, view  # noqa: F401
from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.perfdata import build_process_recording
from tests.support.profiles import build_random_recording
from tests.support.stacks import add_session

STACKS = {"main;parse;read": 50, "main;parse": 10, "main;draw;read": 15, "main;draw": 25}
INLINING_SOURCE = """volatile int total;
static inline void bump(void) { total++; }
int main(void) { bump(); return total; }
"""
MARKUP_NAMES = [
    "</script><script>console.log(1)</script>",
    "<img src=x onerror=console.log(2)>",
    "<!--",
    '=a, "b" & @data@',
]


def click_frame(page, x_fraction: float, row: int) -> None:
    width = page.locator("#graph").bounding_box()["width"]
    page.click("#graph", position={"x": width * x_fraction, "y": 19 * row + 9})


def assert_matches_the_commands(page, *selection: str) -> None:
    select_view(page, "summary")
    assert read_counts(page, ".images tbody tr") == count_by_image(*selection)
    select_view(page, "tree")
    while (collapsed := page.locator('.depth0 [aria-expanded="false"]')).count():
        collapsed.first.click()
    actual = [
        {
            "symbol": row[4],
            "samples": parse_number(row[1]),
            "total": parse_number(row[3]),
            "share": row[2],
        }
        for row in read_cells(page, ".depth1")
    ]
    expected = read_rows("opannotate", "--inclusive", *selection)
    assert sum_by_key(actual, "symbol") == sum_by_key(expected, "symbol")
    assert sum_by_key(actual, "symbol", of="total") == sum_by_key(
        expected, "symbol", of="total_samples"
    )
    assert sorted(row["share"] for row in actual) == sorted(
        f"{row['total_percent']:.2f}%" for row in expected
    )


@pytest.mark.parametrize("images", [(), ("image:app0",)])
def test_each_event_and_process_matches_the_commands(view, project, images):
    add_session("one", build_random_recording(project))
    page = view("one", *images)
    assert_matches_the_commands(page, "event:cpu-clock", *images)
    page.select_option("#event", label="faults")
    for pid in (10, 11):
        page.select_option("#thread", f"pid:{pid}")
        assert_matches_the_commands(page, "event:faults", f"pid:{pid}", *images)


def test_summary_shows_lost_samples(view, project):
    add_session("one", build_random_recording(project, samples=97))
    assert "Lost3.00%3 samples" in view().text_content(".figures")


def test_flame_graph_zooms_searches_inverts_and_goes_back(view):
    add_session("one", STACKS)
    page = view(fragment="view=flame")
    click_frame(page, 0.8, 1)
    assert page.text_content("footer strong") == "draw"
    assert page.text_content("#shown").startswith("40.00% · 40 samples")
    assert read_counts(page, ".callers tbody tr") == {"main": 40}
    assert read_counts(page, ".callees tbody tr") == {"read": 15}
    page.keyboard.press("ArrowLeft")
    assert page.text_content("#shown").startswith("60.00%")
    page.go_back()
    page.wait_for_selector("footer strong:text-is('draw')")
    page.click("#inverted")
    click_frame(page, 0.3, 0)
    assert page.text_content("#shown").startswith("65.00%")
    assert read_counts(page, ".callers tbody tr") == {"parse": 50, "draw": 15}
    page.keyboard.press("/")
    page.keyboard.type("/read|draw/")
    page.reload()
    page.wait_for_selector("main[class]")
    assert page.text_content("#matched") == "Matched: 90.00% in 2 symbols"
    page.keyboard.press("2")
    assert read_cells(page, "tr.chosen")[0][-1] == "read"


def test_the_tree_sorts_and_searches_a_profile_with_no_stacks(view):
    add_session("one", {"beta": 5, "alpha": 3, "gamma": 9})
    page = view(fragment="view=tree&event=7&symbol=999&sort=constructor")
    assert list(read_counts(page, ".depth1")) == ["gamma", "beta", "alpha"]
    page.click("#sort-name")
    assert list(read_counts(page, ".depth1")) == ["alpha", "beta", "gamma"]
    page.fill("#search", "ET")
    assert read_counts(page, ".depth1") == {"beta": 5}
    select_view(page, "flame")
    click_frame(page, 0.1, 1)
    assert page.text_content("footer strong") == "gamma"
    click_frame(page, 0.1, 0)
    assert page.text_content("footer") == ""


def test_the_map_zooms_down_to_the_address(view):
    recording = build_process_recording(3)
    recording.add_sample(10, 0x10011, count=2)
    recording.add_sample(10, 0x1F000, count=7)
    add_session("one", recording)
    page = view(fragment="view=map")
    page.click(".heat a >> nth=0")
    assert read_counts(page, ".spots tbody tr") == {"10": 3, "11": 2}
    assert "1 byte in a cell" in page.text_content("main .axis")
    page.go_back()
    page.wait_for_selector("text=128 bytes in a cell")


def test_lines_map_and_listings_of_a_real_program(view, recorded):
    binary, recording_path = recorded("spin.c")
    run_checked("opstore", "import", recording_path, "--source-root", binary.parent)
    by_address = sum_by_key(read_rows("opannotate", "-d", "-i", "hot"), "address")
    by_line = sum_by_key(read_rows("opannotate", "--lines", "-i", "hot"), "line")
    page = view(fragment="view=tree")
    page.click("button:text-is('hot')")
    assert {
        int(key.split(":")[-1]): count for key, count in read_counts(page, ".depth2").items()
    } == by_line

    select_view(page, "code")
    assert {
        key: count for key, count in read_counts(page, ".instruction").items() if count
    } == by_address
    assert {
        int(key): count for key, count in read_counts(page, "table.source .source").items() if count
    } == by_line
    hottest_line = (
        (binary.parent / "spin.c").read_text().splitlines()[max(by_line, key=by_line.get) - 1]
    )
    assert hottest_line.strip() in page.text_content("table.source")

    select_view(page, "map")
    page.click("h2 a >> nth=0")
    address_rows = [row for row in read_cells(page, ".spots tbody tr") if row[3] == "hot"]
    assert address_rows
    assert all(by_address[row[2]] == parse_number(row[1]) and row[4] for row in address_rows)

    assert "holds source code from 1 file" in run_checked("opstore", "view", "-o", "with.html").err
    assert (
        "source code" not in run_checked("opstore", "view", "-o", "bare.html", "--no-sources").err
    )
    fragment = max(hottest_line.split("<"), key=len).strip()
    assert fragment in Path("with.html").read_text()
    assert fragment not in Path("bare.html").read_text()


def test_comparison_shows_diff_rows_and_removed_frames(view):
    add_session("old", {"main;gone": 300, "main;work": 200})
    add_session("new", {"main;work": 700})
    page = view("old", "--against", "new")
    expected = [
        (row["symbol"], row["verdict"]) for row in read_rows("opstore", "diff", "old", "new")
    ]
    assert [(row[5], row[4]) for row in read_cells(page, ".changes tbody tr")] == expected
    page.hover("#graph", position={"x": 20, "y": 28})
    assert page.text_content("#tip").startswith("work0.2 ms → 0.7 ms · +250.0%")
    page.hover("#graph", position={"x": 1100, "y": 28})
    assert page.text_content("#tip").startswith("gone0.3 ms → 0.0 ms · -100.0%")
    assert "BEFORE" in run_expecting_error("opstore", "view", "--against", "new", status=2)


def test_multiple_sessions_are_summed_and_shown_over_time(view, monkeypatch):
    monkeypatch.setattr("opstore.web.addresses._MAX_ADDRESSES", 1)
    for index, count in enumerate((10, 30, 20)):
        add_session(f"part-{index}", {"main;work": count}, path="bin/app")
    page = view("part-*")
    titles = page.eval_on_selector_all(".epochs i", "bars => bars.map(bar => bar.title)")
    assert [title.split("\n")[1].split()[0] for title in titles] == ["10", "30", "20"]
    assert read_counts(page, ".symbols tbody tr") == {"work": 60}
    select_view(page, "map")
    assert "60 samples" in page.get_attribute(".heat a", "title")


def test_markup_in_names_is_escaped_in_every_view(view):
    stacks = {f"main;{name}": 5 for name in [*MARKUP_NAMES, "\x1b[31mred\udcff"]}
    add_session("one", stacks, path="<b>odd, 'dir'/<i>app")
    page = view("one", "--against", "one")
    for name in ("diff", "tree", "map", "flame", "code", "summary"):
        select_view(page, name)
        assert page.locator("img, b, main script").count() == 0
    assert set(read_counts(page, ".symbols tbody tr")) == {*MARKUP_NAMES, r"\x1b[31mred\xff"}
    page.get_by_text(MARKUP_NAMES[1]).click()
    assert page.text_content("footer strong") == MARKUP_NAMES[1]


def test_pruned_addresses_are_shown_and_totals_are_exact(view, monkeypatch):
    monkeypatch.setattr("opstore.web.addresses._MAX_ADDRESSES", 1)
    monkeypatch.setattr("opstore.web.listings._MAX_FUNCTION_BYTES", 1)
    add_session("one", {f"main;step{count}": count for count in range(1, 21)})
    page = view(fragment="view=tree")
    assert sum(read_counts(page, ".depth1", name_column=4).values()) == 210
    select_view(page, "map")
    assert "190 samples" in page.text_content("main .note")
    page.keyboard.press("Escape")
    select_view(page, "code")
    assert "too large for the page" in page.text_content("main")


def test_inlined_functions_match_the_commands(view, project):
    binary = compile_source(INLINING_SOURCE, project / "app", "-g")
    _, start, size = next(function for function in list_functions(binary) if function[0] == "main")
    selection = (
        write_recording_at(binary, dict.fromkeys(range(start, start + size), 1)),
        "--inline",
    )
    page = view(*selection)
    actual = read_counts(page, ".symbols tbody tr")
    assert (actual, sorted(actual)) == (count_by_symbol(*selection), ["bump", "main"])
    select_view(page, "flame")
    assert "inlined" in page.text_content("main .legend")


def test_nothing_is_overwritten_without_force():
    add_session("one", STACKS)
    Path("page.html").write_text("existing")
    assert "--force" in run_expecting_error("opstore", "view", "-o", "page.html")
    assert Path("page.html").read_text() == "existing"
    run_checked("opstore", "view", "-o", "page.html", "--force")
    assert "default-src 'none'" in Path("page.html").read_text()


def test_with_no_output_a_private_file_is_opened(project, monkeypatch):
    opened = []
    monkeypatch.setattr("webbrowser.open", opened.append)
    monkeypatch.setattr("tempfile.tempdir", str(project))
    add_session("one", STACKS)
    assert "no browser was found" in run_checked("opstore", "view").err
    (path,) = project.glob("opstore-*.html")
    assert opened == [path.as_uri()]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
