"""Cost per second from session to session."""

lazy from collections.abc import Sequence

from opstore.errors import NoMatchError
from opstore.query.aggregate import query_rows
from opstore.query.patterns import is_symbol_alias, match_patterns
from opstore.reports.callgraph import require_stacks
from opstore.reports.diagnostics import list_session_warnings
from opstore.reports.ranking import compute_percent
from opstore.store.time_range import get_start_time
from opstore.table import Table, aggregate_rows, filter_rows
from opstore.units import format_time
lazy from opstore.query.execution import QueryExecution
lazy from opstore.reports.flat import SymbolFilter
lazy from opstore.table import Columns

_COLUMNS = ("samples", "percent", "period", "event", "session", "started", "per_second", "unit")


class _LazySymbolSet(set[str]):
    """Matches each name on first lookup, so that thousands of sessions are read only once."""

    def __init__(self, symbol_filter: SymbolFilter) -> None:
        self._symbol_filter = symbol_filter
        self.matches: dict[str, bool] = {}

    def __contains__(self, name: object) -> bool:
        if (is_match := self.matches.get(str(name))) is None:
            is_match = not self._symbol_filter.include or _is_matched(
                str(name), self._symbol_filter.include
            )
            self.matches[str(name)] = is_match
        return is_match


def _is_matched(name: str, patterns: Sequence[str]) -> bool:
    return bool(
        match_patterns("", patterns, [name], is_symbol_alias, comma_lists=False, required=False)
    )


def _query_session_costs(
    execution: QueryExecution, symbol_filter: SymbolFilter, inclusive: bool
) -> Columns:
    if not (symbol_filter.include or symbol_filter.exclude or inclusive):
        return query_rows(execution, "images", ["session"])
    if inclusive:
        require_stacks(execution.profile.sessions)
    symbols = _LazySymbolSet(symbol_filter)
    rows = query_rows(execution, "inclusive" if inclusive else "symbols", ["session"], symbols)
    # Whether a pattern is a literal name or a glob depends on the full set of names.
    selected = symbol_filter.match_names(list(symbols.matches))
    rows = filter_rows(rows, [name in selected for name in rows["symbol"]])
    if len(names := sorted({*rows.pop("symbol")})) > 1 and inclusive:
        raise NoMatchError(
            f"--inclusive follows one symbol, and {len(names)} match: {', '.join(names[:5])}"
        )
    return aggregate_rows([rows])


def report_trend(
    execution: QueryExecution, symbol_filter: SymbolFilter, inclusive: bool = False
) -> Table:
    """Return the selected cost per second for each event and session, oldest first."""
    costs = {
        (row["event"], row["session"]): (row["samples"], row["period"])
        for row in Table(_query_session_costs(execution, symbol_filter, inclusive))
    }
    sessions = sorted(execution.profile.sessions, key=get_start_time)
    totals = [execution.profile.sample_filter.sum_event_totals([session]) for session in sessions]
    rows = []
    for name in execution.profile.sum_event_totals():
        for session, session_totals in zip(sessions, totals, strict=True):
            if event := session_totals.get(name):
                samples, period = costs.get((name, session.name), (0, 0))
                share = compute_percent(period, event.period)
                started = format_time(get_start_time(session))
                seconds = execution.profile.get_selected_period(session)[1]
                rate = round(period / seconds, 3) if seconds else None
                rows.append((samples, share, period, name, session.name, started, rate, event.unit))
    table = Table.from_rows(_COLUMNS, rows)
    table.sessions = [session.name for session in sessions]
    table.notes = [*execution.list_warnings(), *list_session_warnings(sessions, False)]
    return table
