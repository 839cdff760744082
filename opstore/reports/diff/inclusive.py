"""Inclusive cost by image, line or merged symbol, which stored symbol totals cannot give."""

from typing import Any
lazy from collections.abc import Callable

from opstore.model.frame import UNKNOWN
from opstore.profile.arrays import intern_items
from opstore.profile.summaries import InclusiveAggregator
from opstore.query.scan import scan_blocks
from opstore.table import aggregate_rows, filter_rows, take_values, transpose_rows
lazy from opstore.query.execution import QueryExecution
lazy from opstore.table import Columns

_KEYS = {
    "image": ("image",),
    "symbol": ("image", "symbol"),
    "line": ("image", "symbol", "file", "line"),
}


def aggregate_inclusive(
    execution: QueryExecution, level: str, get_symbol_names: Callable[[Columns], list[str]]
) -> Columns:
    """Return inclusive rows at `level`. Symbols that `get_symbol_names` names alike are merged."""
    parts = []
    for session, block in scan_blocks(
        execution, expand=level == "symbol", by_image=False, fields=()
    ):
        table, paths = block.symbols.columns, [image.name for image in block.images]
        names = get_symbol_names({"image": take_values(paths, table.image), "symbol": table.name})
        symbols = take_values(names, block.symbols.symbol_id_by_location.tolist())
        keys: list[tuple[Any, ...]] = []
        for path, image, span in zip(paths, block.images, block.get_image_spans(), strict=True):
            if level == "line":
                frames = execution.get_debug_info(session, image).lookup_offset_frames(
                    block.location_offset[span], False
                )
                for symbol, chain in zip(symbols[span], frames, strict=True):
                    keys.append((path, symbol, chain[0][1] or UNKNOWN, chain[0][2]))
            elif level == "symbol":
                keys += [(path, symbol) for symbol in symbols[span]]
            else:
                keys += [(path,)] * (span.stop - span.start)
        distinct, labels = intern_items(keys)
        summary = {
            name: column.tolist()
            for name, column in InclusiveAggregator(block).sum_inclusive(labels).items()
        }
        rows = transpose_rows(_KEYS[level], take_values(distinct, summary.pop("symbol"))) | summary
        rows["event"] = take_values([event.name for event in block.events], summary["event"])
        if (selected := execution.profile.sample_filter.images) is not None:
            rows = filter_rows(rows, [name in selected for name in rows["image"]])
        parts.append(rows)
    return aggregate_rows(parts)
