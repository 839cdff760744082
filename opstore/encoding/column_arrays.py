"""Transforms that make integer columns compress well, shared by several parts."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from opstore.profile.arrays import Ints, compute_run_starts, mark_run_starts
from opstore.profile.block import MAX_COUNT
lazy from opstore.encoding.columns import Part


def create_column_reader(part: Part) -> Callable[[str], Ints]:
    """Return a function from the name of a column of numbers in `part` to its int64 values."""
    return lambda name: np.asarray(part.decode_numbers(name)).astype(np.int64)


def delta_encode_groups(values: Ints, *keys: Ints) -> Ints:
    """Return each value less the one before it, or the value itself where the keys change."""
    steps = np.diff(values, prepend=values.dtype.type(0))
    restarts = np.flatnonzero(mark_run_starts(*keys))
    steps[restarts] = values[restarts]
    return steps


def delta_decode_groups(steps: Ints, lengths: Ints) -> Ints:
    """Return running sums that start again with each run."""
    sums = np.cumsum(steps)
    lengths = lengths[lengths > 0]
    starts = compute_run_starts(lengths)
    sums -= np.repeat(sums[starts] - steps[starts], lengths)
    return sums


def compute_period_steps(event: Ints, samples: Ints, period: Ints) -> Ints:
    """Return each event's median period per sample, from rows that are sorted by `event`."""
    steps = np.zeros(int(event.max(initial=-1)) + 1, np.int64)
    starts = np.flatnonzero(mark_run_starts(event))
    for start, end in pairwise([*starts.tolist(), len(event)]):
        subsample = slice(start, end, (end - start) // 64 + 1)
        ratios = np.sort(period[subsample] // np.maximum(samples[subsample], 1))
        steps[event[start]] = min(
            ratios[len(ratios) // 2], MAX_COUNT // int(samples[start:end].max(initial=1))
        )
    return steps
