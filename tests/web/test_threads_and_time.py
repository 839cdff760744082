"""Threads, the timeline, searches and navigation on the page."""

# ruff: noqa: F811 (fixtures are imported)

import random
from collections import Counter

import pytest

from tests.readers.test_oprofile import ledger, read_expected_counts  # noqa: F401
from tests.support.browser import browser, read_cells, read_counts, select_view, view  # noqa: F401
from tests.support.commands import read_rows, run_checked
from tests.support.elf import Binary
from tests.support.off_cpu import build_waiting_recording
from tests.support.perfdata import CALLCHAIN, PERIOD, Event, Recording
from tests.support.stacks import START, add_session
from tests.web.test_view import STACKS, assert_matches_the_commands, click_frame

MILLISECOND = 1_000_000
THREAD_NAMES = {10: "server", 11: "parser", 12: "painter"}
MATCHED_COLOUR, RUNNING_COLOUR = "217,102,198,255", "232,160,76,255"
READ_COLUMN_COLOURS = """canvas => {
    const { width, height } = canvas;
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    const getColour = (x, y) => data.slice(4 * (y * width + x), 4 * (y * width + x + 1)).join();
    return Array.from({ length: width }, (_, x) =>
        [...new Set(Array.from({ length: height }, (_, y) => getColour(x, y)))]);
}"""


@pytest.fixture
def recording_path(project):
    """Return 4 s of three threads: `parser` runs in the first second, and `painter` in the last."""
    binary = Binary(project / "app", ["main", "poll", "parse", "draw", "read"]).write()
    recording = Recording([Event(fields=PERIOD | CALLCHAIN)])
    recording.add_exec(10, "server")
    recording.map_binary(10, binary, START)
    for tid in (11, 12):
        recording.add_comm(10, THREAD_NAMES[tid], tid=tid)
    start_time = recording.now + 1
    for offset in range(0, 4000, 5):
        stacks = {10: "poll main"} if offset % 20 == 0 else {}
        if offset < 1000:
            stacks[11] = "read parse main" if offset % 10 else "parse main"
        if offset >= 3000:
            stacks[12] = "read draw draw main"
        for tid, stack in stacks.items():
            leaf, *callers = (
                START + binary.get_function_offset(name) + 4 for name in stack.split()
            )
            time = start_time + offset * MILLISECOND
            recording.add_sample(
                10, leaf, tid=tid, callers=callers, time=time, period=5 * MILLISECOND
            )
    return recording.write()


def drag_timeline(page, start_fraction: float, end_fraction: float) -> None:
    box = page.locator("#tracks").bounding_box()
    page.mouse.move(box["x"] + box["width"] * start_fraction, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * end_fraction, box["y"] + 5)
    page.mouse.up()


def list_painted_quarters(page, lane_label: str, colour: str) -> list[int]:
    """Return the quarters of the time axis at whose middles the lane has `colour`."""
    lane_index = page.locator(".lane > :first-child").all_text_contents().index(lane_label)
    columns = page.locator("#tracks canvas").nth(lane_index).evaluate(READ_COLUMN_COLOURS)
    return [index for index in range(4) if colour in columns[len(columns) * (2 * index + 1) // 8]]


def test_a_thread_can_be_selected_and_a_function_lists_its_threads(view, recording_path):
    page = view(recording_path)
    expected = {"server 10": 200, "parser 11": 200, "painter 12": 200}
    assert read_counts(page, ".threads tbody tr") == expected
    page.click(".symbols a:text-is('read')")
    page.wait_for_selector("main.flame")
    assert read_counts(page, ".threads tbody tr") == {"painter 12": 200, "parser 11": 100}
    page.select_option("#thread", label="parser 11")
    assert read_counts(page, ".callers tbody tr") == {"parse": 100}
    assert_matches_the_commands(page, recording_path, "tid:11")


def test_a_process_is_named_after_its_main_thread(view, project):
    recording = Recording()
    for pid, name in ((10, "server"), (20, "client")):
        recording.add_exec(pid, name)
        recording.add_sample(pid, START)
    recording.add_comm(10, "worker", tid=11)
    recording.add_sample(10, START, tid=11, count=9)
    labels = view(recording.write()).locator("optgroup[label=Processes] option").all_text_contents()
    assert labels == ["server (10)", "client (20)"]


@pytest.mark.parametrize("options", [(), ("--epoch-every", "1s")])
def test_lanes_are_to_scale_and_dragging_narrows_the_views(view, recording_path, options):
    run_checked("opstore", "import", recording_path, "--name", "run", *options)
    page = view("run*")
    assert list_painted_quarters(page, "parser 11", RUNNING_COLOUR) == [0]
    assert list_painted_quarters(page, "painter 12", RUNNING_COLOUR) == [3]
    page.fill("#search", "draw")
    assert list_painted_quarters(page, "parser 11", MATCHED_COLOUR) == []
    assert list_painted_quarters(page, "painter 12", MATCHED_COLOUR) == [3]
    page.fill("#search", "")

    drag_timeline(page, 0.13, 0.6)
    time_range = page.input_value("#time")
    assert [round(float(bound), 1) for bound in time_range.split(",")] == [0.5, 2.4]
    assert_matches_the_commands(page, "run*", "--time", time_range)
    select_view(page, "map")
    assert "draw" not in page.inner_html(".heat")
    select_view(page, "flame")
    assert page.text_content("#shown").startswith("100.00%")
    # The base of a share is the range, whichever thread is selected.
    page.click(".lane a:text-is('parser 11')")
    page.wait_for_selector(".lane.chosen")
    assert_matches_the_commands(page, "run*", "tid:11", "--time", time_range)


def test_coarsened_time_keeps_shares_exact(view, recording_path, monkeypatch):
    monkeypatch.setattr("opstore.web.samples._MAX_PACKED_BYTES", 0)
    page = view(recording_path, "tid:10,11", "--time", "0.2,")
    assert "160 ms a bar, coarser than stored" in page.text_content("#strip")
    page.fill("#time", "0.5,2")
    page.keyboard.press("Enter")
    page.wait_for_selector("#all-time")
    assert page.input_value("#time") == "0.52,1.96"
    assert_matches_the_commands(page, recording_path, "tid:10,11", "--time", "0.52,1.96")


def test_a_view_that_cannot_be_narrowed_says_so(view, recording_path):
    page = view(recording_path, "--against", recording_path, fragment="thread=tid:11&time=0,1")
    assert "cannot be narrowed to parser 11 and --time 0,1" in page.text_content("#unnarrowed")


@pytest.mark.parametrize("selection", [(), ("event:wall-clock",)])
def test_off_cpu_time_is_drawn(view, project, selection):
    binary = Binary(project / "app", ["main", "compute", "lock"]).write()
    page = view(build_waiting_recording(binary).write(), *selection)
    assert "off CPU" in page.text_content("#strip .legend")
    columns = page.locator("#tracks canvas").evaluate(READ_COLUMN_COLOURS)
    assert any(colour.endswith(",102") for colour in columns[len(columns) // 2])


@pytest.mark.parametrize("inverted", [0, 1])
def test_a_search_is_exact_in_frames_too_narrow_to_draw(view, inverted):
    rng = random.Random(0)
    names = [f"step{index}" for index in range(60)]
    stacks = Counter(
        ";".join(
            ["main", *rng.choices(names, k=2), *["alloc"] * (index % 5 == 0), rng.choice(names)]
        )
        for index in range(4000)
    )
    add_session("one", dict(stacks))
    page = view(fragment=f"view=flame&search=alloc&inverted={inverted}")
    assert page.text_content("#matched") == "Matched: 20.00% in 1 symbol"
    columns = page.locator("#graph").evaluate(READ_COLUMN_COLOURS)
    if not inverted:
        assert sum(MATCHED_COLOUR in colours for colours in columns) > 0.1 * len(columns)
    click_frame(page, 0.005, 1 - inverted)
    name, depth = page.text_content("footer strong"), -1 if inverted else 1
    zoomed = [stack for stack in stacks.elements() if stack.split(";")[depth] == name]
    expected = 100 * sum("alloc" in stack for stack in zoomed) / len(zoomed)
    assert page.text_content("#matched-in-zoom") == f"Matched: {expected:.2f}% of this frame"


def test_a_search_matches_what_focus_does_in_every_view(view):
    stacks = {"main;read": 1, "main;reader;f(int)": 2, "main;ready": 4, "main;a[]": 8, "idle": 17}
    add_session("one", stacks)
    page = view()
    for pattern in ("read", "read*", "rea?y", "read[!y]*", "*[]]", "a[]", "f", "app", "*/app"):
        rows = read_rows("opannotate", "--focus", pattern)
        page.fill("#search", pattern)
        share = sum(row["percent"] for row in rows)
        assert page.text_content("#matched").startswith(f"Matched: {share:.2f}% "), pattern
    for pattern, expected in (("app", "100.00%"), ("read[y]", "12.50%")):
        page.fill("#search", pattern)
        select_view(page, "tree")
        assert read_cells(page, ".depth0")[0][0] == expected
        select_view(page, "map")
        assert page.text_content("h2 .quiet").startswith(expected)
    for pattern, message in (("/read(/", "Cannot search for"), ("write*", "No symbol or image")):
        page.fill("#search", pattern)
        assert page.text_content("#search-error").startswith(message)
        assert page.locator("#matched").count() == 0


def test_zoom_unfolded_rows_theme_and_focus_are_kept(view):
    add_session("one", STACKS)
    page = view()
    page.click("#theme")
    select_view(page, "flame")
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    assert page.text_content("#shown").startswith("60.00%")
    page.keyboard.press("2")
    page.keyboard.press("ArrowRight")
    unfolded_rows = read_cells(page, ".depth2")
    page.reload()
    assert read_cells(page, ".depth2") == unfolded_rows
    assert page.evaluate("document.documentElement.style.colorScheme") == "dark"
    select_view(page, "flame")
    assert page.text_content("#shown").startswith("60.00%")
    page.go_back()
    assert read_cells(page, ".depth2") == unfolded_rows


def test_a_search_in_a_comparison_finds_images_and_clones(view):
    add_session("old", {"parse": 10, "draw": 10}, path="old/app")
    add_session("new", {"parse.constprop.0": 30, "draw": 10}, path="new/app")
    page = view("old", "--against", "new", fragment="view=tree")
    for pattern, share in (("app", "100.00%"), ("parse", "75.00%")):
        page.fill("#search", pattern)
        assert page.text_content("#matched").startswith(f"Matched: {share} ")


def test_oprofile_arcs_are_shown_without_a_timeline(view, ledger):
    run_checked(
        "opstore", "import", ledger / "sessions/callgraph", "--name", "s", "--root", ledger / "root"
    )
    arcs = read_expected_counts("callgraph.arcs", "caller", "callee")
    page = view("s")
    assert "There is no timeline" in page.text_content("main")
    hottest_symbols = read_counts(page, ".symbols tbody tr")
    symbol = next(callee for _, callee in arcs if callee in hottest_symbols)
    page.click(f".symbols a:text-is('{symbol}')")
    expected = {caller: count for (caller, callee), count in arcs.items() if callee == symbol}
    assert expected.items() <= read_counts(page, ".callers tbody tr").items()
