"""Attribute forms, and the abbreviations that list them."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from opstore.binary.cursor import Cursor, decode_uleb
from opstore.errors import FormatError

ADDR, STRING, SDATA, STRP, REF_ADDR, INDIRECT = 0x01, 0x08, 0x0D, 0x0E, 0x10, 0x16
DATA16, LINE_STRP, IMPLICIT_CONST, RNGLISTX = 0x1E, 0x1F, 0x21, 0x23
EXPRLOC, _REF4 = 0x18, 0x13
_SIBLING, LOW_PC, RANGES = 0x01, 0x11, 0x55
UNIT_REFERENCES = frozenset({0x11, 0x12, 0x13, 0x14, 0x15})
SHARED_REFERENCES = frozenset({0x1C, 0x24, 0x1F20})
SHARED_STRINGS = frozenset({0x1D, 0x1F21})
STRING_INDEXES = frozenset({0x1A, 0x25, 0x26, 0x27, 0x28, 0x1F02})
ADDRESS_INDEXES = frozenset({0x1B, 0x29, 0x2A, 0x2B, 0x2C, 0x1F01})
ULEB_FORMS = frozenset({0x0F, 0x15, 0x1A, 0x1B, 0x22, 0x23, 0x1F01, 0x1F02})

# The forms that are valid for each class of attribute.
STRING_FORMS = STRING_INDEXES | SHARED_STRINGS | {STRING, STRP, LINE_STRP}
ADDRESS_FORMS = ADDRESS_INDEXES | {ADDR}
CONSTANT_FORMS = frozenset({0x05, 0x06, 0x07, 0x0B, SDATA, 0x0F, IMPLICIT_CONST})
# Before DWARF 4, section offsets are constants.
SECTION_OFFSET_FORMS = CONSTANT_FORMS | {0x17, RNGLISTX}
BYTES_FORMS = frozenset({0x03, 0x04, 0x09, 0x0A, DATA16})

_FORMS_BY_SIZE = {
    0: (0x19, IMPLICIT_CONST),
    1: (0x0B, 0x0C, 0x11, 0x25, 0x29),
    2: (0x05, 0x12, 0x26, 0x2A),
    3: (0x27, 0x2B),
    4: (0x06, 0x13, 0x1C, 0x28, 0x2C),
    8: (0x07, 0x14, 0x20, 0x24),
    16: (DATA16,),
}
_OFFSET_FORMS = (STRP, REF_ADDR, 0x17, 0x1D, LINE_STRP, 0x1F20, 0x1F21)
# Blocks, with the size of their length; 0 is a ULEB128.
_BLOCK_FORMS = {0x03: 2, 0x04: 4, 0x09: 0, 0x0A: 1, 0x18: 0}
_LEB = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_NONZERO = rb"[\x80-\xff]{0,9}[\x01-\x7f]"
_ABBREVIATION = re.compile(
    rb"(%s)(%s[\0\1](?:%s(?:\x21%s|%s))*+)\0\0" % (_NONZERO, _LEB, _NONZERO, _LEB, _NONZERO)
)


class UnitEncoding(NamedTuple):
    """What the sizes of a unit's forms depend on."""

    address_size: int
    offset_size: int
    version: int


@lru_cache(16)
def get_fixed_sizes(encoding: UnitEncoding) -> dict[int, int]:
    """Return the size in bytes of each fixed-size form under `encoding`."""
    sizes = {form: size for size, forms in _FORMS_BY_SIZE.items() for form in forms}
    sizes |= dict.fromkeys(_OFFSET_FORMS, encoding.offset_size) | {ADDR: encoding.address_size}
    return sizes | {REF_ADDR: encoding.address_size} if encoding.version == 2 else sizes


def read_form(cursor: Cursor, form: int, sizes: dict[int, int]) -> Any:
    """Read one value of `form`. `sizes` is the result of `get_fixed_sizes`."""
    if (size := sizes.get(form)) is not None:
        return cursor.read_bytes(16) if form == DATA16 else cursor.read_integer(size)
    if form in ULEB_FORMS:
        return cursor.read_uleb()
    if form in _BLOCK_FORMS:
        return cursor.read_bytes(
            cursor.read_integer(size) if (size := _BLOCK_FORMS[form]) else cursor.read_uleb()
        )
    if form == STRING:
        return cursor.read_string()
    if form == SDATA:
        return cursor.read_sleb()
    if form == INDIRECT:
        return read_indirect_form(cursor, sizes)[1]
    raise FormatError(f"DWARF form {form:#x} is not known")


def read_indirect_form(cursor: Cursor, sizes: dict[int, int]) -> tuple[int, Any]:
    """Read a value that is preceded by its form, and return both."""
    while (form := cursor.read_uleb()) == INDIRECT:
        pass
    return form, read_form(cursor, form, sizes)


def check_form(field: str, valid_forms: frozenset[int], form: int, value: Any) -> Any:
    """Return `value`, or raise FormatError if `form` is not one of the `valid_forms` of `field`."""
    if form not in valid_forms:
        raise FormatError(f"DWARF {field} has invalid form {form:#x}, with value {value!r:.60}")
    return value


class Abbreviation(NamedTuple):
    """The tag and attribute layout that debugging information entries share."""

    tag: int
    has_children: bool
    attributes: list[tuple[int, int, int, int]]
    """Name, form, the value of an implicit constant, and the size of a fixed-size integer or 0."""
    has_addresses: bool
    """Whether it has DW_AT_low_pc or DW_AT_ranges."""
    ends_with_sibling: bool
    """Whether its last attribute is a DW_AT_sibling of 4 bytes, as GCC writes it."""
    skips: list[tuple[int, int]]
    """For skipping an entry: pairs of a fixed byte count and the variable-size form after it."""
    trailing_size: int


@lru_cache(8192)
def _parse_abbreviation(encoded: bytes, encoding: UnitEncoding) -> Abbreviation:
    cursor, sizes = Cursor(encoded), get_fixed_sizes(encoding)
    tag, has_children = cursor.read_uleb(), bool(cursor.read_integer(1))
    attributes, skips, fixed_size = [], [], 0
    while cursor.position < len(encoded):
        name, form = cursor.read_uleb(), cursor.read_uleb()
        constant = cursor.read_sleb() if form == IMPLICIT_CONST else 0
        attributes.append((name, form, constant, 0 if form == DATA16 else sizes.get(form, 0)))
        if form in sizes:
            fixed_size += sizes[form]
        else:
            skips.append((fixed_size, form))
            fixed_size = 0
    has_addresses = any(attribute[0] in (LOW_PC, RANGES) for attribute in attributes)
    ends_with_sibling = bool(attributes) and attributes[-1][:2] == (_SIBLING, _REF4)
    return Abbreviation(
        tag, has_children, attributes, has_addresses, ends_with_sibling, skips, fixed_size
    )


class Abbreviations(dict[int, Abbreviation]):
    """A unit's abbreviations by code, each decoded on first use."""

    def __init__(self, section: bytes, offset: int, encoding: UnitEncoding) -> None:
        self._section, self._position, self._encoding = section, offset, encoding
        self._encoded: dict[int, bytes] = {}

    def __missing__(self, code: int) -> Abbreviation:
        while code not in self._encoded:
            if not (match := _ABBREVIATION.match(self._section, self._position)):
                raise FormatError(f"DWARF abbreviation {code} is missing")
            self._encoded[decode_uleb(match[1], 0)[0]] = match[2]
            self._position = match.end()
        self[code] = _parse_abbreviation(self._encoded[code], self._encoding)
        return self[code]
