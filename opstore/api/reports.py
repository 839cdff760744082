"""Queries: the tables that the commands print."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
lazy import reprlib

from opstore.errors import UsageError
from opstore.model.time_axis import TimeRange
from opstore.query.execution import QueryExecution
from opstore.query.profile import Profile as ResolvedQuery
from opstore.query.profile import resolve_query
from opstore.query.request import Query
from opstore.query.selector import SAMPLE_TAGS, Selection
from opstore.query.stack_filter import StackFilter
from opstore.reports import flat
from opstore.reports.ranking import RowLimit
from opstore.store.directory import Store
from opstore.store.file_readers import ReadScope
from opstore.table import Table
from opstore.units import parse_time_range
lazy from opstore.export.registry import export_profile
lazy from opstore.reports.annotate.project_lines import report_project_lines
lazy from opstore.reports.annotate.source_text import SourceTextLoader
lazy from opstore.reports.callgraph import report_call_graph, report_inclusive
lazy from opstore.reports.diff.compare import Comparison
lazy from opstore.reports.diff.runs import expand_side, invert_time_range, resolve_side
lazy from opstore.reports.lines import report_lines

type Path = str | os.PathLike[str]
type Names = str | Sequence[str]
type TimeBounds = str | tuple[float | None, float | None]


def normalize_names(names: Names) -> list[str]:
    """Return `names` as a list; a string is one name."""
    return [names] if isinstance(names, str) else list(names)


class Profile:
    """A selection of samples. It keeps no file open between queries.

    Each query sees one state of each session: the one that was opened, or the current one once
    that has been compacted, frozen or rewritten.
    """

    def __init__(self, profile: ResolvedQuery) -> None:
        self._profile = profile
        self.sessions = profile.list_session_names()

    def __repr__(self) -> str:
        return f"<opstore.Profile of {reprlib.repr(self.sessions)}>"

    @contextmanager
    def _start_execution(self, time_step: float | None = None) -> Iterator[QueryExecution]:
        with ReadScope():
            self._profile = self._profile.refresh_sessions()
            query = self._profile.query._replace(time_step=time_step)
            yield QueryExecution(self._profile._replace(query=query))

    def totals(
        self, by: Names = "image", top: int | None = None, interval: float | None = None
    ) -> Table:
        """Return what `optime` prints. By `time`, a row is `interval` seconds."""
        with self._start_execution(interval) as execution:
            return flat.report_totals(execution, normalize_names(by), _build_row_limit(top))

    def symbols(
        self, include: Names = (), exclude: Names = (), top: int | None = None, by: Names = "image"
    ) -> Table:
        """Return what `opannotate` prints."""
        with self._start_execution() as execution:
            return flat.report_symbols(
                execution,
                normalize_names(by),
                _build_symbol_filter(include, exclude),
                _build_row_limit(top),
            )

    def addresses(self, include: Names = (), exclude: Names = (), top: int | None = None) -> Table:
        """Return what `opannotate -d` prints."""
        with self._start_execution() as execution:
            return flat.report_addresses(
                execution, ["image"], _build_symbol_filter(include, exclude), _build_row_limit(top)
            )

    def lines(self, include: Names = (), exclude: Names = (), top: int | None = None) -> Table:
        """Return what `opannotate --lines` prints."""
        with self._start_execution() as execution:
            return report_lines(
                execution, ["image"], _build_symbol_filter(include, exclude), _build_row_limit(top)
            )

    def project_lines(
        self, include: Names = (), exclude: Names = (), top: int | None = None
    ) -> Table:
        """Return what `opannotate --project-lines` prints."""
        with self._start_execution() as execution:
            return report_project_lines(
                execution,
                ["image"],
                _build_symbol_filter(include, exclude),
                _build_row_limit(top),
                SourceTextLoader(execution.profile),
            )

    def inclusive(self, include: Names = (), exclude: Names = (), top: int | None = None) -> Table:
        """Return what `opannotate --inclusive` prints."""
        with self._start_execution() as execution:
            return report_inclusive(
                execution, _build_symbol_filter(include, exclude), _build_row_limit(top)
            )

    def calls(self, include: Names = (), exclude: Names = (), top: int | None = None) -> Table:
        """Return what `opannotate -c` prints."""
        with self._start_execution() as execution:
            return report_call_graph(
                execution, _build_symbol_filter(include, exclude), _build_row_limit(top)
            )

    def _open_other_side(self, selector: str) -> Profile:
        query = self._profile.query
        selection = query.selection
        other = Selection.parse_selectors(selection.store, expand_side(selection.store, selector))
        sample_tags = {tag: values for tag, values in selection.tags.items() if tag in SAMPLE_TAGS}
        other = other._replace(tags=frozendict(sample_tags) | other.tags)
        with ReadScope():
            return Profile(resolve_side(query._replace(selection=other)))

    def _select_time_range(self, time: TimeBounds) -> Profile:
        with self._start_execution() as execution:
            query = execution.profile.query._replace(time_range=_parse_time_bounds(time))
            return Profile(resolve_query(query, execution.profile.sessions))

    def diff(
        self,
        after: Profile | Path | None = None,
        inclusive: bool = False,
        top: int | None = None,
        time: TimeBounds | None = None,
    ) -> Table:
        """Compare with another profile, or with a selector, which gets this profile's filters.

        Each session of either side is one run.

        With no `after`, compare the rest of the sessions with this profile's time range.
        `time` replaces the time range of both sides.
        """
        if after is not None and not isinstance(after, Profile):
            after = self._open_other_side(os.fspath(after))
        if time is not None:
            after = after and after._select_time_range(time)
            return self._select_time_range(time).diff(after, inclusive, top)
        if after is None:
            with self._start_execution() as execution:
                return Profile(invert_time_range(execution.profile)).diff(self, inclusive, top)
        with (
            self._start_execution() as before_execution,
            after._start_execution() as after_execution,
        ):
            comparison = Comparison(before_execution, after_execution, "symbol", inclusive)
            return comparison.build_table(flat.SymbolFilter(), _build_row_limit(top))

    def export(self, to: str, path: Path, force: bool = False) -> None:
        """Write what `opstore export` writes."""
        with self._start_execution() as execution:
            export_profile(execution, to, os.fspath(path), force)


def _parse_time_bounds(time: TimeBounds) -> TimeRange:
    if not isinstance(time, str):
        time = ",".join("" if bound is None else str(bound) for bound in time)
    return parse_time_range(time)


def _build_row_limit(top: int | None) -> RowLimit:
    if top is not None and top < 0:
        raise UsageError(f"`top` is {top}, but must be at least 0, or None for all rows")
    return RowLimit(top)


def _build_symbol_filter(include: Names, exclude: Names) -> flat.SymbolFilter:
    return flat.SymbolFilter(normalize_names(include), normalize_names(exclude))


def open(
    *selection: Path,
    store: Path | None = None,
    focus: Names = (),
    ignore: Names = (),
    hide: Names = (),
    inline: bool = False,
    no_idle: bool = False,
    hide_native: bool = False,
    time: TimeBounds | None = None,
) -> Profile:
    """Open a selection, given as the commands' selectors. With none, open the last session.

    `time` is the text of `--time`, or its two bounds in seconds.
    """
    stack_filter = StackFilter(
        tuple(normalize_names(focus)),
        tuple(normalize_names(ignore)),
        tuple(normalize_names(hide)),
        inline,
        hide_native,
    )
    time_range = None if time is None else _parse_time_bounds(time)
    with ReadScope():
        parsed = Selection.parse_selectors(Store(store), [os.fspath(each) for each in selection])
        return Profile(resolve_query(Query(parsed, stack_filter, no_idle, time_range=time_range)))
