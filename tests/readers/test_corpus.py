"""Real recordings from other machines, against the counts that perf gave for them."""

import csv
import re
from collections import Counter

import pytest

from opstore.readers.perfdata.reader import PerfReader
from tests.support.commands import read_info, read_rows, run_checked, sum_by_key
from tests.support.machine import CORPUS, get_corpus_file

FILES = sorted(path.name for path in CORPUS.glob("perf/*.data")) or ["absent.data"]


def read_expected_counts(file_name: str) -> dict[tuple[str, str], tuple[int, int]]:
    with get_corpus_file("perf/expected.tsv").open() as table:
        return {
            (row["event"], row["image"]): (int(row["samples"]), int(row["period"]))
            for row in csv.DictReader(table, delimiter="\t")
            if row["file"] == file_name
        }


def get_base_event_name(event: str) -> str:
    return re.split("[:,#]", event.split("/")[1] if "/" in event else event)[0]


def read_reported_counts(program: str, session: str) -> dict[tuple[str, str], tuple[int, int]]:
    table = [
        {**row, "event": get_base_event_name(row["event"])} for row in read_rows(program, session)
    ]
    periods = sum_by_key(table, "event", "image", of="period")
    return {
        key: (count, periods[key]) for key, count in sum_by_key(table, "event", "image").items()
    }


@pytest.mark.parametrize("file_name", FILES)
def test_counts_match_perf_live_and_frozen(file_name):
    expected = read_expected_counts(file_name)
    assert expected
    run_checked("opstore", "import", get_corpus_file(f"perf/{file_name}"), "--name", "s")
    assert read_reported_counts("optime", "s") == expected
    assert read_reported_counts("opannotate", "s") == expected
    run_checked("opstore", "freeze", "s")
    assert read_reported_counts("optime", "s") == expected
    assert read_reported_counts("opannotate", "s") == expected


@pytest.mark.parametrize(
    "file_name",
    ["callgraph-3.4.data", "intel_pt-4.14.data", "remmap-3.2.data", "fibo.compressed2.pipe.data"],
)
def test_counts_do_not_depend_on_the_chunk_size(file_name, monkeypatch):
    monkeypatch.setattr(PerfReader, "chunk_bytes", 4096)
    assert read_reported_counts(
        "optime", str(get_corpus_file(f"perf/{file_name}"))
    ) == read_expected_counts(file_name)


@pytest.mark.parametrize("key", ["comm", "pid", "tid", "cpu"])
def test_every_grouping_sums_to_the_event_totals(key):
    totals = Counter()
    for (event, _), (samples, _) in read_expected_counts("i686-3.4.data").items():
        totals[event] += samples
    assert (
        sum_by_key(read_rows("optime", get_corpus_file("perf/i686-3.4.data"), "--by", key), "event")
        == totals
    )


@pytest.mark.parametrize(
    ("file_name", "field"),
    [
        ("lost_samples-4.4.data", "lost"),
        ("piped.target.throttled-3.4.data", "throttled"),
        ("sleep.compressed2.pipe.data", "incomplete"),
    ],
)
def test_info_reports_loss_throttling_and_truncation(file_name, field):
    run_checked("opstore", "import", get_corpus_file(f"perf/{file_name}"), "--name", "s")
    assert read_info("s")[field] not in (0, "0", "", "no", None)
