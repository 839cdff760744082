import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import (
    read_rows,
    run_checked,
    run_command,
    run_expecting_error,
    run_on_terminal,
    strip_colour,
)
from tests.support.machine import REPOSITORY, SCRIPTS, require_program
from tests.support.perfdata import SECOND
from tests.support.programs import SOURCES, capture_output
from tests.support.stacks import START, add_session, build_stack_recording

BASE = {"parse": 3000, "draw": 2000, "sort": 1000}


def run_diff(*arguments: object, key: str = "symbol") -> dict[str, dict]:
    return {row[key]: row for row in read_rows("opstore", "diff", *arguments)}


def get_changed_verdicts(*arguments: object) -> dict[str, str]:
    return {
        name: row["verdict"]
        for name, row in run_diff(*arguments).items()
        if row["verdict"] != "same"
    }


def get_diff_costs(*arguments: object, key: str = "symbol") -> dict[str, tuple[int, int]]:
    return {
        name: (row["before"], row["after"]) for name, row in run_diff(*arguments, key=key).items()
    }


def add_session_pair(before: dict[str, int], after: dict[str, int], **options: object) -> None:
    add_session("old", before, **options)
    add_session("new", after, **options)


def run_gate(*arguments: object, limit: int = 5):
    return run_command("opstore", "diff", *arguments, "--fail-above", limit)


def add_session_with_duration(name: str, counts: dict[str, int], seconds: int) -> None:
    """Add a session whose first function has one extra sample, `seconds` after the start."""
    recording = build_stack_recording(counts)
    recording.add_sample(
        10, START + 4, time=recording.now - 1000 * sum(counts.values()) + seconds * SECOND
    )
    add_session(name, recording)


def test_only_the_function_that_got_faster_has_changed():
    add_session_pair(BASE, BASE | {"parse": 1000})
    assert get_changed_verdicts() == {"[total]": "faster", "parse": "faster"}
    row = run_diff("old", "new")["parse"]
    assert list(row)[:9] == [
        "before",
        "after",
        "change_percent",
        "low",
        "high",
        "verdict",
        "event",
        "image",
        "symbol",
    ]
    assert (row["before"], row["after"], row["change_percent"]) == (3_000_000, 1_000_000, -66.67)
    assert -72 < row["low"] < -66.67 < row["high"] < -60
    assert run_diff("old.data", "new.data") == run_diff()
    assert get_changed_verdicts("new", "old") == {"[total]": "slower", "parse": "slower"}


def test_functions_match_across_builds():
    before = {"a.llvm.123": 1, "_ZN1m1f17h0123456789abcdefE": 2, "b": 3, "_Z1cv.isra.0": 4}
    after = {
        "_Z1cv": 4,
        "b.constprop.1": 2,
        "b.cold": 1,
        "_ZN1m1f17hfedcba9876543210E": 2,
        "a.llvm.9": 1,
    }
    add_session("old", before, path="one/app-1.0", period=1)
    add_session("new", after, path="two/app-1.1", period=1)
    assert get_diff_costs() == {
        "[total]": (10, 10),
        "a": (1, 1),
        "m::f": (2, 2),
        "b": (3, 3),
        "c()": (4, 4),
    }
    assert list(get_diff_costs("--by", "image", key="image").values()) == [(10, 10), (10, 10)]


def test_added_and_removed_functions_are_reported():
    add_session_pair({"kept": 500, "gone": 200}, {"kept": 500, "added": 200})
    assert get_changed_verdicts() == {"gone": "faster", "added": "slower"}
    table = run_diff()
    assert (table["gone"]["change_percent"], table["added"]["change_percent"]) == (-100, None)


def test_a_clone_that_calls_its_original_counts_once():
    add_session_pair(
        {"main;walk": 10}, {"main;walk.constprop.0;walk": 7, "main;walk.constprop.0": 3}, period=1
    )
    assert get_diff_costs("--inclusive") == dict.fromkeys(["[total]", "main", "walk"], (10, 10))
    assert set(get_diff_costs("--inclusive", "--by", "image", key="image").values()) == {(10, 10)}


def test_a_stack_filter_may_match_on_one_side_only():
    add_session_pair({"main;work": 10}, {"main;work;helper": 6, "main;work": 4}, period=1)
    assert get_diff_costs("--hide", "helper") == {"[total]": (10, 10), "work": (10, 10)}
    assert "helper" in run_expecting_error("opstore", "diff", "--hide", "hepler")


def test_variance_between_runs_counts_as_noise():
    for index, (old, new) in enumerate([(1000, 1500), (1400, 1100), (1200, 1300)]):
        add_session(f"old-{index}", {"work": old}, period=1)
        add_session(f"new-{index}", {"work": new}, period=1)
    assert get_changed_verdicts("old-0", "new-0") == {"[total]": "slower", "work": "slower"}
    assert get_changed_verdicts("old-*", "new-*") == {}
    assert (
        get_diff_costs("old-*", "new-*")["work"]
        == get_diff_costs("old-*.data", "new-*.data")["work"]
        == (1200, 1300)
    )
    assert "runs too unlike" in run_gate("old-*", "new-*").err
    assert "on both sides" in run_checked("opstore", "diff", "*-0", "new-*").err
    assert "quotes" in run_expecting_error("opstore", "diff", "old-0", "old-1", "new-0", status=2)


@pytest.mark.parametrize("normalization", ["total", "duration"])
def test_normalization_compensates_for_a_longer_recording(normalization):
    add_session_with_duration("short", {"a": 999, "b": 500}, 2)
    add_session_with_duration("long", {"a": 2999, "b": 1500}, 6)
    assert len(get_changed_verdicts()) == 3
    assert get_changed_verdicts("--normalize", normalization) == {}
    expected = {"total": 500_000, "duration": 250_000}[normalization]
    assert get_diff_costs("--normalize", normalization)["b"] == pytest.approx(
        (expected, expected), rel=0.001
    )


@pytest.mark.parametrize(
    ("after", "options", "status", "reason"),
    [
        ({}, [], 0, ""),
        ({"parse": 2000}, [], 0, ""),
        ({"parse": 4000}, [], 3, "the total is 16.7% slower"),
        ({"parse": 2500, "sort": 1500}, [], 3, "sort (app) is 50.0% slower"),
        ({"parse": 2500, "sort": 1500}, ["--min-share", 30], 0, ""),
        ({"parse": 2500, "sort": 1500}, ["-e", "sort"], 0, ""),
        ({"parse": 2500, "added": 500}, [], 3, "added (app) is new"),
        ({}, ["-i", "sort"], 1, "sort is ±"),
    ],
)
def test_gate_reports_status_and_reason(after, options, status, reason):
    add_session_pair(BASE, BASE | after)
    result = run_gate(*options)
    assert result.status == status
    assert reason in result.err
    assert {0: "passed", 1: "NOT JUDGED", 3: "FAILED"}[status] in result.out


def test_inlining_does_not_fail_the_gate():
    add_session_pair({"main;outer": 6000}, {"main;outer": 2000, "main;outer;inner": 4000})
    assert get_changed_verdicts() == {"outer": "faster", "inner": "slower"}
    assert run_gate().status == 0


def test_the_gate_never_passes_on_bad_data():
    add_session("good", BASE)
    add_session("few", {"parse": 30})
    add_session("other", BASE, event="page-faults")
    lossy = build_stack_recording(BASE)
    lossy.add_lost(2000)
    add_session("lossy", lossy)
    Path("killed.data").write_bytes(build_stack_recording(BASE).encode_file(killed=True))
    add_session("deep", {"main;parse": 6000})
    add_session("elsewhere", {"main;draw": 6000})
    for arguments, reason in [
        (["few", "few"], "too few samples"),
        (["good", "other"], "no event in common"),
        (["good", "lossy"], "lost 25%"),
        (["good", "killed.data"], "is incomplete"),
        (["deep", "elsewhere", "--focus", "parse"], "elsewhere has no selected samples"),
    ]:
        result = run_gate(*arguments)
        assert (result.status, reason in result.err) == (1, True), result.err


def test_markdown_is_one_table_with_names_quoted():
    add_session_pair({"a|b": 1000}, {"a|b": 2000}, period=10**6)
    title, _, table = run_gate("--format", "markdown").out.split("\n\n")
    assert "FAILED at 5%" in title
    assert re.fullmatch(
        r"\| 1.00 s \| 2.00 s \| \+100.0% \|.*slower.*`a\\\|b` \|", table.splitlines()[-1]
    )


def test_lines_sum_to_the_total_and_call_sites_have_inclusive_costs(recorded):
    _, recording_path = recorded("calls.c", options=("-g",))
    call_line = (SOURCES / "calls.c").read_text().splitlines().index("    outer();") + 1
    total, *lines = read_rows("opstore", "diff", recording_path, recording_path, "--lines")
    assert sum(row["after"] for row in lines) == total["after"]
    [outer] = read_rows("opannotate", recording_path, "--inclusive", "-i", "outer")
    table = read_rows(
        "opstore", "diff", recording_path, recording_path, "--lines", "--inclusive", "-i", "main"
    )
    assert {row["line"]: row["after"] for row in table}[call_line] == outer["total_period"]


def test_trend_gives_cost_per_second():
    add_session_with_duration("monday", {"main;op*": 100, "main;opt": 200}, 2)
    add_session_with_duration("tuesday", {"main;opt": 600}, 4)

    def get_rates(*arguments: object):
        rate_by_session = {
            row["session"]: row["per_second"] for row in read_rows("opstore", "trend", *arguments)
        }
        return pytest.approx([rate_by_session["monday"], rate_by_session["tuesday"]], rel=0.01)

    for total_selection in ([], ["image:app"], ["-i", "main", "--inclusive"]):
        assert get_rates(*total_selection) == [150_000, 150_000]
    assert get_rates("-i", "opt") == [100_000, 150_000]
    assert get_rates("-i", "op*") == [50_000, 0]
    assert get_rates("-e", "op*") == [100_000, 150_000]
    assert "follows one symbol" in run_expecting_error("opstore", "trend", "--inclusive")
    lines = strip_colour(run_on_terminal("opstore", "trend", "-i", "op*")).splitlines()
    assert {"monday" in line: line.count("█") for line in lines[-2:]} == {True: 10, False: 0}


def test_trend_is_in_order_of_recording_not_of_name_or_import():
    for name, mtime in (("a", 1_700_000_200), ("b", 1_700_000_100)):
        path = build_stack_recording({name: 3}).write(f"{name}.data")
        os.utime(path, (mtime, mtime))
        run_checked("opstore", "import", path, "--name", name)
    assert [row["session"] for row in read_rows("opstore", "trend")] == ["b", "a"]


@pytest.mark.usefixtures("recorded")
def test_the_documented_recipe_fails_a_slower_build(project):
    [recipe] = re.findall(
        r"```sh\n(# Gate.*?)```", (REPOSITORY / "docs/comparing.md").read_text(), re.S
    )
    for side, rounds in (("base", 10), ("head", 60)):
        (project / side).mkdir()
        source = project / side / "bench.c"
        source.write_text(
            f"int main() {{ for (volatile long i = 0; i < {rounds}000000 * 6; i++); }}"
        )
        capture_output("gcc", source, "-o", source.with_suffix(""))
    path = f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [require_program("sh"), "-c", recipe],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 3, result.stderr
    assert "the total is" in result.stderr
    assert "base-1 ... base-5 (5 runs)" in (project / "diff.md").read_text()
