"""Delta encoding of stacks, so that the outer frames that they repeat are processed once.

Each stack is compared, from the root, with a base: its predecessor in an order that puts similar
stacks together. It keeps only the frames from the first difference to the leaf, and the innermost
equal frame. So every stack keeps its leaf, and an omitted frame has the same callee in both stacks.
"""

from collections.abc import Sequence

import numpy as np

from opstore.profile.arrays import GroupBy, Ints, expand_ranges, take_ranges

_SIGNATURE_DEPTHS = (3, 5, 7, 10, 13, 17, 25, 48, 192)
_SIGNATURE_BITS = 4
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class SharedFrames:
    """Stack i omits its `shared_depths[i]` outermost frames, and keeps `kept_depths[i]` frames."""

    __slots__ = ("_base_rows", "kept_depths", "kept_frames", "shared_depths")

    def __init__(self, columns: Sequence[Ints], depths: Ints, keys: Sequence[Ints] = ()) -> None:
        """Compare non-empty stacks, given leaf first and end to end in each of `columns`.

        Only stacks with equal `keys` share frames. `kept_frames` indexes `columns`.
        """
        ends = depths.cumsum(dtype=np.int64)
        starts = ends - depths
        order = GroupBy(*keys, _compute_signatures(columns[0], ends, depths)).order
        self._base_rows = base_rows = np.empty(len(depths), np.int64)
        base_rows[order] = np.roll(order, 1)
        base_starts = ends[base_rows] - depths
        base_columns = take_ranges(columns, np.maximum(base_starts, 0), depths)
        is_different = np.zeros(len(columns[0]), bool)
        for column in columns:
            is_different |= base_columns.pop(0) != column
        # With each leaf marked, the last difference before the end of a stack is inside it.
        is_different[starts] = True
        differences = is_different.nonzero()[0]
        equal_depths = ends - 1 - differences[differences.searchsorted(ends) - 1]
        del differences, is_different
        self.shared_depths: Ints = np.maximum(np.minimum(equal_depths, depths[base_rows]) - 1, 0)
        # The first stack has no base, and a range that was moved to index 0 is misaligned.
        self.shared_depths[order[:1]] = self.shared_depths[base_starts < 0] = 0
        for key in keys:
            self.shared_depths[key != key[base_rows]] = 0
        self.kept_depths: Ints = depths - self.shared_depths
        self.kept_frames = expand_ranges(starts, self.kept_depths)

    def link_frames(self) -> tuple[Ints, Ints]:
        """Return each kept frame's caller among the kept frames (-1 for a root), and its level."""
        shared_depths, ends = self.shared_depths, np.cumsum(self.kept_depths, dtype=np.int64)
        # Find by pointer jumping the nearest base that has kept the innermost omitted frame.
        owners = self._base_rows.copy()
        active = shared_depths.nonzero()[0]
        while len(active := active[shared_depths[owners[active]] >= shared_depths[active]]):
            owners[active] = owners[owners[active]]
        root_positions = ends + shared_depths - 1
        callers = np.arange(1, len(self.kept_frames) + 1, dtype=np.int32)
        levels = np.repeat((root_positions + 1).astype(np.int32), self.kept_depths)
        levels -= callers
        callers[ends - 1] = np.where(shared_depths, root_positions[owners] - shared_depths + 1, -1)
        return callers, levels


def _compute_signatures(frames: Ints, ends: Ints, depths: Ints) -> Ints:
    """Return sort keys from a few frames of each stack, outermost first. They affect only speed."""
    signatures = np.zeros(len(depths), np.uint64)
    for depth in _SIGNATURE_DEPTHS:
        hashes = frames.take(ends - np.minimum(depths, np.int64(depth))).astype(np.uint64)
        hashes *= _HASH_MULTIPLIER
        signatures <<= _SIGNATURE_BITS
        signatures |= hashes >> 64 - _SIGNATURE_BITS
    return signatures
