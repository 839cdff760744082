"""Slices: the samples of one event, time bin and thread. The page sums those that are selected."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opstore.model.metadata import OFF_CPU_EVENT, WALL_CLOCK_EVENT
from opstore.profile.arrays import GroupBy, Ints, pack_keys, sum_by_key
from opstore.profile.block import SAMPLE_COUNT_COLUMNS, Block
from opstore.profile.summaries import Summary
from opstore.query.execution import QueryExecution
from opstore.query.profile import Profile
from opstore.query.sample_filter import parse_sample_labels
from opstore.query.scan import scan_blocks
from opstore.table import escape_control_characters
from opstore.web.packing import PackedColumn, pack_integers
from opstore.web.time_bins import TimeBins

_SLICE_COLUMNS = ("event", "bin", "context", "isWaiting", "isExcluded")


class SlicedBlock(NamedTuple):
    """A block with a row for each stored interval, and the `_SLICE_COLUMNS` of its rows.

    `isExcluded` marks samples outside the selected images, which count only in their callers' totals.
    """

    block: Block
    slice_columns: Summary


def list_context_fields(profile: Profile) -> list[str]:
    """Return the fields of a context that distinguish slices."""
    return ["comm", "pid", "tid"] + ["labels"] * (
        WALL_CLOCK_EVENT.name in profile.sum_event_totals()
    )


class SliceScanner:
    """Reads the selection as `SlicedBlock`s, which share one numbering of contexts."""

    def __init__(self, execution: QueryExecution, time_bins: TimeBins) -> None:
        self._execution, self._time_bins = execution, time_bins
        self._events = list(execution.profile.sum_event_totals())
        self._context_ids: dict[tuple[str, int, int], int] = {}

    def scan_blocks(self, expand: bool, by_image: bool) -> list[SlicedBlock]:
        """Return the selected samples. The parameters are those of `query.scan.scan_blocks`."""
        fields = list_context_fields(self._execution.profile)
        blocks = scan_blocks(self._execution, expand, by_image, fields, self._time_bins.count > 0)
        return [
            self._slice_block(block, self._time_bins.assign_bins(session))
            for session, block in blocks
        ]

    def _slice_block(self, block: Block, bin_by_interval: Ints) -> SlicedBlock:
        rows, intervals = block.rows.split_by_interval()
        block = replace(block, rows=rows)
        names = [event.name for event in block.events]
        # An event that is not selected has no sample rows.
        event_ids = [self._events.index(name) if name in self._events else 0 for name in names]
        context_ids = [
            self._context_ids.setdefault((c.comm, c.pid, c.tid), len(self._context_ids))
            for c in block.contexts
        ]
        states = [parse_sample_labels(c.labels).get("state", "running") for c in block.contexts]
        is_waiting = np.array([name == OFF_CPU_EVENT.name for name in names], bool)[rows.event]
        is_waiting |= np.array([state != "running" for state in states], bool)[rows.context]
        images = self._execution.profile.sample_filter.images
        is_excluded = np.array(
            [images is not None and image.name not in images for image in block.images], np.int8
        )
        columns: Summary = {
            "event": np.array(event_ids, np.int32)[rows.event],
            "bin": bin_by_interval[intervals],
            "context": np.array(context_ids, np.int32)[rows.context],
            "isWaiting": is_waiting.astype(np.int8),
            "isExcluded": is_excluded[block.location_image][block.get_leaf_locations()],
        }
        return SlicedBlock(block, columns)

    def list_contexts(self) -> list[dict[str, Any]]:
        """Return the command, pid and tid of each `context`."""
        return [
            {"comm": escape_control_characters(comm), "pid": pid, "tid": tid}
            for comm, pid, tid in self._context_ids
        ]


class SlicedRows(NamedTuple):
    """Costs by `key` and `slice`, sorted by both, and the `_SLICE_COLUMNS` of each slice.

    With this order, the page's sums over a million nodes access memory sequentially.
    """

    slices: Summary
    rows: Summary

    def merge_bins(self, bin_map: Ints) -> SlicedRows:
        """Return the rows with their bins renumbered by `bin_map`."""
        slices, slice_ids = _intern_slices(self.slices | {"bin": bin_map[self.slices["bin"]]})
        return _sum_rows(slices, slice_ids[self.rows["slice"]], self.rows)

    def pack_columns(self) -> dict[str, PackedColumn]:
        """Return the columns of both tables, as the page reads them."""
        columns = self.slices | {"keyDelta": np.diff(self.rows["key"], prepend=0)} | self.rows
        return {name: pack_integers(column) for name, column in columns.items() if name != "key"}


def sum_by_slice(rows: Summary) -> SlicedRows:
    """Return `rows` summed by their `_SLICE_COLUMNS` and their column `key`."""
    return _sum_rows(*_intern_slices(rows), rows)


def _intern_slices(rows: Summary) -> tuple[Summary, Ints]:
    """Return the distinct slices of `rows` in ascending order, and the slice of each row."""
    keys, key_bits = pack_keys([rows[name] for name in _SLICE_COLUMNS])
    if 1 << key_bits > len(keys):
        groups = GroupBy(keys)
        first_rows, slice_ids = groups.first_rows, groups.get_group_ids()
    else:  # A table of all possible keys needs no sort.
        keys = keys.view(np.int64)
        row_by_key = np.full(1 << key_bits, -1, np.int32)
        row_by_key[keys] = np.arange(len(keys), dtype=np.int32)
        is_used = row_by_key >= 0
        first_rows, slice_ids = row_by_key[is_used], (is_used.cumsum(dtype=np.int32) - 1)[keys]
    return {name: rows[name][first_rows] for name in _SLICE_COLUMNS}, slice_ids


def _sum_rows(slices: Summary, slice_ids: Ints, rows: Summary) -> SlicedRows:
    counts = {name: rows[name] for name in SAMPLE_COUNT_COLUMNS}
    return SlicedRows(slices, sum_by_key({"key": rows["key"], "slice": slice_ids}, counts))
