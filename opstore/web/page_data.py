"""Everything that the page shows, from the queries that the commands print."""

from typing import Any

from opstore.encoding.catalog import encode_event_total
from opstore.errors import NoMatchError
from opstore.model.metadata import DURATION_EVENTS
from opstore.query.execution import QueryExecution
from opstore.reports.annotate.source_text import SourceTextLoader
from opstore.reports.callgraph import list_stack_warnings
from opstore.reports.diagnostics import list_session_warnings, sum_counter
from opstore.reports.flamegraph import COLOURS
from opstore.reports.flat import SymbolFilter, report_symbols
from opstore.reports.ranking import RowLimit
from opstore.reports.session_list import report_session_images, report_sessions
from opstore.reports.trend import report_trend
from opstore.table import Table, escape_control_characters
from opstore.web.addresses import build_line_table
from opstore.web.costs import pack_call_arcs
from opstore.web.listings import build_code_listings
from opstore.web.samples import build_sample_data, select_time_bins
from opstore.web.session_sums import sum_sessions
from opstore.web.symbol_index import PageSymbolIndex

_SYMBOLS_WITH_LINES = 100
_MAX_SESSIONS = 50
_MIN_SUMMED_SESSIONS = 16


def build_page_data(
    execution: QueryExecution,
    source_loader: SourceTextLoader | None,
) -> dict[str, Any]:
    """Return the data for `render_html`."""
    call_modes = {session.metadata.calls for session in execution.profile.sessions}
    has_totals = call_modes == {"stacks"}
    time_bins, symbol_index = select_time_bins(execution.profile, has_totals), PageSymbolIndex()
    is_summed = len(execution.profile.sessions) >= _MIN_SUMMED_SESSIONS
    source = sum_sessions(execution, time_bins) if is_summed else execution
    try:
        samples = build_sample_data(source, time_bins, symbol_index, has_totals)
    except NoMatchError:
        execution.finish_scan()  # A pattern that matches nothing is the more precise error.
        raise
    execution.finish_scan()
    hottest = report_symbols(source, ["image"], SymbolFilter(), RowLimit(_SYMBOLS_WITH_LINES))
    listings, sources = build_code_listings(source, source_loader, symbol_index.get_row_symbol_id)
    images = execution.profile.sample_filter.images
    data = {
        "title": _format_title(execution),
        "events": [
            encode_event_total(event._replace(name=escape_control_characters(name)))
            | {"isDuration": name in DURATION_EVENTS}
            for name, event in execution.profile.sum_event_totals().items()
        ],
        "hasTotals": has_totals,
        "selectedImages": None
        if images is None
        else sorted(map(escape_control_characters, images)),
        "colours": COLOURS,
        **samples,
        "arcs": pack_call_arcs(source, symbol_index)
        if all(call_modes) and not has_totals
        else None,
        **build_line_table(source, set(hottest.columns["symbol"]), symbol_index),
        "listings": listings,
        "sourceFiles": len(sources),
        "trend": _encode_rows(report_trend(execution, SymbolFilter()))
        if len(execution.profile.sessions) > 1 and not time_bins.is_one_recording()
        else [],
        **_build_summary(execution),
    }
    return data | symbol_index.build_page_data()


def _format_title(execution: QueryExecution) -> str:
    first, *others = (name.rpartition("/")[2] for name in execution.profile.list_session_names())
    return escape_control_characters(f"{first} and {len(others)} more" if others else first)


def _encode_rows(table: Table) -> list[dict[str, Any]]:
    return [
        {
            key: escape_control_characters(value) if isinstance(value, str) else value
            for key, value in row.items()
        }
        for row in table
    ]


def _build_summary(execution: QueryExecution) -> dict[str, Any]:
    sessions, stack_filter = execution.profile.sessions, execution.profile.stack_filter
    warnings = [
        *execution.list_warnings(),
        *list_session_warnings(sessions, True),
        *list_stack_warnings(sessions),
    ]
    arguments = [
        f"{tag}:{pattern}"
        for tag, values in execution.profile.selection.tags.items()
        for pattern in values
    ]
    if time_range := execution.profile.get_used_time_range():
        arguments.append("--time {:.12g},{:.12g}".format(*time_range))
    for option in ("focus", "ignore", "hide"):
        arguments += [f"--{option} {pattern}" for pattern in getattr(stack_filter, option)]
    symbolization_errors = {
        row["image"]: row["problem"]
        for session in sessions[:_MAX_SESSIONS]
        for row in _encode_rows(report_session_images(session))
        if row["problem"] and row["samples"]
    }
    return {
        "selection": escape_control_characters(
            " ".join(
                arguments
                + ["--inline"] * stack_filter.inline
                + ["--hide-native"] * stack_filter.hide_native
            )
        ),
        "sessions": _encode_rows(report_sessions(sessions[:_MAX_SESSIONS])),
        "sessionCount": len(sessions),
        "duration": sum(execution.profile.get_selected_period(session)[1] for session in sessions),
        "recorded": sum(event.samples for session in sessions for event in session.metadata.events),
        "counters": {name: sum_counter(sessions, name) for name in ("lost", "unnamed")},
        "problems": list(symbolization_errors.items()),
        "notes": list(map(escape_control_characters, dict.fromkeys(warnings))),
    }
