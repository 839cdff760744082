"""Converts the floating-point weights of other formats to integer counts."""

import numpy as np
from numpy.typing import NDArray

from opstore.errors import FormatError
from opstore.model.metadata import Event
from opstore.profile.arrays import Ints

type Floats = NDArray[np.float64]

_FRACTION_SCALE = 1e6
_MAX_TOTAL = 2.0**62
_MAX_ROUNDING_ERROR = 1e-3


def round_values(values: Floats, description: str) -> Ints:
    """Return `values` as integers. Raise `FormatError` unless they are finite and add up in 64 bits."""
    if not np.abs(values).max(initial=0) < _MAX_TOTAL:
        raise FormatError(f"one of its {description} is not a number, or is over the limit of 2^62")
    return np.rint(values).astype(np.int64)


def convert_weights(weights: Floats, has_fractions: bool) -> tuple[Event, Ints, Ints]:
    """Return the event, sample counts and periods of `weights` that have no unit.

    Fractional weights have an event of their own, so that they are never added to unscaled periods.
    """
    samples = round_values(np.ceil(weights), "counts")
    if not has_fractions:
        return Event("samples", "count"), samples, samples
    scaled = weights * _FRACTION_SCALE
    period = round_values(scaled, "counts, in millionths,")
    if np.abs(period - scaled).sum() > _MAX_ROUNDING_ERROR * np.abs(scaled).sum():
        raise FormatError(
            "its counts are too small to keep in millionths. Multiply them by 1000000"
        )
    return Event("weight", "millionths"), samples, period
