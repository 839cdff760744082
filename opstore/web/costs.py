"""Report rows as columns of cost, keyed by the page's symbol ids."""

import numpy as np

from opstore.profile.arrays import Ints
from opstore.profile.block import SAMPLE_COUNT_COLUMNS
from opstore.profile.summaries import Summary
from opstore.query.execution import QueryExecution
from opstore.reports.flat import query_summary_rows
from opstore.web.packing import PackedColumn, pack_integers
from opstore.web.symbol_index import PageSymbolIndex
lazy from opstore.table import Columns

_SYMBOL_COLUMNS = ("symbol", "image", "build", "symbol_address")
_CALLER_COLUMNS = ("caller", "caller_image", "caller_build", "caller_address")


def get_symbol_ids(
    rows: Columns, symbol_index: PageSymbolIndex, columns: tuple[str, ...] = _SYMBOL_COLUMNS
) -> Ints:
    """Return each row's symbol id. `columns` names the symbol, image, build and address."""
    return np.array(
        list(map(symbol_index.get_row_symbol_id, *(rows[name] for name in columns), strict=True)),
        np.int64,
    )


def concatenate_summaries(summaries: list[Summary]) -> Summary:
    """Concatenate one or more summaries that have the same columns."""
    if len(summaries) == 1:
        return dict(summaries[0])
    return {name: np.concatenate([summary[name] for summary in summaries]) for name in summaries[0]}


def pack_call_arcs(
    execution: QueryExecution, symbol_index: PageSymbolIndex
) -> dict[str, PackedColumn]:
    """Return the cost by event, caller and callee, for calls that came with no whole stack."""
    rows = query_summary_rows(execution, "edges")
    events = list(execution.profile.sum_event_totals())
    columns = {
        "event": np.array(list(map(events.index, rows["event"])), np.int64),
        "symbol": get_symbol_ids(rows, symbol_index),
        "caller": get_symbol_ids(rows, symbol_index, _CALLER_COLUMNS),
        **{name: np.array(rows[name], np.int64) for name in SAMPLE_COUNT_COLUMNS},
    }
    return {name: pack_integers(column) for name, column in columns.items()}
