"""Compilation units: their headers, their entries' attributes, and the code that they cover."""

import os
from bisect import bisect_right
from functools import cached_property
from typing import Any

from opstore.binary.cursor import Cursor
from opstore.binary.dwarf import forms
from opstore.binary.dwarf.forms import LOW_PC, RANGES
from opstore.binary.elf import Elf, get_table_string
from opstore.errors import FormatError

NAME, STMT_LIST, HIGH_PC, COMP_DIR = 0x03, 0x10, 0x12, 0x1B
STR_OFFSETS_BASE, ADDR_BASE, RNGLISTS_BASE, DWO_NAME = 0x72, 0x73, 0x74, 0x76
GNU_DWO_NAME, GNU_DWO_ID, GNU_RANGES_BASE, GNU_ADDR_BASE = 0x2130, 0x2131, 0x2132, 0x2133
_SKELETON, _SPLIT_COMPILE, _TYPE_UNITS = 4, 5, (2, 6)

type Entry = dict[int, tuple[int, Any]]
"""The form and the raw value of each attribute."""


class DebugFile(dict[str, bytes]):
    """The DWARF sections of one file by short name, each read when first used."""

    def __init__(self, elf: Elf, suffix: str = "", shared: DebugFile | None = None) -> None:
        self.elf = elf
        self.shared = shared
        self._suffix = suffix
        self._units: dict[int, Unit] = {}

    def __missing__(self, name: str) -> bytes:
        self[name] = self.elf.read_section(f".debug_{name}{self._suffix}")
        return self[name]

    def create_cursor(self, name: str, position: int) -> Cursor:
        """Return a cursor at `position` of the section `name`."""
        return Cursor(self[name], position, self.elf.order)

    @cached_property
    def unit_offsets(self) -> list[int]:
        cursor, offsets = self.create_cursor("info", 0), []
        while cursor.position + 11 < len(cursor.data):
            offsets.append(cursor.position)
            cursor.position = cursor.read_unit_length()[0]
        return offsets

    def get_unit(self, offset: int) -> Unit:
        """Return the unit whose header is at `offset` of .debug_info."""
        if offset not in self._units:
            self._units[offset] = Unit(self, offset)
        return self._units[offset]

    def find_unit(self, offset: int) -> Unit:
        """Return the unit that contains `offset` of .debug_info."""
        return self.get_unit(self.unit_offsets[bisect_right(self.unit_offsets, offset) - 1])


class Unit:
    """The unit whose header is at `offset` of .debug_info."""

    def __init__(self, file: DebugFile, offset: int) -> None:
        self.file = file
        self.offset = offset
        self.skeleton: Unit | None = None
        self.header_dwo_id = None
        cursor = file.create_cursor("info", offset)
        self.end, offset_size = cursor.read_unit_length()
        if not 2 <= (version := cursor.read_integer(2)) <= 5:
            raise FormatError(f"DWARF version {version} is not known")
        if version == 5:
            kind, address_size = cursor.read_integer(1), cursor.read_integer(1)
            self._abbreviation_offset = cursor.read_integer(offset_size)
            if kind in (_SKELETON, _SPLIT_COMPILE):
                self.header_dwo_id = cursor.read_integer(8)
            elif kind in _TYPE_UNITS:
                cursor.read_bytes(8 + offset_size)
        else:
            self._abbreviation_offset, address_size = (
                cursor.read_integer(offset_size),
                cursor.read_integer(1),
            )
        if address_size not in (4, 8):
            raise FormatError(f"DWARF addresses of {address_size} bytes are not known")
        self.encoding = forms.UnitEncoding(address_size, offset_size, version)
        self.sizes = forms.get_fixed_sizes(self.encoding)
        self.first_entry = cursor.position

    @cached_property
    def abbreviations(self) -> forms.Abbreviations:
        return forms.Abbreviations(self.file["abbrev"], self._abbreviation_offset, self.encoding)

    def read_attributes(self, cursor: Cursor, abbreviation: forms.Abbreviation) -> Entry:
        """Read the attributes of `abbreviation` at `cursor`."""
        data, position, order = cursor.data, cursor.position, cursor.order
        entry: Entry = {}
        for name, form, constant, integer_size in abbreviation.attributes:
            if integer_size:  # Most attributes are these, so they bypass `read_form`.
                start, position = position, position + integer_size
                entry[name] = form, int.from_bytes(data[start:position], order)
            elif form == forms.IMPLICIT_CONST:
                entry[name] = form, constant
            else:
                cursor.position = position
                entry[name] = (
                    forms.read_indirect_form(cursor, self.sizes)
                    if form == forms.INDIRECT
                    else (form, forms.read_form(cursor, form, self.sizes))
                )
                position = cursor.position
        cursor.read_bytes(position - cursor.position)  # Raises IndexError if truncated.
        return entry

    def read_entry(self, offset: int) -> Entry:
        """Read the attributes of the entry at `offset` of .debug_info."""
        cursor = self.file.create_cursor("info", offset)
        return self.read_attributes(cursor, self.abbreviations[cursor.read_uleb()])

    @cached_property
    def root_entry(self) -> Entry:
        return self.read_entry(self.first_entry)

    def get_root_value(self, *names: int, default: int = 0) -> int:
        """Return the first of the integer attributes `names` that the root entry has."""
        for name in names:
            if attribute := self.root_entry.get(name):
                return int(
                    forms.check_form(f"attribute {name:#x}", forms.SECTION_OFFSET_FORMS, *attribute)
                )
        return default

    @cached_property
    def directory(self) -> str:
        return (
            self.resolve_string(*self.root_entry[COMP_DIR]) if COMP_DIR in self.root_entry else ""
        )

    @property
    def dwo_id(self) -> int | None:
        return self.header_dwo_id or self.get_root_value(GNU_DWO_ID) or None

    @property
    def dwo_path(self) -> str | None:
        name = self.root_entry.get(DWO_NAME) or self.root_entry.get(GNU_DWO_NAME)
        return os.path.join(self.directory, self.resolve_string(*name)) if name else None

    def resolve_string(self, form: int, value: Any) -> str:
        """Return the text of a string attribute, or "" if it is in a missing dwz file."""
        forms.check_form("name or path", forms.STRING_FORMS, form, value)
        if form == forms.STRING:
            return str(value)
        if form in forms.SHARED_STRINGS:
            return (
                "" if self.file.shared is None else get_table_string(self.file.shared["str"], value)
            )
        if form in forms.STRING_INDEXES:
            size = self.encoding.offset_size
            base = self.get_root_value(
                STR_OFFSETS_BASE, default=2 * size * (self.encoding.version == 5)
            )
            value = self.file.create_cursor("str_offsets", base + value * size).read_integer(size)
        return get_table_string(self.file["line_str" if form == forms.LINE_STRP else "str"], value)

    def resolve_reference(self, form: int, value: int) -> tuple[Unit, int] | None:
        """Return the unit and offset that a reference attribute points to, or None if unavailable."""
        if form in forms.UNIT_REFERENCES:
            return self, self.offset + value
        file = self.file.shared if form in forms.SHARED_REFERENCES else self.file
        is_section_reference = form == forms.REF_ADDR or form in forms.SHARED_REFERENCES
        return (file.find_unit(value), value) if is_section_reference and file is not None else None

    def _resolve_address(self, form: int, value: int) -> int:
        forms.check_form("address", forms.ADDRESS_FORMS, form, value)
        return self._read_indexed_address(value) if form in forms.ADDRESS_INDEXES else value

    def _read_indexed_address(self, index: int) -> int:
        base_unit, size = self.skeleton or self, self.encoding.address_size
        base = base_unit.get_root_value(ADDR_BASE, GNU_ADDR_BASE)
        return base_unit.file.create_cursor("addr", base + index * size).read_integer(size)

    @cached_property
    def _base_address(self) -> int:
        return self._resolve_address(*self.root_entry.get(LOW_PC, (forms.ADDR, 0)))

    def read_ranges(self, entry: Entry) -> list[tuple[int, int]]:
        """Return the address ranges of `entry`, except those that the linker discarded."""
        if RANGES in entry:
            forms.check_form("DW_AT_ranges", forms.SECTION_OFFSET_FORMS, *entry[RANGES])
            base = (self.skeleton or self)._base_address
            read_range_list = (
                self._read_range_list
                if self.encoding.version == 5
                else self._read_legacy_range_list
            )
            return [
                (low, high)
                for low, high in read_range_list(*entry[RANGES], base)
                if 1 < low < high < 2**64
            ]
        if LOW_PC not in entry or HIGH_PC not in entry:
            return []
        low, (form, value) = self._resolve_address(*entry[LOW_PC]), entry[HIGH_PC]
        if form in forms.ADDRESS_FORMS:
            high = self._resolve_address(form, value)
        else:
            high = low + forms.check_form("DW_AT_high_pc", forms.CONSTANT_FORMS, form, value)
        return [(low, high)] if 1 < low < high < 2**64 else []

    def _read_legacy_range_list(self, _form: int, offset: int, base: int) -> list[tuple[int, int]]:
        base_unit, size = self.skeleton or self, self.encoding.address_size
        ranges_base = self.skeleton.get_root_value(GNU_RANGES_BASE) if self.skeleton else 0
        cursor = base_unit.file.create_cursor("ranges", offset + ranges_base)
        ranges = []
        while (pair := (cursor.read_integer(size), cursor.read_integer(size))) != (0, 0):
            if pair[0] == 256**size - 1:
                base = pair[1]
            else:
                ranges.append((base + pair[0], base + pair[1]))
        return ranges

    def _read_range_list(self, form: int, offset: int, base: int) -> list[tuple[int, int]]:
        size, offset_size = self.encoding.address_size, self.encoding.offset_size
        if form == forms.RNGLISTX:
            table = self.get_root_value(RNGLISTS_BASE, default=4 + 2 * offset_size)
            offset = table + self.file.create_cursor(
                "rnglists", table + offset * offset_size
            ).read_integer(offset_size)
        cursor = self.file.create_cursor("rnglists", offset)
        ranges = []
        while kind := cursor.read_integer(1):
            if kind == 4:  # An offset pair.
                ranges.append((base + cursor.read_uleb(), base + cursor.read_uleb()))
                continue
            start = (
                self._read_indexed_address(cursor.read_uleb())
                if kind < 4
                else cursor.read_integer(size)
            )
            if kind in (1, 5):  # A base address.
                base = start or -(1 << 64)
            elif kind in (3, 7):  # A start and a length.
                ranges.append((start, start + cursor.read_uleb()))
            else:
                end = (
                    self._read_indexed_address(cursor.read_uleb())
                    if kind == 2
                    else cursor.read_integer(size)
                )
                ranges.append((start, end))
        return ranges
