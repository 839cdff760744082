"""Comparing what whole runs took: elapsed, user and system time, and how they ended."""

from collections.abc import Sequence
from math import hypot, inf, sqrt
lazy import signal

from opstore.model.metadata import RunTotals
from opstore.reports.diff.sequential import estimate_paired_change
from opstore.reports.diff.statistics import ALPHA_TOTAL, Change, compute_critical_value
from opstore.store.session import Session

ELAPSED, CPU = "elapsed", "user+system"
JUDGED_MEASURES = (ELAPSED, CPU)
"""The kernel measures their sum, but divides it between user and system only by timer ticks."""
_PRECISION_NS = frozendict({ELAPSED: 1e6, "user": 10e6, "system": 10e6, CPU: 1e6})
_CRASH_SIGNALS = (
    "SIGABRT",
    "SIGBUS",
    "SIGFPE",
    "SIGILL",
    "SIGKILL",
    "SIGSEGV",
    "SIGSYS",
    "SIGTRAP",
)
_SINGLE_RUN_NOISE = 0.1
"""One run a side shows no spread, so this share of the longer run is allowed for."""


def _list_nanoseconds(run: RunTotals) -> list[float]:
    return [1e9 * seconds for seconds in (run.elapsed, run.user, run.system, run.user + run.system)]


def compare_run_totals(
    before: Sequence[RunTotals], after: Sequence[RunTotals], is_paired: bool = False
) -> dict[str, Change]:
    """Return the change in each measure, in nanoseconds, with Student's interval for the means.

    With `is_paired`, the interval is that of a sequential test on pairs of runs.
    """
    estimate_change = estimate_paired_change if is_paired else _estimate_change
    sides = (zip(*map(_list_nanoseconds, runs), strict=True) for runs in (before, after))
    return {
        measure: estimate_change(old_values, new_values, precision)
        for (measure, precision), old_values, new_values in zip(
            _PRECISION_NS.items(), *sides, strict=True
        )
    }


def _estimate_change(before: Sequence[float], after: Sequence[float], precision: float) -> Change:
    old_mean, new_mean = sum(before) / len(before), sum(after) / len(after)
    noise = _SINGLE_RUN_NOISE * max(old_mean, new_mean)
    if degrees_of_freedom := len(before) + len(after) - 2:
        squares = sum((value - old_mean) ** 2 for value in before)
        squares += sum((value - new_mean) ** 2 for value in after)
        variance = squares / degrees_of_freedom * (1 / len(before) + 1 / len(after))
        noise = compute_critical_value(ALPHA_TOTAL, degrees_of_freedom) * sqrt(variance)
    margin = hypot(noise, precision)
    if not old_mean:
        return Change(old_mean, new_mean, inf if new_mean > margin else 0, inf)
    return Change(
        old_mean, new_mean, max(new_mean - margin, 0) / old_mean, (new_mean + margin) / old_mean
    )


def describe_status_problem(sessions: Sequence[Session]) -> str:
    """Return how the runs of `sessions` ended, if they differ or all crashed, or else nothing."""
    name_by_status = {run.status: s.name for s in reversed(sessions) if (run := s.metadata.run)}
    if len(name_by_status) < 2:
        # A shell reports its child's fatal signal as an exit status, so both count as a crash.
        for status, name in name_by_status.items():
            for signal_name in _CRASH_SIGNALS if status > 128 else ():
                if status == 128 + signal.Signals[signal_name]:
                    return (
                        f"{name} ended with status {status}, as after {signal_name}, so the runs "
                        "may not have finished their work"
                    )
        return ""
    endings = (f"{name} with status {status}" for status, name in sorted(name_by_status.items()))
    return (
        f"the runs ended differently, so they may not have done the same work: {', '.join(endings)}"
    )
