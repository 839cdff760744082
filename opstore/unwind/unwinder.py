"""Unwinding sampled registers and stack memory: all of a batch's samples, one frame at a time.

Each iteration advances every active sample by one frame, with array operations. It resolves each
PC to an image and offset, looks up the unwind rule, computes the canonical frame address (CFA),
and reads the return address. The CFA becomes the caller's stack pointer. Registers are not copied:
a matrix holds, for each sample and register, the index of the word that contains its value, first
in the sampled registers and later in the stack dump. Code with no FDE uses the frame pointer.

A stack is complete when its rule has an undefined return address, or when the return address or
frame pointer is null. It is truncated when a rule is unusable, a required word is outside the dump,
a return address is unmapped, the CFA does not advance, or the depth reaches MAX_FRAMES.
"""

import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from opstore.binary.address_arrays import FileOffsets, RuntimeAddresses
from opstore.model.image import UNKNOWN_IMAGE, Image
from opstore.perf import abi
from opstore.perf.callchains import Callchains, drop_user_callers
from opstore.perf.samples import Samples
from opstore.profile.arrays import GroupBy, Ints, Mask
from opstore.unwind.link_register import insert_leaf_callers
from opstore.unwind.rule_table import (
    AARCH64,
    BY_FRAME_POINTER,
    NO_RULE,
    NOT_SAVED,
    X86_64,
    ImageFileOpener,
    Machine,
    RuleTable,
)
lazy from opstore.binary.cfi import IN_REGISTER
lazy from opstore.binary.jitdump import JitdumpCache

type AddressResolver = Callable[[Ints, RuntimeAddresses], tuple[Ints, FileOffsets]]
"""Gives the image and offset of an address in each of some samples."""
MAX_FRAMES = 4096
_MAX_WORD_DISTANCE = -NOT_SAVED // 4
"""More words than any frame has, yet too few to bring NOT_SAVED into a dump."""
_NO_SLOT = 0
"""The slot of a register with no known value. Word 0 is a record header, never a register."""


class Unwinder:
    """Unwinds batches of samples, and caches the rules of their images."""

    def __init__(self, open_image_files: ImageFileOpener) -> None:
        self._open_image_files = open_image_files
        self._tables: dict[Machine, RuleTable] = {}
        self._lock = threading.Lock()
        self._has_binary_by_key: dict[tuple[str, str], bool] = {}
        self.jitdumps: JitdumpCache | None = None

    def has_binary(self, image: Image) -> bool:
        """Return whether the ELF file of `image` is available."""
        if (key := (image.name, image.key)) not in self._has_binary_by_key:
            files = self._open_image_files(image)
            self._has_binary_by_key[key] = any(files)
            for elf in filter(None, files):
                elf.close()
        return self._has_binary_by_key[key]

    def unwind_samples(
        self,
        samples: Samples,
        chains: Callchains,
        arch: str,
        images: list[Image],
        resolve_addresses: AddressResolver,
    ) -> Callchains:
        """Return `chains` with user-space callers appended. Incomplete stacks are marked truncated."""
        if not (machine := _detect_machine(samples, arch)):
            chains.is_truncated[:] = True
            return chains
        with self._lock:
            table = self._get_table(machine)
            walk = _StackWalk(samples, machine, table)
            walk.unwind_frames(images, resolve_addresses)
            table.save_rules()
        is_kernel_truncated = chains.is_truncated & (samples.mode == abi.MODE_KERNEL)
        chains = drop_user_callers(chains)
        sample_rows, addresses = np.concatenate(walk.sample_rows), np.concatenate(walk.addresses)
        # The first frame is where user space was interrupted, which a stack may end in already.
        selected = np.ones(len(sample_rows), bool)
        leaf_rows = walk.sample_rows[0]
        selected[: len(leaf_rows)] = (
            chains.mode[np.cumsum(chains.depths)[leaf_rows] - 1] != abi.MODE_USER
        )
        sample_rows, addresses = sample_rows[selected], addresses[selected]
        counts = np.bincount(sample_rows, minlength=len(samples))
        return chains.add_user_callers(
            addresses[GroupBy(sample_rows).order].view(np.uint64),
            counts,
            walk.is_truncated | is_kernel_truncated,
        )

    def recover_leaf_callers(
        self,
        samples: Samples,
        chains: Callchains,
        images: list[Image],
        resolve_addresses: AddressResolver,
    ) -> Callchains:
        """Return AArch64 `chains` with the callers that only the link register has."""

        def lookup_rule_ids(rows: Ints, addresses: RuntimeAddresses) -> Ints:
            return table.lookup_rules(images, *resolve_addresses(rows, addresses))

        with self._lock:
            table = self._get_table(AARCH64)
            chains = insert_leaf_callers(samples, chains, table, lookup_rule_ids)
            table.save_rules()
        return chains

    def _get_table(self, machine: Machine) -> RuleTable:
        if machine not in self._tables:
            self._tables[machine] = RuleTable(machine, self._open_image_files)
        self._tables[machine].jitdumps = self.jitdumps
        return self._tables[machine]


def _detect_machine(samples: Samples, arch: str) -> Machine | None:
    """Return None unless the architecture is supported and the samples have its PC and stack pointer."""
    mask = samples.attr.regs_user
    machine = {"x86_64": X86_64, "aarch64": AARCH64, "arm64": AARCH64}.get(arch)
    if not arch:  # A killed perf does not write the arch header.
        machine = AARCH64 if mask >> 32 & 1 else X86_64 if mask == 0xFF0FFF else None
    if not machine or samples.registers_at is None:
        return None
    required_mask = 1 << machine.perf_pc | 1 << machine.perf_registers[machine.stack_pointer]
    return machine if mask & required_mask == required_mask else None


class _StackWalk:
    """The state of one batch. A register slot is the index of a register's value in the records' words."""

    def __init__(self, samples: Samples, machine: Machine, table: RuleTable) -> None:
        assert samples.registers_at is not None and samples.stack_at is not None
        self._machine, self._table = machine, table
        self._words = words = samples.records.words.astype(np.uint64, copy=False).view(np.int64)
        register_abis = words[samples.registers_at]
        # A kernel thread has no user registers, and its stack is complete without them.
        self.is_truncated = register_abis != 0
        self._rows = rows = np.flatnonzero(register_abis == abi.REGS_ABI_64)
        mask, first = samples.attr.regs_user, samples.registers_at[rows] + 1
        slots = np.array([(mask & (1 << bit) - 1).bit_count() for bit in machine.perf_registers])
        is_sampled = np.array([mask >> bit & 1 for bit in machine.perf_registers])
        self._register_slots: Ints = ((first[:, None] + slots) * is_sampled).astype(np.int32)
        self._pc = words[self._register_slots[:, machine.pc_register]]
        self._register_slots[:, machine.pc_register] = _NO_SLOT
        self._is_sp_exact = self._is_interrupted = np.ones(len(rows), bool)
        self._sp: Ints = words[self._register_slots[:, machine.stack_pointer]]
        dump = samples.stack_at[rows] + 1
        size = words[dump - 1]
        valid_size = np.clip(words.take(dump + size // 8, mode="clip"), 0, size)
        # For each sample: the dump's first word, the address that it had, and how many words it has.
        self._dump = np.array([dump, self._sp, valid_size // 8])
        self.sample_rows: list[Ints] = []
        self.addresses: list[Ints] = []

    def unwind_frames(self, images: list[Image], resolve_addresses: AddressResolver) -> None:
        for depth in range(MAX_FRAMES):
            image, offset = resolve_addresses(self._rows, self._pc.view(np.uint64))
            if depth and not (is_mapped := image != UNKNOWN_IMAGE).all():
                image, offset = image[is_mapped], offset[is_mapped]
                self._filter_samples(is_mapped)
            self.sample_rows.append(self._rows)
            self.addresses.append(self._pc)
            if not len(self._rows):
                return
            self._step_to_callers(
                self._table.lookup_rules(images, image, offset), is_first=not depth
            )

    def _step_to_callers(self, ids: Ints, is_first: bool) -> None:
        """Replace each frame by its caller, using the rules `ids`."""
        ids = self._select_usable_rules(ids)
        rules = self._table.rules.take(ids)
        is_signal, by_frame_pointer = rules["is_signal_frame"], ids == BY_FRAME_POINTER
        if not is_first:
            # A signal returns to the very start of its trampoline, which made no call.
            self.addresses[-1] = self._pc + is_signal
        base, has_base = self._read_register(rules["register"])
        cfa, has_cfa = self._compute_cfa(rules, base)
        has_cfa &= has_base & (ids != NO_RULE) & ~(by_frame_pointer & (base < self._sp))
        self._register_slots = self._compute_caller_slots(ids, rules, cfa)
        return_address, has_return = self._take_return_address(rules["return_register"])
        has_return &= has_cfa

        # The outermost frame is marked by its rule, or has a null return address or frame pointer.
        is_complete = rules["is_outermost"] | (
            has_return & (return_address == 0) & (cfa > self._sp)
        )
        if not is_first:
            is_complete |= by_frame_pointer & has_base & (base == 0)
        self.is_truncated[self._rows[is_complete]] = False
        has_caller = has_return & ~is_complete & self._has_progress(cfa, is_signal)
        self._pc, self._sp = np.where(is_signal, return_address, return_address - 1), cfa
        self._is_sp_exact = ~by_frame_pointer | self._machine.record_ends_frame
        self._is_interrupted = is_signal
        self._filter_samples(has_caller)

    def _has_progress(self, cfa: Ints, is_signal: Mask) -> Mask:
        """Require each step to move up the dump or to leave it, so that unwinding terminates."""
        _, address, count = self._dump
        is_inside = (self._sp >= address) & (self._sp - address <= 8 * count)
        # A handler may run on an alternate stack, and a leaf function may have no frame.
        is_exempt = np.where(is_signal, cfa < address, self._is_interrupted & (cfa == self._sp))
        progress: Mask = is_inside & ((cfa > self._sp) | is_exempt)
        return progress

    def _select_usable_rules(self, ids: Ints) -> Ints:
        """Where the stack pointer is only a lower bound, use the frame pointer if the code saves it."""
        if self._is_sp_exact.all():
            return ids
        rules, machine = self._table.rules[ids], self._machine
        needs_sp = (rules["register"] == machine.stack_pointer) & ~rules["is_outermost"]
        has_record = self._table.saved[ids, machine.frame_pointer] != NOT_SAVED
        fallback_ids = np.where(has_record, BY_FRAME_POINTER, NO_RULE)
        return np.where(needs_sp & ~self._is_sp_exact, fallback_ids, ids)

    def _compute_cfa(self, rules: NDArray[np.void], base: Ints) -> tuple[Ints, Mask]:
        """Return the callers' stack pointers, and which of them are valid."""
        cfa, is_known = base + rules["offset"], np.ones(len(base), bool)
        if (loads := rules["loads"]).any():
            register_slot = self._get_stack_slots(cfa)
            is_known = ~loads | (register_slot != _NO_SLOT)
            cfa = np.where(loads, self._words[register_slot] + rules["addend"], cfa)
        return cfa, is_known & ((cfa - self._dump[1]) & 7 == 0)

    def _compute_caller_slots(self, ids: Ints, rules: NDArray[np.void], cfa: Ints) -> Ints:
        start, address, count = self._dump
        distance = np.minimum(
            np.maximum((cfa - address) >> 3, -_MAX_WORD_DISTANCE), _MAX_WORD_DISTANCE
        )
        # Narrow columns halve the work on the one array that has a cell for every register.
        first, end, cfa_slot = np.array([start, start + count, start + distance], np.int32)[
            ..., None
        ]
        saved_slots = self._table.saved.take(ids, axis=0)
        saved_slots += cfa_slot
        # What was saved below the sampled stack pointer has been popped back into its register.
        is_saved = saved_slots >= first
        saved_slots *= saved_slots < end
        register_slots: Ints = np.where(is_saved, saved_slots, self._register_slots)
        for rule in set(ids[rules["has_special_slots"]].tolist()):
            selected = ids == rule
            for register, register_slot in self._table.special_slots[rule]:
                register_slots[selected, register] = self._compute_special_slots(*register_slot)[
                    selected
                ]
        return register_slots

    def _compute_special_slots(self, base: int, offset: int) -> Ints:
        count, register_count = self._register_slots.shape
        register_slots: Ints = np.full(count, _NO_SLOT)
        if base == IN_REGISTER and offset < register_count:
            register_slots = self._register_slots[:, offset]
        elif 0 <= base < register_count:
            value, is_known = self._read_register(np.full(count, base))
            register_slots = np.where(is_known, self._get_stack_slots(value + offset), _NO_SLOT)
        return register_slots

    def _take_return_address(self, register: Ints) -> tuple[Ints, Mask]:
        """Read and invalidate the return register: the call overwrote the caller's value."""
        flat_indexes = self._get_flat_indexes(register)
        register_slot = self._register_slots.take(flat_indexes)
        self._register_slots.put(flat_indexes, _NO_SLOT)
        return self._words.take(
            register_slot
        ) & self._machine.address_mask, register_slot != _NO_SLOT

    def _read_register(self, register: Ints) -> tuple[Ints, Mask]:
        register_slot = self._register_slots.take(self._get_flat_indexes(register))
        is_sp = register == self._machine.stack_pointer
        return np.where(is_sp, self._sp, self._words.take(register_slot)), is_sp | (
            register_slot != _NO_SLOT
        )

    def _get_flat_indexes(self, register: Ints) -> Ints:
        flat_indexes: Ints = (
            np.arange(0, self._register_slots.size, self._register_slots.shape[1]) + register
        )
        return flat_indexes

    def _get_stack_slots(self, address: Ints) -> Ints:
        start, base, count = self._dump
        distance = address - base
        is_in_dump = (distance >= 0) & (distance >> 3 < count) & (distance & 7 == 0)
        slots: Ints = np.where(is_in_dump, start + (distance >> 3), _NO_SLOT)
        return slots

    def _filter_samples(self, selected: Mask) -> None:
        if len(active := selected.nonzero()[0]) < len(selected):
            self._rows, self._pc, self._sp = self._rows[active], self._pc[active], self._sp[active]
            self._register_slots, self._dump = (
                self._register_slots.take(active, 0),
                self._dump.take(active, 1),
            )
            self._is_sp_exact = self._is_sp_exact[active]
            self._is_interrupted = self._is_interrupted[active]
