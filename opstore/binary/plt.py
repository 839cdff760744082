"""`name@plt`: each stub is named after the relocation of the GOT slot that it jumps through."""

import re
import struct
from collections.abc import Iterator

import numpy as np

from opstore.binary.address_arrays import LinkAddresses
from opstore.binary.demangle import demangle_name
from opstore.binary.elf import Elf, Section
from opstore.binary.symbol_table import SymbolTable
from opstore.binary.symtab import Symtab

_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")
_ENDBR = rb"(?:\xf3\x0f\x1e[\xfa\xfb])?"
_X86_JUMP = _ENDBR + rb"(?:\x41\xbb....|\xb9....)?\xf2?\xff([\x25\xa3])(....)"
_X86_PUSH = _ENDBR + rb"\x68(....)\xf2?\xe9"
# Where stubs follow the order of their relocations: the sizes of the header and of a stub.
_SEQUENTIAL_LAYOUTS = {
    "EM_ARM": [(20, 12), (32, 16)],
    "EM_RISCV": [(32, 16)],
    "EM_S390": [(32, 32)],
}
_BTI_C = 0xD503245F

type Stub = tuple[int, int, int]
"""Address, size and GOT slot."""


class Relocations:
    """The dynamic relocations of `elf`."""

    def __init__(self, elf: Elf) -> None:
        self._symbols = Symtab(elf, elf.find_section(".dynsym"))
        self._shift = 32 if elf.bits == 64 else 8
        self._tables = []
        self.lazy_slots: list[int] = []
        for name in (".rela.plt", ".rel.plt", ".rela.dyn", ".rel.dyn"):
            word_type, field_count = (
                np.dtype(f"{elf.order}u{elf.bits // 8}"),
                3 if "rela" in name else 2,
            )
            data = elf.read_section(name)
            count = len(data) // (word_type.itemsize * field_count)
            self._tables.append(
                np.frombuffer(data, word_type, count * field_count).reshape(count, field_count)
            )
            if name.endswith(".plt"):
                self.lazy_slots += self._tables[-1][:, 0].tolist()

    def find_stub_name(self, slot: int, functions: SymbolTable) -> str:
        """Return the name of the stub for `slot`. `functions` resolves indirect functions."""
        target = self._find_target_name(slot, functions)
        return f"{target}@plt" if target else ".plt"

    def _find_target_name(self, slot: int, functions: SymbolTable) -> str:
        for table in self._tables:
            for _, info, *addend in table[table[:, 0] == slot].tolist():
                if info >> self._shift:
                    return demangle_name(
                        self._symbols.read_names(np.array([info >> self._shift]))[0]
                    )
                # An indirect function has no symbol here, only the address of its resolver.
                rows = functions.find_rows(np.array(addend, np.uint64))
                if len(rows) and rows[0] >= 0:
                    return functions.names(rows)[0].partition("@")[0]
        return ""


def list_plt_stubs(elf: Elf) -> tuple[LinkAddresses, LinkAddresses, LinkAddresses]:
    """Return the ascending start, the end and the GOT slot of each PLT stub of `elf`."""
    relocations = Relocations(elf)
    sections = [section for name in _SECTIONS if (section := elf.find_section(name))]
    stubs: list[Stub] = [(section.address, section.size, 0) for section in sections]
    for section in sections:
        if elf.machine in ("EM_X86_64", "EM_386"):
            stubs += _iter_x86_stubs(elf, section, relocations.lazy_slots)
        elif elf.machine == "EM_AARCH64":
            stubs += _iter_aarch64_stubs(elf, section)
        elif elf.machine in _SEQUENTIAL_LAYOUTS and section.name == ".plt":
            # GNU ld's ARM stubs vary in size, so their total size may coincide with lld's layout.
            is_lld = b"LLD" in elf.read_section(".comment")
            for header_size, size in _SEQUENTIAL_LAYOUTS[elf.machine][: 1 + is_lld]:
                stubs += _list_sequential_stubs(section, relocations.lazy_slots, header_size, size)
    stubs.sort(key=lambda stub: (stub[0], -stub[1], stub[2]))
    starts, sizes = (np.array([stub[index] for stub in stubs], np.uint64) for index in (0, 1))
    return starts, starts + sizes, np.array([stub[2] % 2**64 for stub in stubs], np.uint64)


def _iter_x86_stubs(elf: Elf, section: Section, lazy_slots: list[int]) -> Iterator[Stub]:
    code = elf.read_section(section)
    is_short = (
        section.name != ".plt.sec"
        and code[:1] == b"\xff"
        and code[6:8] in (b"\x66\x90", b"\xcc\xcc")
    )
    size = 8 if is_short else 16
    got = elf.find_section(".got.plt") or elf.find_section(".got")
    jump_pattern, push_pattern = re.compile(_X86_JUMP, re.S), re.compile(_X86_PUSH, re.S)
    for start in range(0, len(code), size):
        if jump := jump_pattern.match(code, start):
            slot = int.from_bytes(jump[2], "little", signed=True)
            if elf.machine == "EM_X86_64":
                slot += section.address + jump.end()
            elif jump[1] == b"\xa3" and got:
                slot += got.address
            yield section.address + start, size, slot
        elif push := push_pattern.match(code, start):
            index = int.from_bytes(push[1], "little") // (8 if elf.machine == "EM_386" else 1)
            if index < len(lazy_slots):
                yield section.address + start, size, lazy_slots[index]


def _iter_aarch64_stubs(elf: Elf, section: Section) -> Iterator[Stub]:
    code = elf.read_section(section)
    words = struct.unpack_from(f"<{len(code) // 4}I", code)
    for index, (adrp, load) in enumerate(zip(words, words[1:], strict=False)):  # noqa: RUF007
        # adrp x16, PAGE; ldr x17, [x16, OFFSET]
        if adrp & 0x9F00001F == 0x90000010 and load & 0xFFC003FF == 0xF9400211:
            address = section.address + 4 * index
            pages = ((adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3) ^ 1 << 20
            slot = (address & ~0xFFF) + (pages - (1 << 20) << 12) + (load >> 10 & 0xFFF) * 8
            bti_size = 4 * (index > 0 and words[index - 1] == _BTI_C)
            yield address - bti_size, 16 + bti_size, slot


def _list_sequential_stubs(
    section: Section, slots: list[int], header_size: int, size: int
) -> list[Stub]:
    if section.size != header_size + size * len(slots):
        return []  # Another layout, in which counting stubs would give wrong names.
    return [
        (section.address + header_size + size * index, size, slot)
        for index, slot in enumerate(slots)
    ]
