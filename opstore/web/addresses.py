"""Rows of cost by address, with source lines for the hottest symbols."""

from typing import Any

import numpy as np

from opstore.profile.arrays import GroupBy, sum_by_id
from opstore.profile.block import SAMPLE_COUNT_COLUMNS
from opstore.profile.summaries import Summary
from opstore.query.addresses import get_location_addresses
from opstore.query.execution import QueryExecution
from opstore.reports.lines import query_address_frames
from opstore.table import escape_control_characters
from opstore.web.costs import concatenate_summaries, get_symbol_ids
from opstore.web.packing import PackedColumn, pack_integers, pack_strings
from opstore.web.slices import SlicedBlock
from opstore.web.symbol_index import PageSymbolIndex
from opstore.web.weights import compute_weights

_MAX_ADDRESSES = 70_000


def build_address_rows(
    blocks: list[SlicedBlock], symbol_index: PageSymbolIndex
) -> tuple[dict[str, PackedColumn], Summary]:
    """Return the table of `symbol` and `address`, and sample rows whose `key` indexes it.

    An empty `address` stands for all the pruned addresses of its symbol.
    """
    parts = [_list_sample_rows(sliced, symbol_index) for sliced in blocks]
    symbols, addresses = concatenate_summaries([locations for locations, _ in parts]).values()
    distinct_addresses, address_ids = np.unique(addresses, return_inverse=True)
    locations = GroupBy(symbols, address_ids)
    bounds = np.cumsum([len(locations["symbol"]) for locations, _ in parts])[:-1]
    for (_, rows), ids in zip(parts, np.split(locations.get_group_ids(), bounds), strict=True):
        rows["location"] = ids[rows["location"]]
    rows = concatenate_summaries([rows for _, rows in parts])
    location_ids = rows.pop("location")
    row_weights = compute_weights(rows["event"], rows["samples"], rows["period"])
    ranking = np.argsort(-sum_by_id(location_ids, row_weights, len(locations)), kind="stable")
    # Ids are shifted by one, so that 0 marks a pruned address.
    symbols, shifted_ids = symbols[locations.first_rows], address_ids[locations.first_rows] + 1
    shifted_ids[ranking[_MAX_ADDRESSES:]] = 0
    entries = GroupBy(symbols, shifted_ids)
    shifted_ids = shifted_ids[entries.first_rows]
    # In hex, because JavaScript's numbers cannot hold every address.
    hex_addresses = [
        f"{address:x}" if shifted_id else ""
        for shifted_id, address in zip(
            shifted_ids.tolist(), distinct_addresses[shifted_ids - 1].tolist(), strict=True
        )
    ]
    table = {
        "symbol": pack_integers(symbols[entries.first_rows]),
        "address": pack_strings(hex_addresses),
    }
    return table, rows | {"key": entries.get_group_ids()[location_ids]}


def _list_sample_rows(
    sliced: SlicedBlock, symbol_index: PageSymbolIndex
) -> tuple[Summary, Summary]:
    """Return the `symbol` and `address` of each sampled location, and rows whose `location` it is."""
    block = sliced.block
    rows = sliced.slice_columns | block.rows.get_columns(SAMPLE_COUNT_COLUMNS)
    rows["location"] = block.get_leaf_locations()
    if rows["isExcluded"].any():
        is_selected = rows["isExcluded"] == 0
        rows = {name: column[is_selected] for name, column in rows.items()}
    is_sampled = np.zeros(len(block.location_offset), bool)
    is_sampled[rows["location"]] = True
    rows["location"] = (is_sampled.cumsum(dtype=np.int32) - 1)[rows["location"]]
    table, block_symbols = block.symbols.columns, block.symbols.symbol_id_by_location[is_sampled]
    symbols = np.zeros(len(table.name), np.int32)
    for index in np.flatnonzero(np.bincount(block_symbols)).tolist():
        image = block.images[table.image[index]]
        symbols[index] = symbol_index.get_row_symbol_id(
            table.name[index], image.name, image.build, table.address[index]
        )
    addresses = get_location_addresses(block)[is_sampled]
    return {"symbol": symbols[block_symbols], "address": addresses}, rows


def build_line_table(
    execution: QueryExecution, symbol_names: set[str], symbol_index: PageSymbolIndex
) -> dict[str, Any]:
    """Return the `files` and `lines` of the sampled addresses of `symbol_names`."""
    rows = query_address_frames(execution, ["image"], symbol_names, inlined=False)
    files: dict[str, int] = {}
    lines: dict[int, dict[str, tuple[int, int]]] = {}
    symbols = get_symbol_ids(rows, symbol_index).tolist()
    for symbol, address, frames in zip(symbols, rows["address"], rows["frames"], strict=True):
        _, file, line = frames[0]
        if file:
            position = files.setdefault(file, len(files)), max(line, 0)
            lines.setdefault(symbol, {})[f"{address:x}"] = position
    return {"files": list(map(escape_control_characters, files)), "lines": lines}
