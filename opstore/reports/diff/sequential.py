"""Intervals for alternated runs that stay valid however often they are looked at.

Run n of each side forms a pair, so a machine whose speed drifts affects both alike. docs/comparing.md
explains the method.
"""

from collections.abc import Sequence
from math import exp, hypot, inf, sqrt

from opstore.reports.diff.statistics import Change, compute_critical_value, compute_odds_interval

ALPHA = 0.05
"""The chance that an interval ever excludes the true ratio, at either end."""
_MIXTURE_PRECISION = 0.5
"""The inverse variance of the prior on the effect, in standard deviations of one pair."""
_MAJOR_SHARE = 0.01
_MIN_NORMAL_COUNT = 10
"""The mean number of samples a run from which their spread is taken to be normal."""


def compute_boundary(alpha: float, pair_count: int) -> float:
    """Return the t statistic at which the normal mixture martingale reaches 1 / `alpha`.

    By Ville's inequality, normal data cross it at any count with a probability of at most `alpha`.
    """
    total = pair_count + _MIXTURE_PRECISION
    share = total / pair_count * (1 - (alpha**2 * _MIXTURE_PRECISION / total) ** (1 / pair_count))
    return sqrt((pair_count - 1) * share / (1 - share)) if share < 1 else inf


def estimate_paired_change(
    before: Sequence[float], after: Sequence[float], precision: float = 0, alpha: float = ALPHA
) -> Change:
    """Return the ratio of the means, with its bounds. Each value is uncertain by `precision` too."""
    pair_count = len(before)
    old_mean, new_mean = sum(before) / pair_count, sum(after) / pair_count
    if not (old_mean and new_mean) or pair_count < 2:
        return Change(old_mean, new_mean, 0, inf)
    squares = sum(
        (new / new_mean - old / old_mean) ** 2 for old, new in zip(before, after, strict=True)
    )
    error = hypot(sqrt(squares / (pair_count - 1)), precision / old_mean) / sqrt(pair_count)
    boundary, ratio = compute_boundary(alpha, pair_count), new_mean / old_mean
    factor = inf if boundary == inf else exp(min(boundary * error, 700))
    return Change(old_mean, new_mean, ratio / factor, ratio * factor, error)


def estimate_paired_changes(
    totals: Sequence[float],
    rows: Sequence[Sequence[float]],
    effective_periods: Sequence[float],
    pair_count: int,
) -> tuple[Change, list[Change]]:
    """Return the change in the total and in each row, with the arguments of `estimate_changes`."""
    period, min_major_cost = max(effective_periods), _MAJOR_SHARE * sum(totals)
    major_count = sum(sum(costs) >= min_major_cost for costs in rows)
    # For small counts, the nth look spends 1 / (n (n + 1)) of alpha, and these shares add up to 1.
    critical_values = {
        alpha: compute_critical_value(alpha / pair_count / (pair_count + 1))
        for alpha in (ALPHA, ALPHA / 2 / max(major_count, 1), ALPHA / 2 / max(len(rows), 1))
    }

    def estimate_change(costs: Sequence[float], alpha: float) -> Change:
        before, after = costs[:pair_count], costs[pair_count:]
        change = estimate_paired_change(before, after, 0, alpha)
        counts = sum(after) / period, sum(before) / period
        if min(counts) >= pair_count * _MIN_NORMAL_COUNT:
            return change
        low, high = compute_odds_interval(*counts, critical_values[alpha])
        if all(counts):
            low, high = min(low, change.low), max(high, change.high)
        return Change(change.before, change.after, low, high)

    changes = {
        costs: estimate_change(
            costs, ALPHA / 2 / (major_count if sum(costs) >= min_major_cost else len(rows))
        )
        for costs in set(map(tuple, rows))
    }
    return estimate_change(totals, ALPHA), [changes[tuple(costs)] for costs in rows]
