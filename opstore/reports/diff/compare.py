"""What changed between two sets of runs."""

lazy from collections.abc import Sequence
lazy from typing import Any

from opstore.errors import OpstoreError, UsageError
from opstore.query.aggregate import query_rows
from opstore.query.execution import check_patterns_matched
from opstore.reports.callgraph import list_stack_warnings, require_stacks
from opstore.reports.diagnostics import list_session_warnings
from opstore.reports.diff.matching import (
    find_rebuilt_images,
    get_comparable_symbols,
    match_clock_events,
    match_images,
    match_script_functions,
)
from opstore.reports.diff.run_totals import compare_run_totals, describe_status_problem
from opstore.reports.diff.sequential import estimate_paired_changes
from opstore.reports.diff.statistics import Change, estimate_changes
from opstore.reports.flat import SymbolFilter, query_summary_rows
from opstore.table import Table
lazy from opstore.query.execution import QueryExecution
lazy from opstore.reports.diff.inclusive import aggregate_inclusive
lazy from opstore.reports.lines import query_line_rows
lazy from opstore.reports.ranking import RowLimit, summarize_omitted_rows
lazy from opstore.table import Columns

type Key = tuple[Any, ...]
"""An image and a symbol, and by line also a file and a line."""

TOTAL = "[total]"
LEVELS = ("image", "symbol", "line")
NORMALIZATIONS = ("total", "duration")
_CHANGE_COLUMNS = ("before", "after", "change_percent", "low", "high", "verdict")


class Comparison:
    """The changes in cost from `before` to `after`. Each session of either side is one run.

    If `before` selects what lies outside a time range, each side is one run, and costs are per second.
    """

    def __init__(
        self,
        before: QueryExecution,
        after: QueryExecution,
        level: str = "symbol",
        inclusive: bool = False,
        normalize: str | None = None,
        is_paired: bool = False,
    ) -> None:
        """With `is_paired`, the sides' runs were alternated, and may be compared after each pair."""
        self._is_paired = is_paired
        time_range = before.profile.query.time_range
        self._is_range_comparison = bool(time_range and time_range.is_inverted)
        if self._is_range_comparison:
            self.before, self.after = (
                [QueryExecution(side.profile, side)] for side in (before, after)
            )
            normalize = normalize or "duration"
        else:
            self.before, self.after = (
                [side.restrict_to_session(session) for session in side.profile.sessions]
                for side in (before, after)
            )
        self.runs = [*self.before, *self.after]
        self.level, self.inclusive, self._normalize = level, inclusive, normalize
        self.sessions = [session for run in self.runs for session in run.profile.sessions]
        event_totals = [run.profile.sum_event_totals() for run in self.runs]
        self.event_aliases = match_clock_events(event_totals)
        """The compared event that each recorded one stands for, where their names differ."""
        self._events = [
            {self.event_aliases.get(name, name): total for name, total in totals.items()}
            for totals in event_totals
        ]
        self.events = [name for name in self._events[0] if all(name in e for e in self._events)]
        self.unshared = sorted({name for each in self._events for name in each} - {*self.events})
        if not self.events:
            raise OpstoreError(f"the sessions have no event in common: {', '.join(self.unshared)}")
        for run in self.runs if inclusive else ():
            require_stacks(run.profile.sessions)
        self._self_rows = [_query_summary(run, "symbols") for run in self.runs]
        check_patterns_matched([before, after])
        self.images = match_images(
            self._self_rows[: len(self.before)], self._self_rows[len(self.before) :]
        )
        # A function with no cost of its own is only among the inclusive rows.
        named_rows = (
            [_query_summary(run, "inclusive") for run in self.runs]
            if inclusive
            else self._self_rows
        )
        self._renamed_symbols = match_script_functions(
            named_rows[: len(self.before)], named_rows[len(self.before) :]
        )
        self._rebuilt = find_rebuilt_images(self._self_rows, self.images)
        self._rows = list(map(self._query_run_rows, self.runs, named_rows, strict=True))

    def _query_run_rows(self, run: QueryExecution, rows: Columns) -> Columns:
        if not self.inclusive:
            if self.level != "line":
                return rows
            return query_line_rows(run, ["image"], SymbolFilter())
        if self.level == "symbol":
            keys = set(zip(rows["event"], rows["image"], self._get_symbols(rows), strict=True))
            # Where a function has clones, one may call another, so their totals cannot be added.
            if len(keys) == len(rows["event"]):
                return rows
        return aggregate_inclusive(run, self.level, self._get_symbols)

    def _get_images(self, rows: Columns) -> list[str]:
        return [self.images.get(image) or image for image in rows["image"]]

    def _get_symbols(self, rows: Columns) -> list[str]:
        return self.match_symbols(rows["symbol"], self._get_images(rows))

    def match_symbols(self, symbols: Sequence[str], images: Sequence[str]) -> list[str]:
        """Return the name under which each symbol, in its canonical image, is compared."""
        names = get_comparable_symbols({"symbol": symbols}, images, self._rebuilt)
        renamed = self._renamed_symbols
        return [renamed.get(name, name) for name in names] if renamed else names

    def compute_factors(self, totals: Sequence[float]) -> list[float]:
        """Return what each run's costs are multiplied by."""
        sizes: list[float] = [1] * len(totals)
        if self._normalize == "total":
            sizes = [total / (totals[0] or 1) for total in totals]
        elif self._normalize == "duration" or self._do_runs_outlast_range():
            sizes = [
                sum(run.profile.get_selected_period(session)[1] for session in run.profile.sessions)
                for run in self.runs
            ]
            if not self._normalize:
                # Sessions with different resolutions round one range to different lengths.
                sizes = [size / sizes[0] for size in sizes] if all(sizes) else [1] * len(sizes)
        if not all(sizes):
            session_name = self.runs[sizes.index(0)].profile.list_session_names()[0]
            raise OpstoreError(f"cannot normalize by {self._normalize}: {session_name} has none")
        return [1 / size for size in sizes]

    def _do_runs_outlast_range(self) -> bool:
        """Return whether all runs have the same time range, and none ends within it."""
        time_range, *other_ranges = {run.profile.query.time_range for run in self.runs}
        if other_ranges or not time_range or time_range.end is None:
            return False
        axes = [session.metadata.time_axis for session in self.sessions]
        return all(axis and axis.length >= time_range.end * 1e9 for axis in axes)

    def _compute_effective_period(self, run: QueryExecution, event: str) -> float:
        """Return the variance per unit of cost over whole sessions, since a range may be empty."""
        sample_filter = run.profile.sample_filter._replace(time_filter=None)
        totals = sample_filter.sum_event_totals(run.profile.sessions)
        total = {self.event_aliases.get(name, name): each for name, each in totals.items()}[event]
        return total.sum_squared_periods / (total.period or 1) or 1

    def _compute_costs(self, event: str, factors: list[float]) -> dict[Key, list[float]]:
        """Return each row's cost in each run."""
        costs: dict[Key, list[float]] = {}
        for run, (rows, factor) in enumerate(zip(self._rows, factors, strict=True)):
            symbols = (
                [""] * len(rows["event"]) if self.level == "image" else self._get_symbols(rows)
            )
            columns: list[Sequence[Any]] = [self._get_images(rows), symbols]
            if self.level == "line":
                columns += [[path.rpartition("/")[2] for path in rows["file"]], rows["line"]]
            keys = zip(*columns, strict=True)
            for key, name, period in zip(keys, rows["event"], rows["period"], strict=True):
                if self.event_aliases.get(name, name) == event:
                    if key not in costs:
                        costs[key] = [0] * len(factors)
                    costs[key][run] += period * factor
        return costs

    def compute_totals(self, event: str) -> list[int]:
        """Return the selected period of `event` in each run."""
        return [
            sum(
                [
                    period
                    for name, period in zip(rows["event"], rows["period"], strict=True)
                    if self.event_aliases.get(name, name) == event
                ]
            )
            for rows in self._self_rows
        ]

    def has_samples(self, run: QueryExecution) -> bool:
        """Return whether any sample of `run`, one of `runs`, is selected."""
        return any(self._self_rows[self.runs.index(run)]["samples"])

    def compute_changes(
        self, event: str, symbol_filter: SymbolFilter
    ) -> tuple[Change, list[tuple[Key, Change]]]:
        """Return the change in the total of `event`, and in its rows, largest first."""
        totals = self.compute_totals(event)
        factors = self.compute_factors(totals)
        costs = self._compute_costs(event, factors)
        if symbol_filter.include or symbol_filter.exclude:
            if self.level == "image":
                raise UsageError("-i and -e choose symbols, so they do not go with --by image")
            selected = symbol_filter.match_names(
                [name for rows in self._rows for name in self._get_symbols(rows)]
            )
            costs = {key: each for key, each in costs.items() if key[1] in selected}
        # Samples of unequal periods have a larger variance than as many equal ones.
        effective_periods = [self._compute_effective_period(run, event) for run in self.runs]
        estimate = estimate_paired_changes if self._is_paired else estimate_changes
        total, changes = estimate(
            [cost * factor for cost, factor in zip(totals, factors, strict=True)],
            list(costs.values()),
            [
                effective_period * factor
                for effective_period, factor in zip(effective_periods, factors, strict=True)
            ],
            len(self.before),
        )
        return total, sorted(zip(costs, changes, strict=True), key=lambda row: row[1].rank)

    def build_table(self, symbol_filter: SymbolFilter, limit: RowLimit) -> Table:
        """Return a row for each event's total, followed by its changes within `limit`."""
        keys = ("image", "symbol", "file", "line")[: 4 if self.level == "line" else 2]
        rows: list[tuple[Any, ...]] = []
        omitted: list[dict[str, Any]] = []
        for event in self.events:
            total, row_changes = self.compute_changes(event, symbol_filter)
            shown = [row for row in row_changes if row[1].has_min_share(limit.threshold, total)][
                : limit.top
            ]
            unit = self._events[0][event].unit
            rows.append((*total.cells, event, *("", TOTAL, "", None)[: len(keys)], unit))
            rows += [(*change.cells, event, *key, unit) for key, change in shown]
            omitted += summarize_omitted_rows(event, len(row_changes) - len(shown))
        table = Table.from_rows((*_CHANGE_COLUMNS, "event", *keys, "unit"), rows)
        table.sessions, table.omitted = [session.name for session in self.sessions], omitted
        sides = f"before: {_format_run_names(self.before)}; after: {_format_run_names(self.after)}"
        if self._is_range_comparison:
            table.sessions = self.after[0].profile.list_session_names()
            sides = (
                f"before: the rest of {_format_names(table.sessions, 'sessions')}; after: its range"
            )
        table.title = (
            f"{'inclusive' if self.inclusive else 'self'} cost {self.describe_basis()}; {sides}"
        )
        table.time_range = self.after[0].profile.get_used_time_range()
        if not self.explain_missing_run_totals(symbol_filter):
            table.run_totals = Table.from_rows(
                (*_CHANGE_COLUMNS, "event", "name", "unit"),
                [
                    (*change.cells, "run totals", measure, "nanoseconds")
                    for measure, change in self.compare_run_totals().items()
                ],
            )
        table.notes = self._list_warnings(has_changed=set(table.columns["verdict"]) != {"same"})
        columns = table.columns
        bounds = zip(columns["before"], columns["after"], columns["high"], strict=True)
        if self._is_paired and any(old and new and high is None for old, new, high in bounds):
            table.notes.append(
                f"with {len(self.before)} runs a side, some intervals have no upper bound, and "
                "their verdict `same` shows nothing: allow more runs"
            )
        return table

    def describe_basis(self) -> str:
        """Return what the costs are relative to, such as "per run"."""
        bases = {"duration": "per second", "total": "at equal totals"}
        return bases.get(self._normalize or "", "per run")

    def explain_missing_run_totals(self, symbol_filter: SymbolFilter) -> str:
        """Return why the totals of whole runs cannot be compared, or nothing if they can."""
        if name := next(
            (session.name for session in self.sessions if not session.metadata.run), None
        ):
            return f"{name} has no run totals, which `opstore record -- COMMAND` stores"
        for profile in (self.before[0].profile, self.after[0].profile):
            sample_filter = profile.sample_filter
            if (
                sample_filter.images is not None
                or sample_filter.filters_contexts
                or sample_filter.time_filter
                or profile.stack_filter.focus
                or profile.stack_filter.ignore
                or symbol_filter.include
                or symbol_filter.exclude
            ):
                return "only a part of each run is selected"
        return "costs are normalized" if self._normalize else ""

    def compare_run_totals(self) -> dict[str, Change]:
        """Return the change in each measure of whole runs. Every session must have run totals."""
        before, after = (
            [totals for run in side if (totals := run.profile.sessions[0].metadata.run)]
            for side in (self.before, self.after)
        )
        return compare_run_totals(before, after, self._is_paired)

    def _list_warnings(self, has_changed: bool) -> list[str]:
        warnings = [
            *dict.fromkeys([*self.before[0].list_warnings(), *self.after[0].list_warnings()])
        ]
        warnings += list_session_warnings(self.sessions, with_names=True)
        if not self._is_range_comparison and (problem := describe_status_problem(self.sessions)):
            warnings.insert(0, problem)
        if self.inclusive:
            warnings += list_stack_warnings(self.sessions)
        if self.unshared:
            warnings.append(f"not on both sides, so not compared: {', '.join(self.unshared)}")
        if self._is_range_comparison:
            return warnings
        before_ids = {
            session.metadata.id for run in self.before for session in run.profile.sessions
        }
        if shared_runs := [
            run for run in self.after if run.profile.sessions[0].metadata.id in before_ids
        ]:
            warnings.append(f"on both sides, which hides change: {_format_run_names(shared_runs)}")
        if len(self.runs) == 2 and has_changed:
            warnings.append(
                "one run a side shows sampling error only: repeat runs to rule out the machine"
            )
        return warnings


def _query_summary(run: QueryExecution, kind: str) -> Columns:
    # Cached rows do not record which stack filter patterns this run matches.
    return (
        query_rows(run, kind)
        if run.profile.stack_filter.is_active
        else query_summary_rows(run, kind)
    )


def _format_run_names(runs: Sequence[QueryExecution]) -> str:
    return _format_names([run.profile.list_session_names()[0] for run in runs], "runs")


def _format_names(names: Sequence[str], noun: str) -> str:
    return (
        ", ".join(names) if len(names) < 3 else f"{names[0]} ... {names[-1]} ({len(names)} {noun})"
    )
