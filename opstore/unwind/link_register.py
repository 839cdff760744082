"""Recovers the caller that a frame-pointer callchain omits on AArch64.

A function that has not saved a frame record has its return address only in the link register, so
the kernel's chain skips its caller. `perf record -g` samples that register. It is used only where
the unwind rule of the innermost user frame says that it still has the return address.
"""

from collections.abc import Callable

import numpy as np

from opstore.perf import abi
from opstore.perf.callchains import Callchains
from opstore.perf.samples import Samples
from opstore.profile.arrays import Addresses, Ints, compute_run_starts
from opstore.unwind.rule_table import AARCH64, BY_FRAME_POINTER, NOT_SAVED, RuleTable

_LINK_REGISTER = AARCH64.return_register
_LINK_REGISTER_BIT = 1 << AARCH64.perf_registers[_LINK_REGISTER]


def has_link_register(samples: Samples, arch: str) -> bool:
    """Return whether `samples` have both a callchain and AArch64's user link register."""
    mask = samples.attr.regs_user
    # A killed perf does not write the arch header.
    is_aarch64 = arch in ("aarch64", "arm64") or (not arch and mask == _LINK_REGISTER_BIT)
    has_fields = samples.callchain_at is not None and samples.registers_at is not None
    return is_aarch64 and has_fields and bool(mask & _LINK_REGISTER_BIT)


def insert_leaf_callers(
    samples: Samples,
    chains: Callchains,
    table: RuleTable,
    lookup_rule_ids: Callable[[Ints, Addresses], Ints],
) -> Callchains:
    """Return `chains` with the link register after each user leaf that has not saved it.

    `lookup_rule_ids` takes sample indexes and addresses, and returns their rules in `table`.
    """
    assert samples.registers_at is not None
    words, starts = samples.records.words, compute_run_starts(chains.depths)
    user_frames = np.flatnonzero(chains.mode == abi.MODE_USER)
    rows, first_indexes = np.unique(
        np.searchsorted(starts, user_frames, "right") - 1, return_index=True
    )
    has_registers = words[samples.registers_at[rows]] == abi.REGS_ABI_64
    rows, leaves = rows[has_registers], user_frames[first_indexes[has_registers]]
    if not len(rows):
        return chains
    register_index = (samples.attr.regs_user & (_LINK_REGISTER_BIT - 1)).bit_count()
    return_addresses = words[samples.registers_at[rows] + 1 + register_index] & AARCH64.address_mask
    callers = return_addresses - 1
    rule_ids = lookup_rule_ids(rows, chains.address[leaves])
    rules = table.rules[rule_ids]
    is_in_register = (
        (rule_ids > BY_FRAME_POINTER)
        & (rules["return_register"] == _LINK_REGISTER)
        & (table.saved[rule_ids, _LINK_REGISTER] == NOT_SAVED)
        & ~(rules["is_outermost"] | rules["has_special_slots"])
    )
    is_in_chain = (leaves + 1 < (starts + chains.depths)[rows]) & (
        chains.address.take(leaves + 1, mode="clip") == callers
    )
    selected = is_in_register & ~is_in_chain & (return_addresses != 0)
    positions = leaves[selected] + 1
    return Callchains(
        np.insert(chains.address, positions, callers[selected]),
        np.insert(chains.mode, positions, abi.MODE_USER),
        chains.depths + np.bincount(rows[selected], minlength=len(samples)),
        chains.is_truncated,
    )
