"""Cost by source line."""

lazy from collections.abc import Sequence

lazy import numpy as np

from opstore.encoding.schema import dump_json, load_json
from opstore.model.image import HIDDEN
from opstore.model.metadata import DURATION_EVENTS, OFF_CPU_IMAGE
from opstore.query.aggregate import Aggregator, get_column_name
from opstore.reports.ranking import RowLimit, compute_tie_order, rank_rows
from opstore.table import aggregate_rows, take_rows, take_values
lazy from opstore.model.frame import UNKNOWN, Frame
lazy from opstore.profile.arrays import GroupBy, intern_items
lazy from opstore.query.cache import get_or_compute
lazy from opstore.query.execution import QueryExecution
lazy from opstore.query.profile import Profile
lazy from opstore.reports.flat import SymbolFilter, match_filter_symbols, report_addresses
lazy from opstore.reports.options import ReportOptions
lazy from opstore.table import Columns, Table

NO_LINES = "build with -g, or install the debug package and run `opstore symbolize`"
_IMAGES_WITHOUT_CODE = (OFF_CPU_IMAGE, HIDDEN)


def query_address_frames(
    execution: QueryExecution, by: Sequence[str], symbols: set[str] | None, inlined: bool
) -> Columns:
    """Return rows by address, with a column of `frames`: lists of them, innermost first."""
    aggregator = Aggregator(execution, "addresses", by, symbols, inline=False)
    rows = aggregator.read_rows(with_offsets=True)
    sources, source_ids = intern_items(rows.pop("symbol_source"))
    offsets = np.array(rows.pop("symbol_offset"), np.int64)
    locations = GroupBy(source_ids, offsets)
    bounds = np.searchsorted(source_ids[locations.first_rows], np.arange(1, len(sources)))
    chains: list[tuple[Frame, ...]] = []
    for source, image_offsets in zip(
        sources, np.split(offsets[locations.first_rows], bounds), strict=False
    ):
        chains += map(
            tuple,
            execution.get_debug_info(*aggregator.sources[source]).lookup_offset_frames(
                image_offsets, inlined
            ),
        )
    return rows | {"frames": take_values(chains, locations.get_group_ids().tolist())}


def query_source_rows(
    execution: QueryExecution, by: Sequence[str], symbols: set[str] | None
) -> Columns:
    """Return rows by symbol and chain of inlined frames, for listings."""

    def compute_rows() -> Columns:
        rows = query_address_frames(execution, by, symbols, inlined=True)
        del rows["address"]
        rows = aggregate_rows([rows])
        return rows | {"frames": [dump_json(chain).decode() for chain in rows["frames"]]}

    rows = get_or_compute(execution, ("source", by, symbols and sorted(symbols)), compute_rows)
    return rows | {"frames": [load_json(text.encode()) for text in rows["frames"]]}


def find_containing_symbols(execution: QueryExecution, symbol_filter: SymbolFilter) -> set[str]:
    """Return the symbols that are selected, or contain a sampled copy of a selected function."""
    rows = query_source_rows(execution, ["image"], None)
    pairs = {
        (frame[0] or symbol, symbol)
        for symbol, frames in zip(rows["symbol"], rows["frames"], strict=True)
        for frame in frames
    }
    selected = symbol_filter.match_names([name for name, _ in pairs])
    return {symbol for name, symbol in pairs if name in selected}


def build_line_rows(
    rows: Columns, chains: Sequence[Sequence[Frame]], symbol_filter: SymbolFilter, inline: bool
) -> Columns:
    """Return `rows` summed by the file and line of the first frame of each one's chain.

    With `inline`, the symbol is that frame's function, and `symbol_filter` applies to it.
    """
    rows = rows | {
        "file": [chain[0][1] or UNKNOWN for chain in chains],
        "line": [max(chain[0][2], 0) for chain in chains],
    }
    if inline:
        pairs = list(zip(chains, rows["symbol"], strict=True))
        rows["symbol"] = [chain[0][0] or symbol for chain, symbol in pairs]
        rows["inlined_into"] = [
            " < ".join(f"{name or symbol} at {file}:{line}" for name, file, line in chain[1:])
            for chain, symbol in pairs
        ]
        rows = symbol_filter.filter_rows(rows)
    return aggregate_rows([rows])


def query_line_rows(
    execution: QueryExecution,
    by: Sequence[str],
    symbol_filter: SymbolFilter,
    addresses: bool = False,
    call_lines: bool = False,
    suggest_project_lines: bool = False,
) -> Columns:
    """Return rows by source line, and with `addresses` by address too.

    With `call_lines`, inlined code is attributed to the line of its outermost call.
    """
    inline = execution.profile.stack_filter.inline and not call_lines

    def compute_rows() -> Columns:
        symbols = None if inline else match_filter_symbols(execution, symbol_filter)
        rows = query_address_frames(execution, by, symbols, inlined=inline or call_lines)
        chains = rows.pop("frames")
        if call_lines:
            chains = [chain[-1:] for chain in chains]
        if not addresses:
            del rows["address"]
        rows = build_line_rows(rows, chains, symbol_filter, inline)
        if suggest_project_lines and _is_led_by_library_line(execution.profile, rows):
            execution.diagnostics.warnings.append(
                "--project-lines charges inlined library code to the lines that call it"
            )
        return take_rows(rows, compute_tie_order(rows))

    cache_key = ("lines", by, symbol_filter.include, symbol_filter.exclude, addresses, call_lines)
    return get_or_compute(execution, (*cache_key, suggest_project_lines), compute_rows)


def report_lines(
    execution: QueryExecution,
    by: Sequence[str],
    symbol_filter: SymbolFilter,
    limit: RowLimit,
    addresses: bool = False,
    call_lines: bool = False,
) -> Table:
    """Return the ranked `query_line_rows`."""
    rows = query_line_rows(
        execution, by, symbol_filter, addresses, call_lines, not (addresses or call_lines)
    )
    return rank_line_rows(execution, rows, by, limit)


def rank_line_rows(
    execution: QueryExecution, rows: Columns, by: Sequence[str], limit: RowLimit
) -> Table:
    """Rank the result of `build_line_rows`, with a warning if some samples have no line."""
    keys = [*map(get_column_name, by), "symbol", *["address"] * ("address" in rows), "file", "line"]
    table = rank_rows(execution, rows, keys, limit, ["inlined_into"] * ("inlined_into" in rows))
    is_time = any(name in DURATION_EVENTS for name in table.events) and all(
        event.unit == "nanoseconds" for event in table.events.values()
    )
    costs, subject = (
        (rows["period"], "this time has") if is_time else (rows["samples"], "these samples have")
    )
    cells = zip(rows["file"], rows.get("image", [""] * len(costs)), costs, strict=True)
    if missing := sum(
        [
            cost
            for file, image, cost in cells
            if file == UNKNOWN and image not in _IMAGES_WITHOUT_CODE
        ]
    ):
        table.notes.append(f"{missing / sum(costs):.1%} of {subject} no line: {NO_LINES}")
    return table


def build_location_report(execution: QueryExecution, options: ReportOptions) -> Table:
    """Return the view of --details, --lines or --call-lines."""
    details, call_lines = "details" in options.explicit, "call-lines" in options.explicit
    arguments = (execution, options.by, options.symbol_filter, options.limit)
    if "lines" in options.explicit or call_lines or execution.profile.stack_filter.inline:
        return report_lines(*arguments, details, call_lines)
    return report_addresses(*arguments)


def _is_led_by_library_line(profile: Profile, rows: Columns) -> bool:
    """Return whether the costliest row's image has kept sources, and its file is not one of them."""
    if not rows.get("image"):
        return False
    index = rows["period"].index(max(rows["period"]))
    if (path := rows["file"][index]) == UNKNOWN:
        return False
    kept_paths = list_kept_sources(profile, rows["image"][index])
    return bool(kept_paths) and path not in kept_paths


def list_kept_sources(profile: Profile, image_name: str | None = None) -> set[str]:
    """Return the source paths that `profile` has a hash of, for `image_name` or for all images."""
    return {
        path
        for session in profile.sessions
        for segment in session.open_segments()
        for image in segment.images
        if image_name in (None, image.name)
        for path in image.source.source_hashes
    }
