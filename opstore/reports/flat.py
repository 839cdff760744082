"""The flat reports: totals, symbols and addresses."""

lazy from collections.abc import Sequence

from opstore.errors import NoMatchError
from opstore.query.aggregate import get_column_name, query_rows, query_top_rows
from opstore.query.sample_filter import RECORD_COMMAND_BY_FIELD
from opstore.reports.ranking import rank_rows
from opstore.table import filter_rows
lazy from opstore.query.cache import get_or_compute
lazy from opstore.query.execution import QueryExecution
lazy from opstore.query.patterns import is_symbol_alias, match_patterns
lazy from opstore.query.top_symbols import query_top_symbols
lazy from opstore.reports.ranking import RowLimit
lazy from opstore.reports.timeline import report_timeline
lazy from opstore.table import Columns, Table


class SymbolFilter:
    """The patterns of -i and -e."""

    __slots__ = ("exclude", "include")

    def __init__(self, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self.include = tuple(include)
        self.exclude = tuple(exclude)

    def match_names(self, symbols: Sequence[str]) -> set[str]:
        """Return the selected `symbols`. An `include` pattern that matches none is an error."""
        names = set(symbols)
        included = match_patterns("symbol", self.include, names, is_symbol_alias, comma_lists=False)
        excluded = match_patterns(
            "", self.exclude, names, is_symbol_alias, comma_lists=False, required=False
        )
        return (included if self.include else names) - excluded

    def filter_rows(self, rows: Columns) -> Columns:
        """Return the `rows` whose symbol is selected."""
        if not (self.include or self.exclude):
            return rows
        selected = self.match_names(rows["symbol"])
        return filter_rows(rows, [name in selected for name in rows["symbol"]])


def query_summary_rows(
    execution: QueryExecution, kind: str, by: Sequence[str] = ("image",)
) -> Columns:
    """Return `query_rows`, through the result cache if --inline makes it read DWARF."""
    if execution.profile.stack_filter.inline:
        return get_or_compute(execution, (kind, by), lambda: query_rows(execution, kind, by))
    return query_rows(execution, kind, by)


def filter_sampled_rows(
    execution: QueryExecution, symbol_filter: SymbolFilter, rows: Columns
) -> Columns:
    """Return `symbol_filter.filter_rows` of self costs. The error says if a symbol is only a caller."""
    try:
        return symbol_filter.filter_rows(rows)
    except NoMatchError:
        if not all(session.metadata.calls == "stacks" for session in execution.profile.sessions):
            raise
    symbol_filter.match_names([*rows["symbol"], *query_rows(execution, "inclusive")["symbol"]])
    raise NoMatchError(
        "a symbol of -i is in stacks, but has no samples of its own. Use --inclusive, -c or "
        "--tree, or charge its callees to it with --hide or --hide-native."
    )


def match_filter_symbols(execution: QueryExecution, symbol_filter: SymbolFilter) -> set[str] | None:
    """Return the sampled symbols that `symbol_filter` selects, or None if it has no patterns."""
    if not (symbol_filter.include or symbol_filter.exclude):
        return None
    rows = query_rows(execution, "symbols", inline=False)
    return set(filter_sampled_rows(execution, symbol_filter, rows)["symbol"])


def report_totals(execution: QueryExecution, by: Sequence[str], limit: RowLimit) -> Table:
    """Return the cost of each combination of the keys in `by`."""
    if "time" in by:
        return report_timeline(execution, by, limit)
    table = rank_rows(
        execution, query_rows(execution, "images", by), [get_column_name(key) for key in by], limit
    )
    for key in by:
        if key in RECORD_COMMAND_BY_FIELD and set(table.columns[key]) <= {None, ""}:
            table.notes.append(f"no {key} was recorded: use `{RECORD_COMMAND_BY_FIELD[key]}`")
    return table


def report_symbols(
    execution: QueryExecution, by: Sequence[str], symbol_filter: SymbolFilter, limit: RowLimit
) -> Table:
    """Return the self cost of each selected symbol, grouped by the keys in `by`."""
    is_plain = list(by) == ["image"] and not (symbol_filter.include or symbol_filter.exclude)
    if is_plain and (result := query_top_symbols(execution.profile, limit.top, limit.threshold)):
        return rank_rows(execution, result[0], ["image", "symbol"], limit, remainders=result[1])
    rows = filter_sampled_rows(
        execution, symbol_filter, query_summary_rows(execution, "symbols", by)
    )
    return rank_rows(execution, rows, [*map(get_column_name, by), "symbol"], limit)


def report_addresses(
    execution: QueryExecution, by: Sequence[str], symbol_filter: SymbolFilter, limit: RowLimit
) -> Table:
    """Return the cost of each sampled address of the selected symbols."""
    keys = [*map(get_column_name, by), "symbol", "address"]
    if (names := match_filter_symbols(execution, symbol_filter)) is not None:
        return rank_rows(execution, query_rows(execution, "addresses", by, names), keys, limit)
    rows, remainders = query_top_rows(execution, "addresses", by, limit.top)
    return rank_rows(execution, rows, keys, limit, remainders=remainders)
