"""The fixed-size structures of an ELF file. pyelftools takes longer to import than a report to run."""

import struct

lazy from elftools.elf.enums import ENUM_E_MACHINE

from opstore.model.addresses import FileOffset, LinkAddress
from opstore.model.record import Record

ET_DYN = 3
PT_LOAD, PT_NOTE, PT_GNU_EH_FRAME = 1, 4, 0x6474E550
_FILE_HEADER = {32: "16x2H4x3I6x5H", 64: "16x2H4x3Q6x5H"}
# The machines for which opstore has specific code.
_MACHINE_NAMES = {
    **{3: "EM_386", 20: "EM_PPC", 21: "EM_PPC64", 22: "EM_S390", 40: "EM_ARM"},
    **{62: "EM_X86_64", 183: "EM_AARCH64", 243: "EM_RISCV"},
}


class FileHeader(Record):
    """The fields of `Elf_Ehdr` that opstore uses."""

    e_type: int
    e_machine: int
    e_entry: int
    e_phoff: int
    e_shoff: int
    e_phentsize: int
    e_phnum: int
    e_shentsize: int
    e_shnum: int
    e_shstrndx: int


class ProgramHeader(Record):
    """The fields of `Elf_Phdr` that opstore uses."""

    p_type: int
    p_flags: int
    p_offset: int
    p_vaddr: int
    p_filesz: int
    p_memsz: int
    p_align: int


class Section(Record):
    """A section header, with its name resolved."""

    name: str
    kind: int
    flags: int
    address: LinkAddress
    offset: FileOffset
    size: int
    link: int
    entry_size: int


def parse_file_header(data: bytes, order: str, bits: int) -> FileHeader:
    """Parse the start of a file. Raise `struct.error` if `data` is truncated."""
    return FileHeader._make(struct.unpack_from(order + _FILE_HEADER[bits], data))


def parse_program_header(data: bytes, order: str, bits: int) -> ProgramHeader:
    """Parse one entry of the program header table. Raise `struct.error` if `data` is truncated."""
    if bits == 64:
        return ProgramHeader._make(struct.unpack_from(f"{order}2I2Q8x3Q", data))
    kind, *extent, flags, alignment = struct.unpack_from(f"{order}3I4x4I", data)
    return ProgramHeader._make((kind, flags, *extent, alignment))


def get_machine_name(number: int) -> str:
    """Return the `EM_` name of an `e_machine` value, or the value in decimal if it has none."""
    return _MACHINE_NAMES.get(number) or next(
        (name for name, value in ENUM_E_MACHINE.items() if value == number), str(number)
    )
