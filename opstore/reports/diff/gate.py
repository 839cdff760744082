"""Whether a comparison should fail a build."""

from math import exp, inf

from opstore.errors import OpstoreError
from opstore.model.frame import UNKNOWN
from opstore.reports.diagnostics import sum_counter
from opstore.reports.diff.compare import Comparison, Key
from opstore.reports.diff.run_totals import CPU, JUDGED_MEASURES, describe_status_problem
from opstore.reports.diff.statistics import Change
from opstore.reports.flat import SymbolFilter


class Gate:
    """Judges `comparison` against a slowdown of `limit` percent."""

    def __init__(
        self, comparison: Comparison, limit: float, min_share: float, symbol_filter: SymbolFilter
    ) -> None:
        self._comparison, self._symbol_filter = comparison, symbol_filter
        self._limit, self._min_share = limit, min_share

    def list_limitations(self) -> list[str]:
        """Return what the verdict does not cover."""
        if reason := self._comparison.explain_missing_run_totals(self._symbol_filter):
            return [f"the gate sees only the sampled events, not elapsed or system time: {reason}"]
        if len(self._comparison.runs) == 2:
            return [
                "with one run a side, the gate sees only large changes in elapsed and system time"
            ]
        return []

    def find_regressions(self) -> list[str]:
        """Describe each slowdown above the limit. Inconclusive data raises `OpstoreError`."""
        self._check_data_quality()
        regressions, inconclusive = self._judge_run_totals()
        for event in self._comparison.events:
            event_regressions, event_inconclusive = self._judge_event(event)
            regressions += event_regressions
            inconclusive = event_inconclusive + inconclusive
        if inconclusive and not regressions:
            raise OpstoreError(
                f"cannot judge: too few samples, or runs too unlike, to see a change of "
                f"{self._limit:g}%: {inconclusive[0]}. Record for longer, at a higher -F, or more runs."
            )
        return regressions

    def _is_regression(self, change: Change) -> bool:
        return change.low > 1 + self._limit / 100

    def _is_within_limit(self, change: Change) -> bool:
        return change.high <= 1 + self._limit / 100

    def is_decisive(self) -> bool:
        """Return whether more runs are needless: something fails, or every total is shown to pass.

        A pass waits for every suspect function to be decided, and a failure for those that hold
        half of the change, so that it can name them.
        """
        comparison, totals, functions = self._comparison, list[Change](), list[Change]()
        if not comparison.explain_missing_run_totals(self._symbol_filter):
            changes = comparison.compare_run_totals()
            totals += [changes[measure] for measure in JUDGED_MEASURES]
        is_explained = True
        for event in comparison.events:
            total, row_changes = comparison.compute_changes(event, self._symbol_filter)
            event_functions = self._select_functions(total, row_changes).values()
            is_explained &= not any(
                self._is_suspect(change)
                and change.after - change.before > (total.after - total.before) / 2
                for change in event_functions
            )
            totals.append(total)
            functions += event_functions
        if any(map(self._is_regression, totals + functions)):
            return is_explained
        return all(map(self._is_within_limit, totals)) and not any(map(self._is_suspect, functions))

    def _is_suspect(self, change: Change) -> bool:
        """Return whether `change` is two standard errors above the limit, but not yet shown to be."""
        is_above = change.ratio * exp(-2 * change.standard_error) > 1 + self._limit / 100
        return is_above and not self._is_regression(change)

    def _describe_imprecision(self, change: Change) -> str:
        margin = change.compute_margin()
        if self._is_within_limit(change) or margin <= max(self._limit, 1):
            return ""
        return "has too few samples" if margin == inf else f"is ±{margin:.1f}%"

    def _judge_run_totals(self) -> tuple[list[str], list[str]]:
        comparison = self._comparison
        if comparison.explain_missing_run_totals(self._symbol_filter):
            return [], []
        changes = comparison.compare_run_totals()
        regressions, inconclusive = [], []
        for measure in JUDGED_MEASURES:
            if self._is_regression(change := changes[measure]):
                parts = ", ".join(
                    f"{name} {(changes[name].after - changes[name].before) / 1e9:+.3f} s"
                    for name in (("user", "system") if measure == CPU else (measure,))
                )
                regressions.append(f"{measure} time {_describe_slowdown(change)}: {parts}")
            elif len(comparison.runs) > 2 and (extent := self._describe_imprecision(change)):
                inconclusive.append(f"{measure} time {extent}")
        return regressions, inconclusive

    def _select_functions(
        self, total: Change, row_changes: list[tuple[Key, Change]]
    ) -> dict[str, Change]:
        """Return the rows that can fail the gate, by their names in messages."""
        evaluated: dict[str, Change] = {}
        for (image, symbol, *source_position), change in row_changes:
            # A new function may just be no longer inlined, so its callers are evaluated.
            is_left_to_callers = self._comparison.inclusive and (
                not change.before or symbol == UNKNOWN
            )
            if change.has_min_share(self._min_share, total) and not is_left_to_callers:
                location = ":".join(map(str, source_position)) or image.rpartition("/")[2]
                evaluated.setdefault(f"{symbol} ({location})" if symbol else image, change)
        return evaluated

    def _judge_event(self, event: str) -> tuple[list[str], list[str]]:
        total, row_changes = self._comparison.compute_changes(event, self._symbol_filter)
        evaluated = {"the total": total} | self._select_functions(total, row_changes)
        precision_checks = [("the total", total)]
        if self._symbol_filter.include and row_changes:
            key, largest = max(row_changes, key=lambda row: row[1].before + row[1].after)
            precision_checks.append((key[1], largest))
        regressions = [
            f"{name} {_describe_slowdown(change)} in {event}"
            for name, change in evaluated.items()
            if self._is_regression(change)
        ]
        inconclusive = [
            f"{name} {extent} in {event}"
            for name, change in precision_checks
            if (extent := self._describe_imprecision(change))
        ]
        return regressions, inconclusive

    def _check_data_quality(self) -> None:
        comparison = self._comparison
        if problem := describe_status_problem(comparison.sessions):
            raise OpstoreError(f"cannot judge: {problem}")
        if comparison.unshared:
            raise OpstoreError(
                f"cannot judge: {', '.join(comparison.unshared)} is not on both sides"
            )
        for session in comparison.sessions:
            if reason := session.metadata.incomplete:
                raise OpstoreError(f"cannot judge: {session.name} is incomplete: {reason}")
        for side in (comparison.before, comparison.after):
            sessions = [session for run in side for session in run.profile.sessions]
            samples = sum(event.samples for each in sessions for event in each.metadata.events)
            if (lost := sum_counter(sessions, "lost")) > samples * max(self._limit, 1) / 100:
                names, share = ", ".join(each.name for each in sessions), lost / (lost + samples)
                raise OpstoreError(f"cannot judge: {names} lost {share:.0%} of the samples")
        for event in comparison.events:
            if not all(totals := comparison.compute_totals(event)):
                session_name = comparison.runs[totals.index(0)].profile.list_session_names()[0]
                raise OpstoreError(
                    f"cannot judge: {session_name} has no selected samples of {event}"
                )


def _describe_slowdown(change: Change) -> str:
    _, _, percent, low, *_ = change.cells
    return "is new" if percent is None else f"is {percent:.1f}% slower (at least {low:.1f}%)"
