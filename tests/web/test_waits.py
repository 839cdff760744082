"""The page for events whose samples are waits."""

# ruff: noqa: F811 (fixtures are imported)

import pytest

from tests.support.browser import browser, read_cells, select_view, view  # noqa: F401
from tests.support.elf import Binary
from tests.support.off_cpu import build_waiting_recording


@pytest.fixture
def recording(project):
    return build_waiting_recording(Binary(project / "app", ["main", "compute", "lock"]).write())


def test_each_view_shows_durations(view, recording):
    page = view(recording.write(), "event:wall-clock")
    assert [row[:3] for row in read_cells(page, "table.symbols tr")] == [
        ["Self", "Duration", "Symbol"],
        ["80.00%", "1.60 s", "lock"],
        ["20.00%", "400.0 ms", "compute"],
    ]
    for name in ("tree", "map", "flame", "code"):
        select_view(page, name)
        assert "samples" not in page.inner_text("main").lower()


def test_a_long_wait_outranks_many_short_samples(view, recording, monkeypatch):
    monkeypatch.setattr("opstore.web.addresses._MAX_ADDRESSES", 1)
    page = view(recording.write(), "event:wall-clock", fragment="view=map")
    assert "lock" in page.get_attribute(".heat a", "title")


def test_the_headings_follow_the_selected_event(view, recording):
    page = view(recording.write())
    assert read_cells(page, "table.symbols tr")[0][1] == "Samples"
    page.select_option("#event", label="off-cpu")
    page.wait_for_selector("th:text('Duration')")
    assert read_cells(page, "table.symbols tbody tr")[0][:3] == ["100.00%", "1.50 s", "lock"]


def test_the_continuation_of_a_wait_is_shown(view, recording):
    page = view(recording.write(), "event:wall-clock", "--time", "0.5,1")
    assert read_cells(page, "table.symbols tbody tr")[0][:3] == ["100.00%", "500.0 ms", "lock"]
