"""The run-time addresses of samples' stacks, from call chains and last-branch records."""

import numpy as np

from opstore.perf import abi
from opstore.perf.samples import Samples
from opstore.profile.arrays import (
    Addresses,
    Ints,
    Mask,
    compute_run_starts,
    expand_ranges,
    take_ranges,
)
lazy from opstore.profile.shared_frames import SharedFrames

_FIRST_MARKER = 2**64 - 4095
_CONTEXT_KERNEL, _CONTEXT_USER, _CONTEXT_DEFERRED = 2**64 - 128, 2**64 - 512, 2**64 - 640
_USER_CONTEXTS = np.array([_CONTEXT_USER, _CONTEXT_DEFERRED], np.uint64)


class Callchains:
    """Concatenated stacks, leaf first. A caller's address is inside its call instruction."""

    __slots__ = ("address", "depths", "is_truncated", "mode")

    def __init__(self, address: Addresses, mode: Ints, depths: Ints, is_truncated: Mask) -> None:
        self.address, self.mode = address, mode
        self.depths, self.is_truncated = depths, is_truncated

    def filter_frames(self, frame_mask: Mask) -> Callchains:
        """Return the stacks with only the frames that `frame_mask` selects."""
        dropped_counts = (~frame_mask).nonzero()[0].searchsorted(self.depths.cumsum())
        depths = self.depths - np.diff(dropped_counts, prepend=0)
        return Callchains(
            self.address[frame_mask], self.mode[frame_mask], depths, self.is_truncated
        )

    def drop_shared_frames(self, keys: list[Ints]) -> tuple[SharedFrames, Callchains]:
        """Return the outer frames that stacks with equal `keys` share, and the stacks without them."""
        shared = SharedFrames([self.address, self.mode], self.depths, keys)
        address, mode = self.address.take(shared.kept_frames), self.mode.take(shared.kept_frames)
        return shared, Callchains(address, mode, shared.kept_depths, self.is_truncated)

    def add_user_callers(self, callers: Addresses, counts: Ints, is_truncated: Mask) -> Callchains:
        """Return the stacks with `counts[i]` user-space `callers` appended to stack i."""
        depths = self.depths + counts
        address = np.empty(len(self.address) + len(callers), np.uint64)
        mode = np.full(len(address), abi.MODE_USER, np.int8)
        starts = compute_run_starts(depths)
        existing_positions = expand_ranges(starts, self.depths)
        address[existing_positions], mode[existing_positions] = self.address, self.mode
        address[expand_ranges(starts + self.depths, counts)] = callers
        return Callchains(address, mode, depths, self.is_truncated | is_truncated)


def _has_lbr(samples: Samples) -> bool:
    return samples.branches_at is not None and bool(
        samples.attr.branch_sample_type & abi.BRANCH_CALL_STACK
    )


def has_stacks(samples: Samples) -> bool:
    """Return whether `samples` have a callchain, a stack dump or an LBR call stack."""
    return samples.callchain_at is not None or samples.stack_at is not None or _has_lbr(samples)


def decode_callchains(samples: Samples, sysctl_max_stack: int | None = None) -> Callchains | None:
    """Return the stacks, with the sampled address as leaf, or None if not recorded.

    `sysctl_max_stack` is the recording host's kernel.perf_event_max_stack, if it is known.
    """
    if not has_stacks(samples):
        return None
    sample_count = len(samples)
    callchains = Callchains(
        samples.ip, samples.mode, np.ones(sample_count, np.int64), np.zeros(sample_count, bool)
    )
    if samples.callchain_at is not None:
        callchains = _decode_callchain_field(samples, samples.callchain_at, sysctl_max_stack)
    return _add_lbr_callers(samples, callchains) if _has_lbr(samples) else callchains


def read_cookies(samples: Samples) -> Addresses:
    """Return the cookie of each sample's deferred user callchain, or 0 if it has none."""
    assert samples.callchain_at is not None
    words = samples.records.words
    counts = words[samples.callchain_at].astype(np.int64)
    last_positions = samples.callchain_at + counts
    is_deferred = (counts >= 2) & (words[last_positions - 1] == _CONTEXT_DEFERRED)
    return np.where(is_deferred, words[last_positions], 0).astype(np.uint64, copy=False)


def _read_chain_words(samples: Samples, positions: Ints) -> tuple[Addresses, Ints, Ints]:
    """Return the length-prefixed chains, with each cookie replaced by its deferred frames.

    The other results are each chain's word count, and its number of deferred frames.
    """
    words = samples.records.words
    lengths = words[positions].astype(np.int64) + 1 - (read_cookies(samples) != 0)
    chains = take_ranges([words], positions, lengths)[0].astype(np.uint64, copy=False)
    if samples.deferred is None or samples.deferred_at is None:
        return chains, lengths, np.zeros_like(lengths)
    deferred_words = np.frombuffer(samples.deferred, np.uint64)
    counts = deferred_words[samples.deferred_at].astype(np.int64)
    joined = np.empty(len(chains) + counts.sum(), np.uint64)
    starts = compute_run_starts(lengths + counts)
    joined[expand_ranges(starts, lengths)] = chains
    joined[expand_ranges(starts + lengths, counts)] = deferred_words[
        expand_ranges(samples.deferred_at + 1, counts)
    ]
    return joined, lengths + counts, counts


def _mark_full_chains(entry_counts: Ints, max_stack: int, sysctl_max_stack: int | None) -> Mask:
    """Mark the chains that reached the kernel's depth limit."""
    if max_stack:
        return entry_counts >= max_stack
    # The limit was the sysctl, which perf does not record. A deeper chain rules out a candidate.
    max_count = int(entry_counts.max())
    is_limit = max_count in (abi.DEFAULT_MAX_STACK, sysctl_max_stack)
    is_full: Mask = (entry_counts == max_count) & is_limit
    return is_full


def _decode_callchain_field(
    samples: Samples, positions: Ints, sysctl_max_stack: int | None
) -> Callchains:
    address, lengths, deferred_counts = _read_chain_words(samples, positions)
    leaf_positions = compute_run_starts(lengths)
    is_marker = address >= _FIRST_MARKER
    markers = np.flatnonzero(is_marker)
    marker_rows = np.searchsorted(leaf_positions, markers, "right") - 1
    marker_counts = np.bincount(marker_rows, minlength=len(samples))
    is_truncated = _mark_full_chains(
        lengths - 1 - marker_counts - deferred_counts, samples.attr.max_stack, sysctl_max_stack
    )
    is_truncated |= deferred_counts >= abi.MAX_DEFERRED_STACK
    is_truncated |= address[leaf_positions + lengths - 1] == _CONTEXT_DEFERRED
    # The leaf address overwrites the chain's length word.
    address[leaf_positions] = samples.ip

    mode = np.zeros(len(address), np.int8)
    contexts = address[markers]
    mode[leaf_positions] = samples.mode
    mode[markers] = np.select(
        [contexts == _CONTEXT_KERNEL, np.isin(contexts, _USER_CONTEXTS)],
        [abi.MODE_KERNEL, abi.MODE_USER],
    )
    is_run_start = is_marker.copy()
    is_run_start[leaf_positions] = True
    run_starts = np.flatnonzero(is_run_start)
    mode = np.repeat(mode[run_starts], np.diff(run_starts, append=len(address)))

    # The entry after a marker is the interrupted address. The others are return addresses.
    is_return_address = ~is_run_start
    is_return_address[1:] &= ~is_marker[:-1]
    address -= is_return_address & (address != 0)
    frame_mask = ~is_marker
    # In the sample's mode, the leaf replaces the interrupted address.
    marker_modes, sample_modes = mode[markers], samples.mode[marker_rows]
    frame_mask.put(markers[marker_modes == sample_modes] + 1, False, mode="clip")
    if ((marker_modes == abi.MODE_KERNEL) & (sample_modes == abi.MODE_USER)).any():
        # A precise sample's interrupt can arrive after the thread has entered the kernel.
        frame_mask &= (mode != abi.MODE_KERNEL) | np.repeat(samples.mode != abi.MODE_USER, lengths)
    frame_mask[leaf_positions] = True
    return Callchains(address, mode, lengths, is_truncated).filter_frames(frame_mask)


def drop_user_callers(callchains: Callchains) -> Callchains:
    """Return the stacks without user frames other than the innermost one."""
    is_user = callchains.mode == abi.MODE_USER
    frame_mask = ~(is_user & np.roll(is_user, 1))
    frame_mask[compute_run_starts(callchains.depths)] = True
    return Callchains(
        callchains.address,
        callchains.mode,
        callchains.depths,
        np.zeros_like(callchains.is_truncated),
    ).filter_frames(frame_mask)


def _add_lbr_callers(samples: Samples, callchains: Callchains) -> Callchains:
    """Take user frames from the LBR call stack, whose entries are (from, to, flags)."""
    positions, words = samples.branches_at, samples.records.words
    assert positions is not None
    counts = words[positions].astype(np.int64)
    entry_starts = positions + 1 + bool(samples.attr.branch_sample_type & abi.BRANCH_HW_INDEX)
    callers = words[
        np.repeat(entry_starts, counts) + 3 * expand_ranges(np.zeros_like(counts), counts)
    ]
    # The LBR has 16 or 32 entries, and drops the outermost calls when it is full.
    is_truncated = (counts == 16) & (counts.max() == 16) | (counts >= 32)
    return drop_user_callers(callchains).add_user_callers(
        callers.astype(np.uint64), counts, is_truncated
    )
