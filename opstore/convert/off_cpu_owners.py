"""Finds the thread and the address space of each sample of `perf record --off-cpu`."""

from dataclasses import replace

import numpy as np

from opstore.convert.address_space import MappingIndex
from opstore.convert.tasks import Tasks
from opstore.convert.waits import BLOCKED, Waits
from opstore.model.image import UNKNOWN_IMAGE
from opstore.perf.samples import Samples
from opstore.profile.arrays import Ints


def resolve_owners(samples: Samples, tasks: Tasks) -> Waits:
    """Return the off-CPU `samples` with the pid, tid and time by which to look up their names.

    Depending on its version and byte order, perf swaps the pid and the tid. The fork and comm
    records show which order is right.
    """
    pid, tid = samples.pid, samples.tid
    is_swapped = tasks.mark_known_threads(tid, pid) & ~tasks.mark_known_threads(pid, tid)
    samples = replace(
        samples, pid=np.where(is_swapped, tid, pid), tid=np.where(is_swapped, pid, tid)
    )
    if samples.is_untimed:
        samples = replace(samples, time=_find_lookup_times(samples, tasks))
    # perf records a wait only if the thread went to sleep.
    ones = np.ones(len(samples), np.int64)
    return Waits(**vars(samples), state=BLOCKED * ones, count=ones)


def _find_lookup_times(totals: Samples, tasks: Tasks) -> Ints:
    """Return the end of the latest address space of each pid that maps the sampled address.

    A total may predate an exec, or belong to an earlier process with the same pid.
    """
    lookup_times = totals.time.copy()
    rows, times = np.arange(len(totals)), totals.time
    while len(rows):
        spaces, space_ids = tasks.spaces.lookup_at_time(totals.pid[rows], times)
        images = MappingIndex(spaces).resolve_addresses(space_ids, totals.ip[rows], times)[0]
        is_mapped = images != UNKNOWN_IMAGE
        lookup_times[rows[is_mapped]] = times[is_mapped]
        start_times = np.array([space.start_time for space in spaces], np.int64)[space_ids]
        is_pending = ~is_mapped & (start_times > 0)
        rows, times = rows[is_pending], np.minimum(start_times, times)[is_pending] - 1
    return lookup_times
