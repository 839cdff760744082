"""A unit's line program: its source files, and the line of each address."""

import os
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opstore.binary.address_arrays import LinkAddresses
from opstore.binary.cursor import Cursor
from opstore.binary.dwarf import forms
from opstore.binary.dwarf.line_opcodes import LineRows, OpcodeEncoding, execute_line_program
from opstore.binary.dwarf.units import STMT_LIST, Unit
from opstore.errors import FormatError
from opstore.profile.arrays import Ints

_PATH, _DIRECTORY, _MD5 = 1, 2, 5


class SourceFile(NamedTuple):
    """A file entry. `md5` is empty if the compiler wrote no checksum."""

    path: str
    md5: bytes


class LineProgram:
    """The line number program of `unit`. It is executed on the first lookup."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._cursor = cursor = unit.file.create_cursor("line", unit.get_root_value(STMT_LIST))
        self._end, offset_size = cursor.read_unit_length()
        version = cursor.read_integer(2)
        cursor.read_bytes(2 if version >= 5 else 0)
        self._start = cursor.read_integer(offset_size) + cursor.position
        instruction_size = cursor.read_integer(1)
        cursor.read_bytes(2 if version >= 4 else 1)
        line_base, line_range = cursor.read_integer(1, signed=True), cursor.read_integer(1)
        if not line_range:
            raise FormatError("DWARF line_range is 0")
        operand_counts = b"\0" + cursor.read_bytes(max(cursor.read_integer(1) - 1, 0))
        self._encoding = OpcodeEncoding(
            instruction_size, line_base, line_range, operand_counts, cursor.order
        )
        if version >= 5:
            sizes = forms.get_fixed_sizes(
                forms.UnitEncoding(unit.encoding.address_size, offset_size, version)
            )
            directories = [entry[0] for entry in self._read_entries(cursor, sizes)]
            files = self._read_entries(cursor, sizes)
        else:
            directories = ["", *iter(cursor.read_string, "")]
            files = [("", 0, b"")]  # Before DWARF 5, files are numbered from 1.
            for name in iter(cursor.read_string, ""):
                files.append((name, cursor.read_uleb(), b""))
                cursor.read_uleb(), cursor.read_uleb()
        if version >= 5 and directories and directories[0] == unit.directory:
            directories[0] = ""
        self._directories = directories
        self.files = [self._create_file(*entry) for entry in files]
        if len(files) == 1 and version < 5:  # `perf inject --jit` defines files in the program.
            _ = self._rows

    def _create_file(self, name: str, directory_index: int, md5: bytes) -> SourceFile:
        if not name:
            return SourceFile("", md5)
        path = os.path.join(self._unit.directory, self._directories[directory_index], name)
        return SourceFile(os.path.normpath(path), md5)

    def _read_entries(self, cursor: Cursor, sizes: dict[int, int]) -> list[tuple[str, int, bytes]]:
        layout = [(cursor.read_uleb(), cursor.read_uleb()) for _ in range(cursor.read_integer(1))]
        entries = []
        for _ in range(min(cursor.read_uleb(), self._start - cursor.position)):
            fields = {kind: (form, forms.read_form(cursor, form, sizes)) for kind, form in layout}
            if _PATH not in fields:
                raise FormatError(
                    f"DWARF file entry has no DW_LNCT_path, only content types {[*fields]}"
                )
            directory = forms.check_form(
                "DW_LNCT_directory_index",
                forms.CONSTANT_FORMS,
                *fields.get(_DIRECTORY, (forms.SDATA, 0)),
            )
            md5 = forms.check_form(
                "DW_LNCT_MD5", forms.BYTES_FORMS, *fields.get(_MD5, (forms.DATA16, b""))
            )
            entries.append((self._unit.resolve_string(*fields[_PATH]), directory, md5))
        return entries

    def get_file_path(self, index: int) -> str:
        """Return the path of file number `index`, or "" if it is out of range."""
        if index == 1 == len(self.files):
            index = 0  # BOLT lists only file 0, and leaves the file register at its initial value.
        return self.files[index].path if 0 <= index < len(self.files) else ""

    def lookup_lines(self, addresses: LinkAddresses) -> tuple[Ints, Ints]:
        """Return the file number and line of each address; NO_FILE where there is none."""
        starts, files, lines, _ = self._rows
        rows = np.searchsorted(starts, addresses, "right") - 1
        return files[rows], lines[rows]

    def lookup_discriminators(self, addresses: LinkAddresses) -> Ints:
        """Return the discriminator of each address, which tells apart the blocks of one line."""
        starts, _, _, discriminators = self._rows
        return discriminators[np.searchsorted(starts, addresses, "right") - 1]

    @cached_property
    def _rows(self) -> LineRows:
        if self._end > len(data := self._cursor.data):
            raise FormatError(
                f"a DWARF line program ends at offset {self._end}, but .debug_line has {len(data)} bytes"
            )
        program = data[self._start : self._end]
        rows, file_offsets = execute_line_program(program, self._encoding)
        for offset in file_offsets:
            entry = Cursor(program, offset)
            self.files.append(self._create_file(entry.read_string(), entry.read_uleb(), b""))
        return rows
