"""Intervals for a change in cost. docs/comparing.md explains the method."""

from math import atan, cos, erfc, exp, hypot, inf, log, pi, sin, sqrt
lazy from collections.abc import Sequence

# The false positive rate is split between the total and all other rows.
ALPHA_TOTAL = ALPHA_ROWS = 0.02
# The weight, in degrees of freedom, of the pooled variance in each row's variance.
_POOLED_WEIGHT = 4
_POOLED_DEGREES_OF_FREEDOM = 10
_MIN_POOLED_SAMPLES = 100


def compute_two_sided_tail(value: float, degrees_of_freedom: int | None) -> float:
    """Return P(|X| > `value`) under Student's t, or if `degrees_of_freedom` is None, a normal."""
    if degrees_of_freedom is None:
        return erfc(value / sqrt(2))
    angle = atan(value / sqrt(degrees_of_freedom))
    is_odd = degrees_of_freedom % 2
    term, series = (cos(angle) if is_odd else 1.0), 0.0
    for step in range(1 + is_odd, degrees_of_freedom, 2):
        series += term
        term *= cos(angle) ** 2 * step / (step + 1)
    central_mass = sin(angle) * series
    return 1 - (2 / pi * (angle + central_mass) if is_odd else central_mass)


def compute_critical_value(alpha: float, degrees_of_freedom: int | None = None) -> float:
    """Return the value whose two-sided tail probability is `alpha`, by bisection."""
    low, high = 0.0, 1e6
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (
            (middle, high)
            if compute_two_sided_tail(middle, degrees_of_freedom) > alpha
            else (low, middle)
        )
    return high


class RunGroup:
    """Repeated runs. `effective_period` is a cost's sampling variance divided by that cost."""

    def __init__(self, totals: Sequence[float], effective_period: float) -> None:
        self.runs = len(totals)
        self.effective_period = effective_period
        mean = sum(totals) / self.runs
        self.speeds = [total / mean if total else 1 for total in totals]
        self.common_squares = sum((speed - 1) ** 2 for speed in self.speeds)
        self.common_squares -= (self.runs - 1) * effective_period / (mean or 1)

    def compute_excess_squares(self, costs: Sequence[float]) -> float:
        """Return a row's relative sum of squares, less the part from sampling and run speed."""
        if self.runs == 1 or not (mean := sum(costs) / self.runs):
            return 0
        pairs = zip(costs, self.speeds, strict=True)
        return (
            sum((cost / speed / mean - 1) ** 2 for cost, speed in pairs)
            - (self.runs - 1) * self.effective_period / mean
        )


class VarianceModel:
    """The variance of a change: sampling error, run speed, and each row's excess variance."""

    def __init__(
        self,
        before: RunGroup,
        after: RunGroup,
        rows: Sequence[tuple[Sequence[float], Sequence[float]]],
    ) -> None:
        self._before, self._after = before, after
        self._degrees_of_freedom = degrees_of_freedom = before.runs + after.runs - 2
        self._mean_variance_factor = 1 / before.runs + 1 / after.runs
        alpha = ALPHA_ROWS / max(len(rows), 1)
        self._total_critical_value, self._row_critical_value = (
            compute_critical_value(ALPHA_TOTAL),
            compute_critical_value(alpha),
        )
        self._common_margin = self._pooled_variance = self._spread_critical_value = 0.0
        if degrees_of_freedom:
            # A slow run slows every row at once, so this part needs no correction for their number.
            variance = max(before.common_squares + after.common_squares, 0) / degrees_of_freedom
            self._common_margin = compute_critical_value(ALPHA_TOTAL, degrees_of_freedom) * sqrt(
                variance * self._mean_variance_factor
            )
            self._spread_critical_value = compute_critical_value(
                alpha, degrees_of_freedom + _POOLED_DEGREES_OF_FREEDOM
            )
            min_cost = _MIN_POOLED_SAMPLES * before.effective_period * before.runs
            excesses = [
                self._compute_excess_variance(*row) for row in rows if sum(row[0]) >= min_cost
            ]
            self._pooled_variance = max(sum(excesses) / max(len(excesses), 1), 0)

    def _compute_excess_variance(self, before: Sequence[float], after: Sequence[float]) -> float:
        return (
            self._before.compute_excess_squares(before) + self._after.compute_excess_squares(after)
        ) / self._degrees_of_freedom

    def compute_interval(
        self, before: Sequence[float], after: Sequence[float], is_total: bool = False
    ) -> tuple[float, float]:
        """Return the bounds of after over before, as ratios of mean cost."""
        spread = self._common_margin
        if self._degrees_of_freedom and not is_total:
            weighted = (
                self._degrees_of_freedom * max(self._compute_excess_variance(before, after), 0)
                + _POOLED_WEIGHT * self._pooled_variance
            )
            variance = weighted / (self._degrees_of_freedom + _POOLED_WEIGHT)
            spread = hypot(
                spread, self._spread_critical_value * sqrt(variance * self._mean_variance_factor)
            )
        old, new = (
            sum(before) / self._before.effective_period,
            sum(after) / self._after.effective_period,
        )
        low, high = compute_odds_interval(
            new, old, self._total_critical_value if is_total else self._row_critical_value
        )
        centre = new / old if old and new else low or high
        if spread and 0 < centre < inf:
            low = low and centre * exp(-hypot(log(low / centre), spread))
            high = (
                high if high == inf else centre * exp(min(hypot(log(high / centre), spread), 700))
            )
        scale = (self._after.effective_period / self._after.runs) / (
            self._before.effective_period / self._before.runs
        )
        return low * scale, high * scale


class Change:
    """A mean cost before and after, and the bounds of their ratio."""

    def __init__(
        self, before: float, after: float, low: float, high: float, standard_error: float = inf
    ) -> None:
        self.standard_error = standard_error
        """That of the ratio's logarithm, where it is known."""
        self.before, self.after, self.low, self.high = before, after, low, high
        self.ratio = self.after / self.before if self.before else inf
        self.verdict = "slower" if self.low > 1 else "faster" if self.high < 1 else "same"
        self.rank = (self.verdict == "same", -abs(self.after - self.before))
        percents = map(_convert_ratio_to_percent, (self.ratio, self.low, self.high))
        self.cells = (round(self.before), round(self.after), *percents, self.verdict)

    def has_min_share(self, percent: float, total: Change) -> bool:
        """Return whether this is at least `percent` of `total`, on either side."""
        sides = ((self.before, total.before), (self.after, total.after))
        return not percent or any(
            cost and 100 * cost >= percent * total_cost for cost, total_cost in sides
        )

    def compute_margin(self) -> float:
        """Return the minimum detectable slowdown, in percent."""
        return 100 * (self.ratio / self.low - 1) if self.low else inf


def _convert_ratio_to_percent(ratio: float) -> float | None:
    return None if ratio > 1e12 else round(100 * (ratio - 1), 2)


def estimate_changes(
    totals: Sequence[float],
    rows: Sequence[Sequence[float]],
    effective_periods: Sequence[float],
    before_count: int,
) -> tuple[Change, list[Change]]:
    """Return the change in the total and each row. The first `before_count` runs are before."""
    before = RunGroup(totals[:before_count], sum(effective_periods[:before_count]) / before_count)
    after = RunGroup(
        totals[before_count:],
        sum(effective_periods[before_count:]) / (len(effective_periods) - before_count),
    )
    model = VarianceModel(
        before, after, [(costs[:before_count], costs[before_count:]) for costs in rows]
    )

    def estimate_change(costs: Sequence[float], is_total: bool = False) -> Change:
        old, new = costs[:before_count], costs[before_count:]
        interval = model.compute_interval(old, new, is_total)
        return Change(sum(old) / len(old), sum(new) / len(new), *interval)

    # Most rows have a few samples, so many are alike.
    keys = list(map(tuple, rows))
    changes = {costs: estimate_change(costs) for costs in set(keys)}
    return estimate_change(totals, is_total=True), [changes[costs] for costs in keys]


def compute_odds_interval(
    successes: float, failures: float, critical: float
) -> tuple[float, float]:
    """Wilson's interval with continuity correction, for the ratio of two Poisson counts."""

    def compute_lower_bound(successes: float, failures: float) -> float:
        count, successes = successes + failures, successes - 0.5
        if successes <= 0:
            return 0
        root = critical * sqrt(critical**2 / 4 + successes * (count - successes) / count)
        share = (successes + critical**2 / 2 - root) / (count + critical**2)
        return share / (1 - share) if share < 1 else successes

    reverse = compute_lower_bound(failures, successes)
    return compute_lower_bound(successes, failures), 1 / reverse if reverse > 0 else inf
