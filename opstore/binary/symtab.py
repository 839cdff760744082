"""An ELF symbol table, read in bulk: pyelftools takes sixty times as long for each entry."""

from functools import cache

import numpy as np

from opstore.binary.elf import Elf, Section, get_table_string
from opstore.model.addresses import LinkAddress
from opstore.profile.arrays import Ints

STT_NOTYPE = 0
STT_FUNC = 2
STT_GNU_IFUNC = 10
_FIELDS = {
    32: "name:u4 value:u4 size:u4 info:u1 other:u1 section:u2",
    64: "name:u4 info:u1 other:u1 section:u2 value:u8 size:u8",
}


@cache
def _create_entry_type(bits: int, order: str) -> np.dtype:
    fields = (field.split(":") for field in _FIELDS[bits].split())
    return np.dtype([(name, order + kind) for name, kind in fields])


def read_linked_strings(elf: Elf, section: Section | None) -> bytes:
    """Return the string table of the symbol table `section`, ending with a NUL."""
    strings = elf.read_section(elf.sections[section.link]) if section else b""
    return strings if strings.endswith(b"\0") else strings + b"\0"


class Symtab:
    """The entries of a symbol table `section` as a structured array, with its string table."""

    def __init__(self, elf: Elf, section: Section | None) -> None:
        self.elf = elf
        layout = _create_entry_type(elf.bits, elf.order)
        data = elf.read_section(section)
        self.entries = np.frombuffer(data, layout, len(data) // layout.itemsize)
        self.strings = read_linked_strings(elf, section)

    def read_names(self, rows: Ints) -> list[str]:
        """Return the mangled names of the entries at `rows`."""
        strings = self.strings
        return [get_table_string(strings, offset) for offset in self.entries["name"][rows].tolist()]

    def find_address(self, name: str) -> LinkAddress | None:
        """Return the value of the first symbol called `name`, or None."""
        # A linker may store a name as the tail of a longer one.
        encoded_name, offsets, position = name.encode() + b"\0", [], -1
        while (position := self.strings.find(encoded_name, position + 1)) >= 0:
            offsets.append(position)
        values = self.entries["value"][np.isin(self.entries["name"], offsets)]
        return LinkAddress(values[0]) if len(values) else None
