"""Seeded simulations. `OPSTORE_LONG_TESTS=1 pytest -s tests/reports/test_diff_statistics.py` prints the rates."""

import numpy as np
import pytest

from opstore.reports.diff.statistics import compute_critical_value, estimate_changes
from tests.support.children import scale_iterations

FUNCTION_COUNT, SAMPLE_COUNT = 2000, 100_000
SHARES = np.append(0.05, 0.95 * (zipf := 1 / np.arange(2, FUNCTION_COUNT + 1)) / zipf.sum())


@pytest.mark.parametrize(
    ("alpha", "degrees_of_freedom", "expected"),
    [
        (0.05, 1, 12.706),
        (0.05, 2, 4.303),
        (0.05, 3, 3.182),
        (0.02, 4, 3.747),
        (0.02, 8, 2.896),
        (0.01, 5, 4.032),
        (0.001, 1, 636.619),
        (0.001, 10, 4.587),
        (0.001, 15, 4.073),
        (0.05, 120, 1.980),
        (0.05, 1000, 1.962),
        (0.05, None, 1.960),
        (0.00001, None, 4.417),
    ],
)
def test_quantiles_equal_those_of_the_tables(alpha, degrees_of_freedom, expected):
    assert compute_critical_value(alpha, degrees_of_freedom) == pytest.approx(expected, abs=0.0006)


def simulate_run(rng, slowdown, has_variable_period, run_noise, function_noise):
    """Return each function's cost, and the run's effective period: sum(period²) / sum(period)."""
    rates = SAMPLE_COUNT * SHARES * rng.lognormal(0, run_noise)
    rates *= rng.lognormal(0, function_noise, FUNCTION_COUNT)
    rates[0] *= slowdown
    counts = rng.poisson(rates)
    if not has_variable_period:
        return counts * 1000.0, 1000.0
    periods = rng.uniform(100, 1900, counts.sum())
    costs = np.bincount(np.repeat(np.arange(FUNCTION_COUNT), counts), periods, FUNCTION_COUNT)
    return costs, float((periods**2).sum() / periods.sum())


def simulate_comparison(rng, run_count, slowdown, *noise):
    factors = [1] * run_count + [slowdown] * run_count
    costs, effective_periods = zip(
        *(simulate_run(rng, factor, *noise) for factor in factors), strict=True
    )
    costs = np.array(costs)
    return estimate_changes(
        costs.sum(1).tolist(), costs.T[costs.any(0)].tolist(), effective_periods, run_count
    )


@pytest.mark.parametrize(
    ("run_count", "has_variable_period", "run_noise", "function_noise"),
    [
        (1, False, 0, 0),
        (1, True, 0, 0),
        (3, False, 0, 0),
        (5, True, 0, 0),
        (3, False, 0.02, 0),
        (5, False, 0.03, 0),
        (5, False, 0.02, 0.02),
    ],
)
def test_false_positives_are_rare_and_a_slowdown_is_detected(
    run_count, has_variable_period, run_noise, function_noise
):
    rng, trial_count = np.random.default_rng(run_count), scale_iterations(10, 200)
    noise = (has_variable_period, run_noise, function_noise)
    false_positives = detections = 0
    for _ in range(trial_count):
        total, changes = simulate_comparison(rng, run_count, 1, *noise)
        false_positives += any(change.verdict != "same" for change in (total, *changes))
        detections += simulate_comparison(rng, run_count, 1.2, *noise)[1][0].verdict == "slower"
    print(
        f"\n{run_count} runs, {noise}: "
        f"{false_positives / trial_count:.1%} false positives, {detections / trial_count:.1%} detected"
    )
    tolerance = scale_iterations(1, 0)  # A few trials cannot measure a rate of 5%.
    assert false_positives <= 0.05 * trial_count + tolerance
    assert detections >= 0.95 * trial_count - tolerance
