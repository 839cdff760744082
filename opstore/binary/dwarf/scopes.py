"""The function and the inlined calls at each address, from a unit's tree of entries."""

from bisect import bisect_left
from typing import NamedTuple

from opstore.binary.cursor import decode_uleb
from opstore.binary.demangle import demangle_name
from opstore.binary.dwarf.forms import (
    CONSTANT_FORMS,
    EXPRLOC,
    SDATA,
    ULEB_FORMS,
    check_form,
    read_form,
)
from opstore.binary.dwarf.units import NAME, Entry, Unit
from opstore.model.addresses import LinkAddress

_INLINED_SUBROUTINE, _SUBPROGRAM = 0x1D, 0x2E
_ABSTRACT_ORIGIN, _SPECIFICATION, _CALL_FILE, _CALL_LINE = 0x31, 0x47, 0x58, 0x59
_LINKAGE_NAME, _MIPS_LINKAGE_NAME = 0x6E, 0x2007
_DECL_LINE, _GNU_DISCRIMINATOR = 0x3B, 0x2136
_MAX_REFERENCES = 16
# Array, class, enumeration, structure, subroutine and union types, functions, and call sites.
_SKIPPABLE_TAGS = frozenset(
    {0x01, 0x02, 0x04, 0x13, 0x15, 0x17, _INLINED_SUBROUTINE, _SUBPROGRAM, 0x48, 0x4109}
)


class Scope(NamedTuple):
    """One inlined call, or with no `parent` the out-of-line function."""

    name: str
    linkage_name: str
    start_line: int
    call_file: int
    call_line: int
    call_discriminator: int
    parent: Scope | None


def find_scopes(unit: Unit, addresses: list[LinkAddress]) -> list[Scope | None]:
    """Return the innermost scope at each of some ascending addresses."""
    scopes, has_skipped = _walk_entries(unit, addresses, _SKIPPABLE_TAGS)
    if has_skipped and None in scopes:
        # A nested function, or a method of a local class, is beneath an entry that does not cover it.
        indexes = [index for index, scope in enumerate(scopes) if not scope]
        nested_scopes, _ = _walk_entries(unit, [addresses[index] for index in indexes], frozenset())
        for index, scope in zip(indexes, nested_scopes, strict=True):
            scopes[index] = scope
    return scopes


def _walk_entries(
    unit: Unit, addresses: list[LinkAddress], skippable_tags: frozenset[int]
) -> tuple[list[Scope | None], bool]:
    """Return the innermost scopes, and whether the children of any entry were skipped.

    They are if it has one of `skippable_tags` and a DW_AT_sibling, and covers none of `addresses`.
    """
    has_skipped = False
    innermost: list[Scope | None] = [None] * len(addresses)
    declarations: dict[tuple[int, object], tuple[str, str, int]] = {}
    cursor = unit.file.create_cursor("info", unit.first_entry)
    data, position, end = cursor.data, unit.first_entry, unit.end
    abbreviations, sizes = unit.abbreviations, unit.sizes
    # For each open entry: whether it covers any of `addresses`, and its enclosing scope.
    stack: list[tuple[bool, Scope | None]] = []
    covers_addresses, scope = False, None
    while position < end:
        code = data[position]
        position += 1
        if code == 0:
            covers_addresses, scope = stack.pop() if stack else (False, None)
            continue
        if code > 127:
            code, position = decode_uleb(data, position - 1)
        abbreviation = abbreviations[code]
        tag, has_children, _, has_addresses, ends_with_sibling, skips, trailing_size = abbreviation
        is_call = tag == _INLINED_SUBROUTINE and covers_addresses
        spans, parent_state = [], (covers_addresses, scope)
        if is_call or (tag == _SUBPROGRAM and has_addresses):
            cursor.position = position
            entry = unit.read_attributes(cursor, abbreviation)
            position = cursor.position
            spans = [
                (first, last)
                for low, high in unit.read_ranges(entry)
                if (first := bisect_left(addresses, low)) < (last := bisect_left(addresses, high))
            ]
            inner_scope = None
            if spans:
                abstract_origin = entry.get(_ABSTRACT_ORIGIN, (0, position))
                if abstract_origin not in declarations:
                    declarations[abstract_origin] = _resolve_declaration(unit, entry)
                inner_scope = Scope(
                    *declarations[abstract_origin],
                    _get_constant(entry, _CALL_FILE, "DW_AT_call_file", -1),
                    _get_constant(entry, _CALL_LINE, "DW_AT_call_line"),
                    _get_constant(entry, _GNU_DISCRIMINATOR, "DW_AT_GNU_discriminator"),
                    scope if is_call else None,
                )
            for first, last in spans:
                innermost[first:last] = [inner_scope] * (last - first)
            if has_children:
                covers_addresses, scope = bool(spans), inner_scope
        else:
            for fixed_size, form in skips:
                position += fixed_size
                if (byte := data[position]) < 128 and (form == EXPRLOC or form in ULEB_FORMS):
                    position += 1 + byte if form == EXPRLOC else 1
                else:
                    cursor.position = position
                    read_form(cursor, form, sizes)
                    position = cursor.position
            position += trailing_size
        if not has_children:
            continue
        if ends_with_sibling and not spans and tag in skippable_tags:
            sibling = unit.offset + int.from_bytes(data[position - 4 : position], cursor.order)
            if position < sibling <= end:
                position, has_skipped, (covers_addresses, scope) = sibling, True, parent_state
                continue
        stack.append(parent_state)
    return innermost, has_skipped


def _get_constant(entry: Entry, attribute: int, attribute_name: str, default: int = 0) -> int:
    return int(check_form(attribute_name, CONSTANT_FORMS, *entry.get(attribute, (SDATA, default))))


def _resolve_declaration(unit: Unit, entry: Entry) -> tuple[str, str, int]:
    """Follow `entry` to its declaration. Return the display name, linkage name and start line."""
    plain_name, linkage_name, start_line = "", "", 0
    for _ in range(_MAX_REFERENCES):
        start_line = start_line or _get_constant(entry, _DECL_LINE, "DW_AT_decl_line")
        if attribute := entry.get(_LINKAGE_NAME) or entry.get(_MIPS_LINKAGE_NAME):
            linkage_name = linkage_name or unit.resolve_string(*attribute)
        if linkage_name and start_line:
            break
        plain_name = plain_name or (unit.resolve_string(*entry[NAME]) if NAME in entry else "")
        reference = entry.get(_ABSTRACT_ORIGIN) or entry.get(_SPECIFICATION)
        if not reference or not (target := unit.resolve_reference(*reference)):
            break
        unit, entry = target[0], target[0].read_entry(target[1])
    name = demangle_name(linkage_name) or plain_name or "[inlined]"
    return name, linkage_name or plain_name, start_line
