"""Parquet export, and the code in docs/fleets.md."""

import os
import re
import sys
import time
from datetime import date
from pathlib import Path

import duckdb
import pytest

import opstore
from tests.support.commands import (
    read_files,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.machine import REPOSITORY, require_program
from tests.support.profiles import build_random_recording
from tests.support.stacks import add_session, build_stack_recording

DOC_TEXT = (REPOSITORY / "docs/fleets.md").read_text()
VIEW, *QUERIES = re.findall(r"(?s)```sql\n(.*?);\n```", DOC_TEXT)
EXPORT = ("opstore", "export", "--to", "parquet", "-o", "fleet")
NOON_TIMESTAMP = 1_700_049_600  # 2023-11-15


def run_query(text: str) -> list[tuple]:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        return connection.execute(VIEW).execute(text).fetchall()


def count_by_session() -> dict[str, int]:
    return dict(run_query("SELECT session, sum(samples) FROM fleet GROUP BY session"))


def import_on_day(name: str, day: int, host: str, counts: dict[str, int], *options: str) -> None:
    recording = build_stack_recording(counts)
    recording.host = host
    recording_path = recording.write(f"{name}.data")
    os.utime(recording_path, (NOON_TIMESTAMP + day * 86400,) * 2)
    run_checked("opstore", "import", recording_path, "--name", name, *options)


@pytest.fixture
def fleet() -> None:
    import_on_day("a", 0, "web1", {"main;parse": 10, "main;parse;read": 30}, "--label=release=1.0")
    import_on_day("b", 0, "web2", {"main;parse": 10, "main": 50}, "--label=release=1.0")
    import_on_day("c", 1, "web1", {"main;parse": 75, "main;read": 25}, "--label=release=1.1")


def assert_query_results(top: list, trend: list, releases: list) -> None:
    symbol_rows = read_rows("opannotate", "session:*")
    assert {(image, name): samples for image, name, samples, _ in top} == sum_by_key(
        symbol_rows, "image", "symbol"
    )
    assert [float(row[3]) for row in top] == [row["percent"] for row in symbol_rows]
    assert [tuple(row) for row in trend] == [
        (date(2023, 11, 15), 20, 50),
        (date(2023, 11, 16), 75, 75),
    ]
    expected = [("parse", 20_000, 75_000), ("read", 30_000, 25_000), ("main", 50_000, 0)]
    assert [tuple(row) for row in releases] == expected


def test_the_documented_queries_on_duckdb(fleet):
    run_checked(*EXPORT, "session:*")
    assert_query_results(*map(run_query, QUERIES))


@pytest.mark.skipif(
    os.environ.get("OPSTORE_SPARK_TESTS") != "1", reason="needs OPSTORE_SPARK_TESTS=1"
)
def test_the_documented_job_and_queries_on_spark(fleet, monkeypatch):
    require_program("java")
    Path("snapshots").mkdir()
    for name in "abc":
        run_checked("opstore", "freeze", name, "-o", f"snapshots/{name}.opsnap")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv(
        "PYSPARK_SUBMIT_ARGS", "--master local[2] --conf spark.ui.enabled=false pyspark-shell"
    )
    job = {}
    for _ in range(2):
        exec(re.search(r"(?s)```python\n(.*?)```", DOC_TEXT)[1], job)
    with job["spark"] as spark:
        assert_query_results(*(spark.sql(text).collect() for text in QUERIES))


def test_the_schema_is_the_documented_one(project):
    import_on_day("a", 0, "web1", {"main;parse": 2}, "--label=k=v")
    run_checked(*EXPORT)
    table = DOC_TEXT.partition("## Schema")[2].partition("\n## ")[0]
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|.*?\|", table)))
    assert sorted(row[0] for row in run_query("DESCRIBE fleet")) == sorted(documented)
    columns = 'host, labels, unit, comm, image, symbol, "offset", stack, samples, period'
    image = str(project / "build0/app")
    assert run_query(f"SELECT {columns} FROM fleet") == [
        (
            "web1",
            {"k": "v"},
            "nanoseconds",
            "app",
            image,
            "parse",
            0x1044,
            ["parse", "main"],
            2,
            2000,
        )
    ]
    [(started, build_id)] = run_query("SELECT epoch(time), build_id FROM fleet")
    assert time.gmtime(started)[:3] == (2023, 11, 15)
    assert bytes.fromhex(build_id) in Path(image).read_bytes() and len(build_id) == 40


def test_a_file_read_in_place_is_written_once(project):
    recording_path = build_random_recording(project).write()
    for _ in range(2):
        run_checked(*EXPORT, recording_path)
    actual = run_query("SELECT event, symbol, sum(period) FROM fleet GROUP BY ALL")
    assert {row[:2]: row[2] for row in actual} == sum_by_key(
        read_rows("opannotate", recording_path), "event", "symbol", of="period"
    )


def test_a_session_that_changes_keeps_one_file(project):
    import_on_day("a", 1, "web1", {"main;parse": 2})
    run_checked(*EXPORT, "a")
    before = read_files(project / "fleet")
    assert "already holds" in run_checked(*EXPORT, "a").err
    assert read_files(project / "fleet") == before
    import_on_day("a", 0, "web1", {"main;read": 3}, "--append")
    run_checked(*EXPORT, "a")
    assert run_query("SELECT day, sum(samples) FROM fleet GROUP BY day") == [
        (date(2023, 11, 15), 5)
    ]
    run_checked("opstore", "freeze", "a")
    run_checked("opstore", "rename", "a", "b")
    opstore.open("b").export("parquet", project / "fleet")
    assert count_by_session() == {"b": 5}


def test_different_selection_requires_force(fleet):
    run_checked(*EXPORT, "a")
    assert "--force" in run_expecting_error(*EXPORT, "a", "--focus", "read")
    assert "parse" in run_expecting_error(*EXPORT, "a", "--ignore", "prase", "--force")
    assert count_by_session() == {"a": 40}
    run_checked(*EXPORT, "a", "--focus", "read", "--force")
    assert count_by_session() == {"a": 30}


def test_merged_session_does_not_duplicate_its_inputs(fleet):
    for name in ("ab", "bc", "abc"):
        run_checked("opstore", "merge", *name, "--name", name)
    run_checked(*EXPORT, "a", "b")
    run_checked(*EXPORT, "ab")
    assert "--force" in run_expecting_error(*EXPORT, "bc")
    assert count_by_session() == {"a": 40, "b": 60}
    run_checked(*EXPORT, "bc", "--force")
    run_checked(*EXPORT, "c", "--force")
    run_checked(*EXPORT, "abc")
    assert count_by_session() == {"a": 40, "bc": 160}
    next(Path("fleet").glob("*/host=web1/*")).unlink()
    assert "among others" in run_expecting_error(*EXPORT, "ab", "--force")


@pytest.mark.parametrize("host", ["../../../out", "/tmp/x", "a=b%41 *", "..", "é" * 300])
def test_host_name_cannot_escape_the_dataset_directory(project, host):
    import_on_day("a", 0, host, {"main;x\n\udcff": 2})
    before = set(read_files(project.parent))
    run_checked(*EXPORT)
    assert all(
        project / "fleet" in path.parents for path in set(read_files(project.parent)) - before
    )
    assert run_query("SELECT host, symbol FROM fleet") == [(host[:40], r"x\n\xff")]


def test_parquet_needs_a_directory():
    add_session("a", {"main": 1})
    Path("fleet").write_text("existing")
    assert "not a directory" in run_expecting_error(*EXPORT, "--force")
    assert "stdout" in run_expecting_error(*EXPORT[:-1], "-", status=2)


def test_undated_session_is_dated_by_its_import(store):
    Path("stacks.txt").write_text("main;parse 7\n")
    run_checked("opstore", "import", "stacks.txt", "--name", "s")
    run_checked("opstore", "freeze", "s")
    # With this mtime, the export writes the partition that earlier releases used.
    os.utime(store / "s.opsnap", (0, 0))
    run_checked(*EXPORT, "s")
    os.utime(store / "s.opsnap", (NOON_TIMESTAMP, NOON_TIMESTAMP))
    run_checked(*EXPORT, "s")
    rows = run_query("SELECT day, epoch(time), samples FROM fleet")
    assert rows == [(date(2023, 11, 15), NOON_TIMESTAMP, 7)]


def test_two_imports_of_a_recording_are_written_once(project):
    import_on_day("first", 0, "web1", {"main": 10})
    run_checked("opstore", "import", "first.data", "--name", "second")
    for selector in ("first", "second", "first.data"):
        run_checked(*EXPORT, selector)
    assert count_by_session() == {"first": 10}


def test_overlapping_time_ranges_of_a_recording_are_refused(project):
    import_on_day("whole", 0, "web1", {"main": 3000})
    run_checked("opstore", "import", "whole.data", "--name", "head", "--time", ",1ms")
    run_checked("opstore", "import", "whole.data", "--name", "tail", "--time", "1ms,")
    run_checked(*EXPORT, "head")
    run_checked(*EXPORT, "tail")
    assert "holds some samples of whole" in run_expecting_error(*EXPORT, "whole")
    assert sum(count_by_session().values()) == 3000
