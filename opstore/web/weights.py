"""The weight by which the page ranks symbols, and chooses the addresses to keep."""

import numpy as np

from opstore.profile.arrays import Ints

_EVENT_WEIGHT = 2**32


def compute_weights(events: Ints, samples: Ints, periods: Ints) -> Ints:
    """Return each row's share of its event's period as an integer, which is 0 only if it is empty.

    Periods of different events are not comparable, and one sample may be a wait of any length.
    """
    shares = periods / np.maximum(np.bincount(events, periods), 1)[events]
    weights: Ints = np.ceil(shares * _EVENT_WEIGHT).astype(np.int64) + (samples > 0)
    return weights
