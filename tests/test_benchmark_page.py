"""The benchmark marks the targets that it misses, and fills every table of its page."""

import pytest

from tools.benchmark.groups import GROUPS
from tools.benchmark.manual_page import PAGE_PATH, fill_sections
from tools.benchmark.results import COMPARISON_HEADER, Target
from tools.benchmark.timing import Measurement, build_time_row


@pytest.mark.parametrize(
    ("seconds", "target", "expected"),
    [
        (0.5, Target(2, max_peak_mb=100), ("2.0x faster", "2x, 100 MB")),
        (0.6, Target(2, max_peak_mb=99), ("1.7x faster", "**2x missed**, **99 MB missed**")),
        (3, Target(max_slowdown=4), ("3.0x as long", "4x as long")),
        (5, Target(max_slowdown=4), ("5.0x as long", "**4x as long missed**")),
    ],
)
def test_a_missed_target_is_marked(seconds, target, expected):
    row = build_time_row("job", Measurement(seconds, 100), Measurement(1), target, is_perf=True)
    assert row.cells[3:] == expected


def test_the_page_lists_the_jobs_at_which_perf_is_faster():
    rows = [
        build_time_row(label, Measurement(seconds), Measurement(1), Target(), is_perf)
        for label, seconds, is_perf in (("A", 2, True), ("B", 0.5, True), ("C", 2, False))
    ]
    tables = {group: [COMPARISON_HEADER] for group in GROUPS} | {
        "calls": [COMPARISON_HEADER, *rows]
    }
    page = fill_sections(PAGE_PATH.read_text(), tables, "A machine.")
    assert [page.count(f"| {label} |") for label in "ABC"] == [2, 1, 1]
    assert "missed**" not in page
    del tables["gate"]
    with pytest.raises(SystemExit, match="gate"):
        fill_sections(page, tables, "A machine.")
