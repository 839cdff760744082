"""Summing the rows of many segments in bounded memory."""

from opstore import table
from opstore.table import RowAccumulator, aggregate_rows, count_rows


def test_parts_are_summed_as_they_arrive(monkeypatch):
    monkeypatch.setattr(table, "_MIN_PENDING_ROWS", 10)
    accumulator = RowAccumulator()
    for index in range(1000):
        accumulator.add_rows({"symbol": ["main", f"worker_{index % 2}"], "samples": [1, 3]})
        assert sum(map(count_rows, accumulator.parts)) < 20
    rows = aggregate_rows(accumulator.parts)
    assert list(zip(*rows.values(), strict=True)) == [
        ("main", 1000),
        ("worker_0", 1500),
        ("worker_1", 1500),
    ]
