"""Requests on one profile are independent, and their filters apply to each session separately."""

from pathlib import Path

import pytest

import opstore
from opstore.encoding.segment import Segment
from opstore.proto import pprof
from opstore.query.execution import QueryExecution
from opstore.query.profile import resolve_query
from opstore.query.request import Query
from opstore.query.selector import Selection
from opstore.reports.calltree import build_call_tree
from opstore.store.directory import Store
from opstore.store.file_readers import ReadScope
from tests.support.commands import read_rows, run_expecting_error


def test_export_warning_does_not_reach_later_reports():
    Path("in.txt").write_text(
        "app 1 1.0: 5 cycles: 10 a (/app)\napp 1 2.0: 900 cycles: 20 b (/app)\n"
    )
    profile = opstore.open("in.txt")
    profile.export("folded", "out.folded")
    assert profile.totals().notes == []


def test_call_tree_does_not_modify_cached_blocks(monkeypatch):
    opstore.add("first", {("main", "parse"): 3}, event="b")
    opstore.add("second", {("start", "main", "render"): 4}, event="a")
    decode_block, decoded = Segment.read_block, []

    def list_columns(block):
        return [column.tolist() for column in block.rows.get_columns().values()]

    def record_block(segment, time_axis):
        block = decode_block(segment, time_axis)
        decoded.append((block, list_columns(block)))
        return block

    monkeypatch.setattr(Segment, "read_block", record_block)
    # Without merging, the call tree receives the decoded rows themselves.
    monkeypatch.setattr("opstore.query.scan._merge_blocks", iter)
    monkeypatch.setattr("opstore.query.scan.project_contexts", lambda block, fields: block)
    with ReadScope():
        profile = resolve_query(Query(Selection.parse_selectors(Store(None), ["session:*"])))
        assert build_call_tree(QueryExecution(profile)).rows.samples.sum() == 7
    assert len(decoded) == 2
    assert all(list_columns(block) == expected for block, expected in decoded)


def test_bug_in_a_query_is_not_reported_as_corrupt_data(monkeypatch):
    def raise_type_error(*arguments):
        raise TypeError("a bug")

    opstore.add("mine", {"main": 1})
    monkeypatch.setattr("opstore.query.aggregate.take_values", raise_type_error)
    with pytest.raises(TypeError, match="a bug"):
        opstore.open("mine").symbols()


@pytest.fixture
def mixed_labels(imported):
    message = pprof.Profile(string_table=b",samples,count,main,tenant,a,b".split(b","))
    message.sample_type.add(type=1, unit=2)
    message.function.add(id=1, name=3)
    message.location.add(id=1).line.add(function_id=1)
    for value_index, count in ((5, 1), (6, 2)):
        message.sample.add(location_id=[1], value=[count]).label.add(key=4, str=value_index)
    Path("labelled.pb").write_bytes(message.SerializeToString())
    imported("on-samples", "labelled.pb")
    opstore.add("on-session", {"main": 4}, labels={"tenant": "a"})
    opstore.add("other-value", {"main": 8}, labels={"tenant": "c"})
    opstore.add("unlabelled", {"main": 16})


@pytest.mark.parametrize("command", ["optime", "opannotate", "opannotate --lines"])
def test_label_selects_by_session_label_and_by_sample_label(mixed_labels, command):
    expected = {"a": 5, "b": 2, "c": 8, "b,c": 10, "*": 15}
    actual = {
        pattern: sum(
            row["samples"] for row in read_rows(*command.split(), f"label:tenant={pattern}")
        )
        for pattern in expected
    }
    assert actual == expected
    assert "tenant" in run_expecting_error(*command.split(), "label:tenant=d")
