"""Attribution of inlined library code to the line of the project that calls it."""

lazy from collections.abc import Callable, Sequence

from opstore.reports.lines import (
    build_line_rows,
    query_source_rows,
    rank_line_rows,
)
lazy from opstore.model.frame import Frame
lazy from opstore.query.execution import QueryExecution
lazy from opstore.reports.annotate.source_text import SourceTextLoader
lazy from opstore.reports.flat import SymbolFilter, match_filter_symbols
lazy from opstore.reports.ranking import RowLimit
lazy from opstore.table import Table


def find_project_frame(frames: Sequence[Frame], is_project_file: Callable[[str], bool]) -> int:
    """Return the index of the innermost project frame in the inline chain `frames`.

    If there is none, return that of the innermost frame in the out-of-line function's file.
    """
    if len(frames) == 1:  # The first call of `is_project_file` reads every segment's images.
        return 0
    paths = [frame[1] for frame in frames]
    for index, path in enumerate(paths):
        if is_project_file(path):
            return index
    return paths.index(paths[-1]) if paths[-1] else 0


def report_project_lines(
    execution: QueryExecution,
    by: Sequence[str],
    symbol_filter: SymbolFilter,
    limit: RowLimit,
    source_loader: SourceTextLoader,
) -> Table:
    """Return the ranked source lines, with each sample at the frame of `find_project_frame`."""
    inline, is_project_file = execution.profile.stack_filter.inline, source_loader.is_project_file
    symbols = None if inline else match_filter_symbols(execution, symbol_filter)
    rows = query_source_rows(execution, by, symbols)
    chains = [chain[find_project_frame(chain, is_project_file) :] for chain in rows.pop("frames")]
    table = rank_line_rows(
        execution, build_line_rows(rows, chains, symbol_filter, inline), by, limit
    )
    if not any(is_project_file(chain[0][1]) for chain in chains):
        table.notes.append(
            "no sampled line is in a kept source file: pass --source-root or --source-map OLD=NEW"
        )
    return table
