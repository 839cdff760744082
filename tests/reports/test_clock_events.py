"""Versions of perf choose `cpu-clock` or `task-clock` by default, and both count CPU time."""

from pathlib import Path

from tests.support.commands import read_rows, run_checked


def test_diff_compares_task_clock_with_cpu_clock():
    for name, event, period in (("old", "cpu-clock:u", 1000), ("new", "task-clock:u", 1500)):
        Path(name).write_text(f"app 1 1.5: {period} {event}: 10 work (/app)\n")
    [row] = [row for row in read_rows("opstore", "diff", "old", "new") if row["symbol"] == "work"]
    assert (row["event"], row["before"], row["after"]) == ("cpu-clock:u", 1000, 1500)
    run_checked("opstore", "view", "new", "--against", "old", "-o", "page.html")
