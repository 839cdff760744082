"""The entries of `.eh_frame` or `.debug_frame`: which code each covers, and its instructions."""

import struct

import numpy as np

from opstore.binary.cursor import Cursor
from opstore.binary.elf import Elf
from opstore.binary.elf_headers import PT_GNU_EH_FRAME
from opstore.model.record import Record

_PC_RELATIVE = 0x10
_PCREL_SDATA4 = 0x1B
# Version 1, with the encodings that every linker uses.
_STANDARD_HEADER = bytes([1, 0x1B, 0x03, 0x3B])
_FIXED_SIZES = {2: 2, 3: 4, 4: 8, 10: 2, 11: 4, 12: 8}


class Cie(Record):
    """A common information entry: the parameters and initial instructions that its FDEs share."""

    code_factor: int
    data_factor: int
    return_register: int
    encoding: int
    is_augmented: bool
    is_signal_frame: bool
    instructions: bytes


class Fde(Record):
    """A frame description entry: the instructions for the link addresses from `start` to `end`."""

    cie: Cie
    start: int
    end: int
    instructions: bytes


class FrameEntries:
    """`starts` and `ends` are the link-time bounds of each entry, in ascending order."""

    def __init__(self, data: bytes, address: int, order: str, bits: int, is_eh_frame: bool) -> None:
        self._data, self._address, self._order, self._bits = data, address, order, bits
        self._is_eh_frame = is_eh_frame
        self._cies: dict[int, Cie] = {}
        self._standard_fields = struct.Struct(f"{order}IIiiB")
        self._offsets: np.ndarray

    def read_fde(self, row: int) -> Fde:
        """Parse the FDE at index `row` of `starts`."""
        offset = self._offsets.item(row)
        return self._parse_standard_fde(offset) or self._parse_fde(offset)

    def scan_entries(self) -> None:
        """Set `starts` and `ends` by parsing every entry."""
        rows = []
        cursor = self._create_cursor(0)
        while (offset := cursor.position) + 8 <= len(self._data):
            end, offset_size = cursor.read_unit_length()
            cie_id = 0 if self._is_eh_frame else 256**offset_size - 1
            if end > cursor.position and cursor.read_integer(offset_size) != cie_id:
                fde = self._parse_standard_fde(offset) or self._parse_fde(offset)
                if 0 < fde.start < fde.end < 2**64:
                    rows.append((fde.start, fde.end, offset))
            cursor.position = end
        self.starts, self.ends, self._offsets = np.array(sorted(rows), np.uint64).reshape(-1, 3).T

    def _create_cursor(self, position: int) -> Cursor:
        return Cursor(self._data, position, self._order)

    def _parse_standard_fde(self, offset: int) -> Fde | None:
        """Read in one step an entry of the form that compilers write, once its CIE is known."""
        body_offset = offset + self._standard_fields.size
        if not self._is_eh_frame or body_offset > len(self._data):
            return None
        length, cie_pointer, relative_start, size, augmentation_size = (
            self._standard_fields.unpack_from(self._data, offset)
        )
        cie = self._cies.get(offset + 4 - cie_pointer)
        if (
            not cie
            or cie.encoding != _PCREL_SDATA4
            or augmentation_size > 127
            or length == 0xFFFFFFFF
        ):
            return None
        start = self._address + offset + 8 + relative_start
        return Fde(
            cie,
            start,
            start + size,
            self._data[body_offset + augmentation_size : offset + 4 + length],
        )

    def _parse_fde(self, offset: int) -> Fde:
        cursor = self._create_cursor(offset)
        end, offset_size = cursor.read_unit_length()
        pointer_position, cie_offset = cursor.position, cursor.read_integer(offset_size)
        cie_offset = pointer_position - cie_offset if self._is_eh_frame else cie_offset
        if cie_offset not in self._cies:
            self._cies[cie_offset] = self._parse_cie(cie_offset)
        cie = self._cies[cie_offset]
        start = self._read_pointer(cursor, cie.encoding)
        size = self._read_pointer(cursor, cie.encoding & 15)
        if cie.is_augmented:
            cursor.read_bytes(cursor.read_uleb())
        return Fde(cie, start, start + size, self._data[cursor.position : end])

    def _parse_cie(self, offset: int) -> Cie:
        cursor = self._create_cursor(offset)
        end, offset_size = cursor.read_unit_length()
        cursor.read_bytes(offset_size)
        version, augmentation = cursor.read_integer(1), cursor.read_string()
        cursor.read_bytes(2 if version >= 4 else 0)
        code_factor, data_factor = cursor.read_uleb(), cursor.read_sleb()
        return_register = cursor.read_integer(1) if version == 1 else cursor.read_uleb()
        encoding = 0
        if is_augmented := augmentation.startswith("z"):
            instructions_offset = cursor.read_uleb() + cursor.position
            for letter in augmentation:
                if letter == "R":
                    encoding = cursor.read_integer(1)
                elif letter == "P":
                    self._read_pointer(cursor, cursor.read_integer(1))
                elif letter == "L":
                    cursor.read_bytes(1)
            cursor.position = instructions_offset
        program = self._data[cursor.position : end]
        is_signal = "S" in augmentation
        return Cie(
            code_factor, data_factor, return_register, encoding, is_augmented, is_signal, program
        )

    def _read_pointer(self, cursor: Cursor, encoding: int) -> int:
        base = self._address + cursor.position if encoding & 0x70 == _PC_RELATIVE else 0
        form = encoding & 15
        if form in (1, 9):
            return base + (cursor.read_uleb() if form == 1 else cursor.read_sleb())
        return base + cursor.read_integer(_FIXED_SIZES.get(form, self._bits // 8), signed=form > 8)


class FrameIndex(FrameEntries):
    """The entries of the section `name` of `elf`."""

    def __init__(self, elf: Elf, name: str) -> None:
        self._elf = elf
        section = elf.find_section(name)
        address = section.address if section else 0
        super().__init__(
            elf.read_section(section), address, elf.order, elf.bits, name == ".eh_frame"
        )
        if not (self._is_eh_frame and self._read_search_table()):
            self.scan_entries()

    def _read_search_table(self) -> bool:
        """Take the bounds from the linker's sorted table, with no loop over entries."""
        segments = [entry for entry in self._elf.program_headers if entry.p_type == PT_GNU_EH_FRAME]
        header = self._elf.read(segments[0].p_offset, segments[0].p_filesz) if segments else b""
        if len(header) < 12 or not header.startswith(_STANDARD_HEADER):
            return False
        base, word_type = segments[0].p_vaddr, f"{self._elf.order}i4"
        fields = np.frombuffer(header, word_type, len(header) // 4).astype(np.int64)
        if not self._data:  # There are no section headers.
            self._address = base + 4 + int(fields[1])
            self._data = self._elf.read_at_address(self._address)
        starts, entries = fields[3 : 3 + 2 * fields[2]].reshape(-1, 2).T
        offsets = entries + (base - self._address)
        words = np.frombuffer(self._data, word_type, len(self._data) // 4)
        if (offsets % 4).any() or (offsets < 0).any() or (offsets // 4 + 4 > len(words)).any():
            return False
        if (entries + 8 + words[offsets // 4 + 2] != starts).any():
            return False
        self._offsets = offsets
        self.starts = starts.astype(np.uint64) + np.uint64(base)
        self.ends = self.starts + words[offsets // 4 + 3].astype(np.uint64)
        return True
