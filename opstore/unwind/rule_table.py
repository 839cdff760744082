"""The unwind rules of the addresses looked up so far, interned in arrays."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from opstore.binary.address_arrays import FileOffsets
from opstore.binary.segments import map_through_segments
from opstore.model.image import Image
from opstore.model.record import Record
from opstore.profile.arrays import GroupBy, Ints, mark_run_starts
lazy from opstore.binary.cfi import CFA, UNDEFINED, UNKNOWN_RULE, RegisterSlot, Rule
lazy from opstore.binary.elf import Elf
lazy from opstore.binary.jitdump import JitdumpCache
lazy from opstore.unwind.jit_rules import find_jit_rules
lazy from opstore.unwind.section_rules import NO_FDE, SectionRules

type ImageFileOpener = Callable[[Image], tuple[Elf | None, Elf | None]]
"""Gives the binary that ran, and its debug file."""
NO_RULE, BY_FRAME_POINTER = 0, 1
NOT_SAVED = -(1 << 30)
_CACHE_SLOTS = 262_139  # A prime, since code is aligned.
_MAX_IMAGES = 256
_MAX_FRAME_BYTES = 1 << 30
_FIELDS = np.dtype(
    [(name, np.int64) for name in ("register", "offset", "addend", "return_register")]
    + [(name, bool) for name in ("loads", "is_outermost", "is_signal_frame", "has_special_slots")],
    align=True,
)


class Machine(Record):
    """An architecture's register numbering and frame layout."""

    name: str
    perf_registers: tuple[int, ...]
    """Perf's number for each DWARF register."""
    stack_pointer: int
    frame_pointer: int
    return_register: int
    perf_pc: int
    address_mask: int
    """Clears the pointer authentication code of a return address."""
    record_ends_frame: bool
    """Whether the caller's stack pointer lies right above the saved frame pointer and return."""

    @property
    def pc_register(self) -> int:
        return self.perf_registers.index(self.perf_pc)


X86_64 = Machine(
    "EM_X86_64",
    perf_registers=(0, 3, 2, 1, 4, 5, 6, 7, *range(16, 24), 8),
    stack_pointer=7,
    frame_pointer=6,
    return_register=16,
    perf_pc=8,
    address_mask=2**63 - 1,
    record_ends_frame=True,
)
AARCH64 = Machine(
    "EM_AARCH64",
    perf_registers=tuple(range(33)),
    stack_pointer=31,
    frame_pointer=29,
    return_register=30,
    perf_pc=32,
    address_mask=2**48 - 1,
    record_ends_frame=False,
)


class _ImageRules:
    """The sections of one image, and the `RuleTable` id of each of their rules."""

    def __init__(self, binary: Elf, debug: Elf | None, pc_register: int) -> None:
        self._segments = [
            segment for segment in binary.list_mapped_segments() if max(segment) < 2**62
        ]
        sources = [(binary, ".eh_frame"), (binary, ".debug_frame"), (debug, ".debug_frame")]
        self.sections = [SectionRules(elf, name, pc_register) for elf, name in sources if elf]
        self._ids: list[dict[int, int]] = [{} for _ in self.sections]

    def find_rule_ids(
        self, offsets: FileOffsets, intern_rule: Callable[[Rule | None], int]
    ) -> Ints:
        """Return the id of each offset's rule in the first section that has an FDE for it."""
        addresses = map_through_segments(self._segments, offsets)
        rule_ids = np.empty(len(offsets), np.int32)
        pending: Ints = np.arange(len(offsets))
        for section, id_by_index in zip(self.sections, self._ids, strict=True):
            indexes = section.find_rule_indexes(addresses[pending])
            index_list = indexes.tolist()
            for index in set(index_list).difference(id_by_index):
                id_by_index[index] = intern_rule(section.rules[index])
            rule_ids[pending] = list(map(id_by_index.__getitem__, index_list))
            if not len(pending := pending[indexes == NO_FDE]):
                break
        return rule_ids


class RuleTable:
    """Interned rules. Row n of `rules` and of `saved` is rule n.

    `saved` has each register's offset from the CFA, in words. Registers that are saved in any other
    way are listed in `special_slots`.
    """

    def __init__(self, machine: Machine, open_image_files: ImageFileOpener) -> None:
        self._machine = machine
        self._open_image_files = open_image_files
        self._images: dict[tuple[str, str], _ImageRules | None] = {}
        self.jitdumps: JitdumpCache | None = None
        self.rules = np.zeros(64, _FIELDS)
        self.saved = np.zeros((64, len(machine.perf_registers)), np.int32)
        self.special_slots: list[list[tuple[int, RegisterSlot]]] = []
        # A direct-mapped cache of locations. A zeroed slot means that unmapped code has no rule.
        self._cache = np.zeros(_CACHE_SLOTS, [("offset", "i8"), ("image", "i4"), ("rule", "i4")])
        frame_record = ((machine.frame_pointer, (CFA, -16)), (machine.return_register, (CFA, -8)))
        by_frame_pointer = Rule(
            machine.frame_pointer, 16, None, frame_record, machine.return_register, False
        )
        self._ids = {
            UNKNOWN_RULE: self._append_rule(UNKNOWN_RULE),
            None: self._append_rule(by_frame_pointer),
        }

    def lookup_rules(self, images: list[Image], image_ids: Ints, offsets: FileOffsets) -> Ints:
        """Return the rule id of each location. `image_ids` must be stable across calls."""
        slots = (offsets + image_ids) % _CACHE_SLOTS
        cached = self._cache.take(slots)
        ids: Ints = cached["rule"]
        misses = ((cached["offset"] != offsets) | (cached["image"] != image_ids)).nonzero()[0]
        if len(misses):
            cached["image"], cached["offset"] = image_ids, offsets
            ids[misses] = self._resolve_rule_ids(images, image_ids[misses], offsets[misses])
            self._cache[slots[misses]] = cached[misses]
        return ids.copy()

    def save_rules(self) -> None:
        """Write newly decoded rules to the user's cache."""
        for image_rules in filter(None, self._images.values()):
            for section in image_rules.sections:
                section.save_rows()

    def _resolve_rule_ids(self, images: list[Image], image_ids: Ints, offsets: FileOffsets) -> Ints:
        groups = GroupBy(image_ids, offsets)
        image_ids, offsets = image_ids[groups.first_rows], offsets[groups.first_rows]
        bounds = mark_run_starts(image_ids).nonzero()[0].tolist()
        rule_ids = np.empty(len(groups), np.int32)
        for start, end in pairwise([*bounds, len(groups)]):
            rule_ids[start:end] = self._get_image_rule_ids(
                images[image_ids[start]], offsets[start:end]
            )
        return rule_ids[groups.get_group_ids()]

    def _get_image_rule_ids(self, image: Image, offsets: FileOffsets) -> Ints | int:
        if image.kind == "jit" and self.jitdumps and (dump := self.jitdumps.get_dump(image.key)):
            rules = find_jit_rules(dump, offsets, self._machine.pc_register)
            return np.array(list(map(self._intern_rule, rules)))
        if image.kind in ("anon", "jit"):
            return BY_FRAME_POINTER
        if (key := (image.name, image.key)) not in self._images:
            if len(self._images) > _MAX_IMAGES:
                self.save_rules()
                self._images.clear()
            self._images[key] = self._load_image_rules(image)
        # Without the binary, it is unknown whether its code maintains a frame pointer.
        if not (image_rules := self._images[key]):
            return NO_RULE
        return image_rules.find_rule_ids(offsets, self._intern_rule)

    def _load_image_rules(self, image: Image) -> _ImageRules | None:
        if image.kind not in ("file", "vdso"):
            return None
        binary, debug = self._open_image_files(image)
        try:
            if not binary or (binary.machine, binary.order) != (self._machine.name, "<"):
                return None
            return _ImageRules(binary, debug, self._machine.pc_register)
        finally:
            for elf in filter(None, (binary, debug)):
                elf.close()

    def _intern_rule(self, rule: Rule | None) -> int:
        if (rule_id := self._ids.get(rule)) is None:
            rule_id = self._ids[rule] = (
                self._append_rule(rule) if rule and self._is_supported(rule) else NO_RULE
            )
        return rule_id

    def _is_supported(self, rule: Rule) -> bool:
        register_count = len(self._machine.perf_registers)
        offsets = [rule.offset, rule.addend or 0, *(slot[1] for _, slot in rule.saved)]
        return (
            0 <= rule.register < register_count
            and rule.return_register < register_count
            and max(map(abs, offsets)) < _MAX_FRAME_BYTES
        )

    def _append_rule(self, rule: Rule) -> int:
        row, register_count = len(self.special_slots), len(self._machine.perf_registers)
        if row == len(self.rules):
            self.rules = np.concatenate([self.rules, self.rules])
            self.saved = np.concatenate([self.saved, self.saved])
        word_offsets, special_slots = [NOT_SAVED] * register_count, []
        for register, (base, offset) in rule.saved:
            if register < register_count and base == CFA and offset % 8 == 0:
                word_offsets[register] = offset // 8
            elif register < register_count:
                special_slots.append((register, (base, offset)))
        is_outermost = (rule.return_register, (UNDEFINED, 0)) in special_slots
        self.saved[row] = word_offsets
        self.special_slots.append(special_slots)
        self.rules[row] = (
            max(rule.register, 0),
            rule.offset,
            rule.addend or 0,
            rule.return_register,
            rule.addend is not None,
            is_outermost,
            rule.is_signal_frame,
            bool(special_slots) and not is_outermost,
        )
        return row
