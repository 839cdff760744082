"""The page's samples: the whole tree of functions, and costs by slice for nodes and addresses."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from opstore.errors import NoMatchError
from opstore.profile.arrays import Ints, append_value, sum_by_id
from opstore.profile.block import SAMPLE_COUNT_COLUMNS
from opstore.profile.summaries import Summary
from opstore.query.execution import QueryExecution
from opstore.query.profile import Profile
from opstore.reports.calltree import CallTree
from opstore.reports.flamegraph import build_flame_tree, extract_subtree
from opstore.store.time_range import get_start_time
from opstore.web.addresses import build_address_rows
from opstore.web.costs import concatenate_summaries
from opstore.web.packing import PackedColumn, count_packed_bytes, pack_integers
from opstore.web.session_sums import sum_sessions
from opstore.web.slices import SlicedRows, SliceScanner, sum_by_slice
from opstore.web.symbol_index import PageSymbolIndex
from opstore.web.time_bins import TimeBins

_MAX_PACKED_BYTES = 8_500_000
"""Leaves room for names and listings in a page of 10 MB."""
_MIN_BINS = 16
_COARSENING_FACTOR = 4
_MIN_SAMPLED_EPOCHS = 512
_SAMPLING_RATIO = 32
_ESTIMATE_MARGIN = 1.5
"""Bins are merged in advance only if the estimated size exceeds the limit by this factor."""


def select_time_bins(profile: Profile, has_totals: bool) -> TimeBins:
    """Return the finest bins, unless a sample of many epochs shows that these cannot fit the page.

    An epoch that lies within one bin is read faster, and coarse bins leave fewer rows to sort.
    """
    time_bins = TimeBins(profile)
    if len(profile.sessions) < _MIN_SAMPLED_EPOCHS or not time_bins.is_one_recording():
        return time_bins
    epochs = sorted(
        filter(profile.get_time_filter().has_selected_intervals, profile.sessions),
        key=get_start_time,
    )
    subset = profile._replace(
        sessions=tuple(epochs[len(epochs) // 2 :][: len(epochs) // _SAMPLING_RATIO])
    )
    subset_samples, all_samples = (
        sum(event.samples for event in each.sum_event_totals().values())
        for each in (subset, profile)
    )
    if len(epochs) < _MIN_SAMPLED_EPOCHS or not subset_samples:
        return time_bins
    subset_bins = time_bins.merge_bins(1)
    try:
        execution = sum_sessions(QueryExecution(subset), subset_bins)
        tables = _SampleTables(execution, subset_bins, PageSymbolIndex(), has_totals)
    except NoMatchError:
        return time_bins
    max_bytes = _MAX_PACKED_BYTES * _ESTIMATE_MARGIN * subset_samples / all_samples
    return time_bins.merge_bins(tables.pack_rows(max_bytes)[1])


def build_sample_data(
    execution: QueryExecution, time_bins: TimeBins, symbol_index: PageSymbolIndex, has_totals: bool
) -> dict[str, Any]:
    """Return the page's `tree`, `addresses`, their rows of cost, `contexts` and `time`.

    With `has_totals`, samples in images that are not selected are included, and marked. Time is
    coarsened while the result exceeds `_MAX_PACKED_BYTES`; no function or sample is dropped.
    """
    tables = _SampleTables(execution, time_bins, symbol_index, has_totals)
    max_bytes = _MAX_PACKED_BYTES - count_packed_bytes(tables.tree, tables.addresses)
    rows, bins_per_group = tables.pack_rows(max_bytes)
    return {
        "tree": tables.tree,
        "addresses": tables.addresses,
        **rows,
        "contexts": tables.contexts,
        "time": time_bins.build_page_data(bins_per_group),
    }


class _SampleTables:
    """The packed tables of nodes and addresses, and the rows of cost that index them."""

    def __init__(
        self,
        execution: QueryExecution,
        time_bins: TimeBins,
        symbol_index: PageSymbolIndex,
        has_totals: bool,
    ) -> None:
        scanner = SliceScanner(execution, time_bins)
        blocks = scanner.scan_blocks(expand=True, by_image=not has_totals)
        call_tree = build_flame_tree(execution, blocks=[sliced.block for sliced in blocks])
        self.tree, positions = _pack_tree(call_tree, symbol_index.add_functions(call_tree))
        node_rows: Summary = {
            **concatenate_summaries([sliced.slice_columns for sliced in blocks]),
            **call_tree.rows.get_columns(SAMPLE_COUNT_COLUMNS),
            "key": positions,
        }
        if execution.profile.stack_filter.inline:  # Expanded blocks have no addresses.
            blocks = scanner.scan_blocks(expand=False, by_image=True)
        self.addresses, address_rows = build_address_rows(blocks, symbol_index)
        self.contexts = scanner.list_contexts()
        self._rows = {"nodeRows": node_rows, "addressRows": address_rows}
        self._bin_count = time_bins.count

    def pack_rows(self, max_bytes: float) -> tuple[dict[str, dict[str, PackedColumn]], int]:
        """Return the rows, and how many bins were merged into one so that they fit `max_bytes`."""
        bins_per_group, bin_count = 1, self._bin_count
        with ThreadPoolExecutor(len(self._rows)) as pool:  # numpy and zlib release the GIL.
            tables = list(pool.map(sum_by_slice, self._rows.values()))
            while True:
                packed = list(pool.map(SlicedRows.pack_columns, tables))
                is_small_enough = count_packed_bytes(*packed) <= max_bytes
                if is_small_enough or bin_count < _MIN_BINS * _COARSENING_FACTOR:
                    return dict(zip(self._rows, packed, strict=True)), bins_per_group
                bins = np.arange(bin_count) // _COARSENING_FACTOR
                bin_count = -(-bin_count // _COARSENING_FACTOR)
                bins_per_group *= _COARSENING_FACTOR
                bin_maps = [append_value(bins, bin_count)] * len(tables)
                tables = list(pool.map(SlicedRows.merge_bins, tables, bin_maps))


def _pack_tree(call_tree: CallTree, symbols: Ints) -> tuple[dict[str, PackedColumn], Ints]:
    """Return the sampled nodes in preorder, and the position of each sample row's node.

    `ascent` is the number of levels from the previous node up to a node's parent.
    """
    rows = call_tree.rows
    row_counts = sum_by_id(rows.node, np.ones(len(rows), np.int64), len(call_tree.tree))
    is_sampled = call_tree.tree.sum_subtrees(row_counts) > 0
    tree, _ = extract_subtree(call_tree.tree, is_sampled)
    positions, _ = tree.compute_preorder()
    depths, node_symbols = np.empty((2, len(tree)), np.int32)
    depths[positions], node_symbols[positions] = tree.compute_depths(), symbols[tree.location]
    columns = {
        "ascent": pack_integers(1 - np.diff(depths, prepend=0)),
        "symbol": pack_integers(node_symbols),
    }
    return columns, positions[(is_sampled.cumsum() - 1)[rows.node]]
