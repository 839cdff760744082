"""Waits as samples of the off-CPU event, and their division at the bounds of time ranges."""

import json
from dataclasses import dataclass, field, replace

import numpy as np

from opstore.model.image import Image
from opstore.model.metadata import OFF_CPU_IMAGE
from opstore.perf.samples import Samples
from opstore.profile.arrays import Ints, expand_ranges

UNKNOWN_STATE, BLOCKED, PREEMPTED = range(3)
STATE_LABELS = [json.dumps({"state": state}) for state in ("unknown", "blocked", "preempted")]
"""`Context.labels` for each state."""


@dataclass
class Waits(Samples):
    """Samples whose `period` and `duration` are the length of a wait that starts at `time`."""

    state: Ints = field(kw_only=True)
    count: Ints = field(kw_only=True)
    """1, or 0 for the continuation of a wait that was already counted."""
    placeholder: Image | None = None
    """If set, the waits have no stack, and the only symbol of this image says why."""


def create_placeholder(symbol: str) -> Image:
    """Return an image in which every address has the name `symbol`."""
    return Image(OFF_CPU_IMAGE, "trampoline", symbol).with_mapping(text_symbol=symbol)


def clip_waits(samples: Samples, begin_times: Ints | int, end_times: Ints | int) -> Samples:
    """Return the part of each wait that is in [`begin_times`, `end_times`), if it has one."""
    assert samples.duration is not None
    starts = np.maximum(samples.time, begin_times)
    durations = np.minimum(samples.time + samples.duration, end_times) - starts
    is_kept = (durations > 0) | ((samples.duration == 0) & (starts < end_times) & (durations == 0))
    return replace(samples, time=starts, duration=durations, period=durations).filter_rows(is_kept)


def split_waits(samples: Samples, start_time: int, step: int) -> Samples:
    """Return the waits, divided at each positive multiple of `step` after `start_time`."""
    assert samples.duration is not None
    last_times = samples.time + np.maximum(samples.duration - 1, 0)
    first_indexes, last_indexes = (
        np.maximum(times - start_time, 0) // step for times in (samples.time, last_times)
    )
    counts = last_indexes - first_indexes + 1
    indexes = expand_ranges(first_indexes, counts)
    bounds = start_time + indexes * step
    parts = samples.filter_rows(np.arange(len(samples)).repeat(counts))
    return clip_waits(parts, bounds * (indexes > 0), bounds + step)
