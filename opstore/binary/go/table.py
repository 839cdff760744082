"""Go's pclntab: its location, its header and its functions, for each layout since Go 1.2."""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from opstore.binary.address_arrays import LinkAddresses
from opstore.binary.elf import MALFORMED, Elf, Section, get_table_string
from opstore.binary.symbol_table import SymbolTable
from opstore.errors import FormatError
from opstore.profile.arrays import Ints

# The minor version of the Go release that introduced each layout, by its magic number.
_VERSION_BY_MAGIC = {0xFFFFFFFB: 2, 0xFFFFFFFA: 16, 0xFFFFFFF0: 18, 0xFFFFFFF1: 20}
_HEADER_PATTERNS = {
    "<": rb"[\xf0\xf1\xfa\xfb]\xff\xff\xff\0\0[\1\2\4][\4\x08]",
    ">": rb"\xff\xff\xff[\xf0\xf1\xfa\xfb]\0\0[\1\2\4][\4\x08]",
}
_SHT_RELA = 4
# Indexes of words in `runtime.moduledata`.
_MODULE_MIN_PC, _MODULE_MAX_PC, _MODULE_TEXT, _MODULE_WORD_COUNT = 20, 21, 22, 48
# Indexes of the 32-bit fields that follow the entry address in `runtime._func`.
NAME, PC_SP, PC_FILE, PC_LINE, PCDATA_COUNT, UNIT_OFFSET, START_LINE = 0, 3, 4, 5, 6, 7, 8


class GoTable:
    """The pclntab `data`, linked at `address`. A row is a function, in address order.

    The attributes that end in `_offset` are positions in `data`.
    """

    def __init__(self, elf: Elf, data: bytes, address: int) -> None:
        self.elf, self.data, self._address = elf, data, address
        self._bytes = np.frombuffer(data, np.uint8)
        self.version = _VERSION_BY_MAGIC[self.read_integer(0)]
        self.instruction_size, self.word_size = data[6], data[7]
        header = self.read_integers(8 + self.word_size * np.arange(8), self.word_size).tolist()
        if self.version == 2:
            self.names_offset = self.units_offset = self.files_offset = self.pc_values_offset = 0
            index_offset, records_offset = 8 + self.word_size, 0
        else:
            offsets = header[2:7] if self.version == 16 else header[3:8]
            self.names_offset, self.units_offset, self.files_offset = offsets[:3]
            self.pc_values_offset = offsets[3]
            index_offset = records_offset = offsets[4]
        entry_size = 4 if self.version >= 18 else self.word_size
        # Pairs of an entry address and a record's offset, then the end of the last function.
        index = np.frombuffer(data, f"{elf.order}u{entry_size}", 2 * header[0] + 1, index_offset)
        if self.version == 2:
            self.units_offset = self.read_integer(index_offset + index.nbytes)
        self._fields_offsets = index[1::2].astype(np.int64) + records_offset + entry_size
        self.bounds: LinkAddresses = index[::2].astype(np.uint64)
        """The start of each function, followed by the end of the last."""
        if self.version >= 18:
            self._add_text_address()
        if not header[0] or (self.bounds[1:] < self.bounds[:-1]).any():
            raise FormatError(f"its {header[0]} functions are not in address order")
        if not elf.read_at_address(int(self.bounds[0]), 1):
            raise FormatError(f"its first function, at {self.bounds[0]:#x}, is in no load segment")

    def _add_text_address(self) -> None:
        """The header has no text address since Go 1.26, and an external linker moves it in `.text`."""
        module = self.module_words
        self.bounds += np.uint64(module[_MODULE_TEXT])
        actual = self.bounds[[0, -1]].tolist()
        # They differ if a linker put trampolines between several text sections.
        if actual != (expected := [module[_MODULE_MIN_PC], module[_MODULE_MAX_PC]]):
            raise FormatError(f"its functions span {actual}, but runtime.moduledata has {expected}")

    @cached_property
    def module_words(self) -> list[int]:
        """The first words of the `runtime.moduledata` that points to this table, since Go 1.16."""
        elf = self.elf
        if section := elf.find_section(".go.module") or elf.find_section(".noptrdata"):
            data = _read_relocated(elf, section)
            words = np.frombuffer(
                data, f"{elf.order}u{self.word_size}", len(data) // self.word_size
            )
            is_start = words[:-1] == self._address
            is_start &= words[1:] == self._address + self.names_offset
            for start in np.flatnonzero(is_start)[:1].tolist():
                return list(map(int, words[start : start + _MODULE_WORD_COUNT]))
        raise FormatError(f"no runtime.moduledata points to its address, {self._address:#x}")

    def read_integers(self, offsets: Ints, size: int = 4) -> Ints:
        """Return the signed integers of `size` bytes at `offsets`. Raise IndexError past the end."""
        rows = self._bytes[offsets[:, None] + np.arange(size)]
        return rows.view(f"{self.elf.order}i{size}")[:, 0].astype(np.int64)

    def read_integer(self, offset: int) -> int:
        """Return the unsigned 32-bit integer at `offset`."""
        return int(self.read_integers(np.array([offset]))[0]) & 0xFFFFFFFF

    def get_field_offsets(self, rows: Ints, field: Ints | int) -> Ints:
        """Return the position in `data` of the 32-bit `field` of each function of `rows`."""
        offsets: Ints = self._fields_offsets[rows] + 4 * field
        return offsets

    def read_field(self, rows: Ints, field: Ints | int) -> Ints:
        """Return the 32-bit `field` of each function of `rows`."""
        return self.read_integers(self.get_field_offsets(rows, field))

    def read_names(self, name_offsets: Ints) -> list[str]:
        """Return the function names at `name_offsets` of the name table."""
        offsets = (name_offsets + self.names_offset).tolist()
        names = {offset: get_table_string(self.data, offset) for offset in set(offsets)}
        return [names[offset] for offset in offsets]

    def create_symbol_table(self) -> SymbolTable:
        """Return the functions as symbols. Each includes the padding that follows it."""
        return SymbolTable(
            self.bounds[:-1],
            self.bounds[1:],
            lambda rows: self.read_names(self.read_field(rows, NAME)),
        )


def read_go_table(elf: Elf) -> GoTable:
    """Return the table of the Go binary `elf`. Raise FormatError if it is missing or malformed."""
    reason = "it has no header of a known version"
    for data, address in _iter_candidates(elf):
        try:
            return GoTable(elf, data, address)
        except MALFORMED as error:
            reason = str(error)
    raise FormatError(f"the Go function table (.gopclntab) is unusable: {reason}")


def _iter_candidates(elf: Elf) -> Iterator[tuple[bytes, int]]:
    """Yield the data and address of what starts like a table."""
    pattern = re.compile(_HEADER_PATTERNS[elf.order])
    if section := elf.find_section(".gopclntab") or elf.find_section(".data.rel.ro.gopclntab"):
        if pattern.match(data := _read_relocated(elf, section)):
            yield data, section.address
    elif section := elf.find_section(".data.rel.ro"):  # An external linker merges it into this.
        data = _read_relocated(elf, section)
        for match in pattern.finditer(data):
            yield data[match.start() :], section.address + match.start()


def _read_relocated(elf: Elf, section: Section) -> bytes:
    """Return `section` with its relative relocations applied. lld leaves their targets zero."""
    data, word_size = elf.read_section(section), elf.bits // 8
    word_type = f"{elf.order}u{word_size}"
    for table in elf.sections:
        if table.kind != _SHT_RELA:
            continue
        entries = np.frombuffer(elf.read_section(table), word_type).reshape(-1, 3)
        targets, infos, addends = entries.T
        offsets = targets.astype(np.int64) - section.address
        has_no_symbol = (infos != 0) & (infos >> (32 if elf.bits == 64 else 8) == 0)
        is_applied = has_no_symbol & (offsets >= 0) & (offsets <= len(data) - word_size)
        if is_applied.any():
            relocated = np.frombuffer(data, np.uint8).copy()
            positions = offsets[is_applied, None] + np.arange(word_size)
            relocated[positions] = addends[is_applied, None].view(np.uint8)
            data = relocated.tobytes()
    return data
