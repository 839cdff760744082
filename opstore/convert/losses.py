"""Counts lost samples, and finds the mappings that a lost exec record left stale."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from opstore.convert.address_space import AddressSpace, MappingIndex
from opstore.convert.tasks import Tasks
from opstore.model.image import UNKNOWN_IMAGE
from opstore.model.record import Record
from opstore.perf import abi
from opstore.perf.abi import Attr, Flag, Sample
from opstore.perf.samples import Samples
from opstore.perf.sideband import LossRecord
from opstore.perf.syscall import is_clock_event
from opstore.profile.arrays import Addresses, Ints, Mask
lazy from opstore.perf.callchains import decode_callchains

# Executables that are not position-independent load below this, and randomized mappings above it.
_FIXED_ADDRESS_LIMIT = 0x2000_0000


def count_skipped_ticks(samples: Samples, attrs: Sequence[Attr]) -> int:
    """Return how many skipped timer ticks the kernel added to the periods of `samples`."""
    if not samples.attr.sample_type & Sample.PERIOD:
        return 0
    tick_count = 0
    for event, attr in enumerate(attrs):
        if is_clock_event(attr) and attr.period:
            tick_ns = max(10**9 // attr.period, 1) if attr.flags & Flag.FREQ else attr.period
            rows = np.flatnonzero(samples.period > min(tick_ns, 2**63 - 1))
            if len(rows := rows[samples.event[rows] == event]):
                tick_count += int((samples.period[rows] // tick_ns - 1).sum())
    return tick_count


class LossTimeline:
    """Loss totals by `LossRecord.counter`, and the times of those not yet reported.

    The kernel reports a ring overflow twice: in a LOST record, and in the event's read-back count.
    Some kernels also add skipped timer ticks to the read-back count, although they are part of the
    next sample's period. Those are subtracted, so `lost` is only what is in no total.
    """

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.skipped_tick_count = 0
        self.is_complete = False
        """Whether `skipped_tick_count` covers every sample that precedes the read-back count."""
        self._unreported: list[tuple[int, LossRecord]] = []

    def add_loss(self, time: int, record: LossRecord) -> None:
        """Count `record` at `time`."""
        self.totals[record.counter] += record.amount
        self._unreported.append((time, record))

    def get_counters(self, until_time: int | None = None) -> dict[str, int]:
        """Return the cumulative stored counters, without the losses after `until_time`.

        The read-back count has no time, so it is included only if `until_time` is None.
        """
        self._unreported = [
            loss for loss in self._unreported if until_time is not None and loss[0] > until_time
        ]
        totals = self.totals.copy()
        for _, record in self._unreported:
            totals[record.counter] -= record.amount
        overflow_count = totals["lost_in_ring"]
        if self.is_complete and until_time is None:
            overflow_count = max(overflow_count, totals["lost_read_back"] - self.skipped_tick_count)
        return {"lost": totals["lost"] + overflow_count} | {
            name: totals[name] for name in ("throttled", "unknown_records")
        }


class _Frames(Record):
    """The user frames of one address space, with one element per frame in each array."""

    addresses: Addresses
    times: Ints
    is_leaf: Mask
    is_unmapped: Mask


class LostExecDetector:
    """Invalidates mappings that the samples after a ring overflow contradict.

    A lost exec moves every randomized mapping, so addresses in those become unmapped and get no
    name. Only an executable at a fixed address would pass its names to its successor. It is
    invalidated if, after an overflow, the process has a frame at an unmapped address and none in
    one of its earlier randomized mappings. A lost mmap of a library fails the second condition.
    """

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self.overflow_times: list[int] = []

    def check_samples(self, samples: Samples) -> None:
        """Update `tasks` from `samples`, whose earlier sideband records have been applied."""
        if not self.overflow_times or not len(samples):
            return
        spaces, space_ids = self._tasks.spaces.lookup_at_time(samples.pid, samples.time)
        has_fixed_mapping = np.array(
            [(space.copy_mappings()["start"] < _FIXED_ADDRESS_LIMIT).any() for space in spaces]
        )
        if not len(rows := np.flatnonzero(has_fixed_mapping[space_ids])):
            return
        samples, space_ids = samples.filter_rows(rows), space_ids[rows]
        frame_rows, addresses, is_leaf = _list_user_frames(samples)
        times, space_ids = samples.time[frame_rows], space_ids[frame_rows]
        is_unmapped = (
            MappingIndex(spaces).resolve_addresses(space_ids, addresses, times)[0] == UNKNOWN_IMAGE
        )
        for space_id in np.unique(space_ids[is_unmapped]).tolist():
            selected = space_ids == space_id
            frames = _Frames(
                addresses[selected], times[selected], is_leaf[selected], is_unmapped[selected]
            )
            self._check_space(spaces[space_id], frames)

    def _check_space(self, space: AddressSpace, frames: _Frames) -> None:
        mappings = space.copy_mappings()
        lost_image_id = self._tasks.get_lost_image_id()
        is_fixed = mappings["start"] < _FIXED_ADDRESS_LIMIT
        overflow_times = np.sort(self.overflow_times)
        overflow_times = overflow_times[overflow_times > mappings["time"][is_fixed].max()]
        if not len(overflow_times) or (mappings["image"] == lost_image_id).any():
            return
        is_randomized = ~is_fixed & (mappings["time"] < overflow_times[0])
        old_index = MappingIndex([AddressSpace(space.pid, 0, mappings[is_randomized].tobytes())])
        space_ids = np.zeros(len(frames.times), np.int64)
        images = old_index.resolve_addresses(space_ids, frames.addresses, frames.times)[0]
        confirmed_times = frames.times[images != UNKNOWN_IMAGE]
        overflow_times = overflow_times[overflow_times > confirmed_times.max(initial=-1)]
        if not len(overflow_times):
            return
        is_earlier = frames.times < overflow_times[0]
        # Without frame pointers, callers are unmapped at any time.
        has_valid_callers = len(confirmed_times) > (frames.is_unmapped & is_earlier).sum()
        if (frames.is_unmapped & ~is_earlier & (frames.is_leaf | has_valid_callers)).any():
            stale_mappings = mappings[is_fixed]
            stale_mappings["time"], stale_mappings["image"] = overflow_times[0], lost_image_id
            space.log += stale_mappings.tobytes()


def _list_user_frames(samples: Samples) -> tuple[Ints, Addresses, Mask]:
    """Return each user frame's sample index, its address, and whether it is the sampled one."""
    rows, addresses, modes = np.arange(len(samples)), samples.ip, samples.mode
    if (callchains := decode_callchains(samples)) is not None:
        rows, addresses, modes = (
            np.repeat(rows, callchains.depths),
            callchains.address,
            callchains.mode,
        )
    is_user = modes == abi.MODE_USER
    return rows[is_user], addresses[is_user], (np.diff(rows, prepend=-1) != 0)[is_user]
