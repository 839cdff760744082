"""Links to the supplementary file into which dwz moves the DWARF that several files share."""

import os
from typing import NamedTuple

from opstore.binary.cursor import Cursor
from opstore.binary.elf import Elf, is_same_build_id


class SupplementLink(NamedTuple):
    path: str
    checksum: str
    """In hex: the file's build-id (GNU), or the checksum in its own .debug_sup (DWARF 5)."""
    is_dwarf_5: bool

    def explain_mismatch(self, candidate: Elf) -> str:
        """Return "" if `candidate` is the linked file, and otherwise why it is not."""
        if not self.is_dwarf_5:
            is_match = is_same_build_id(self.checksum, candidate.build_id)
            return (
                "" if is_match else f"its build-id is {candidate.build_id!r}, not {self.checksum!r}"
            )
        is_supplementary, _, checksum = _parse_debug_sup(candidate)
        if not is_supplementary:
            return "it has no .debug_sup that marks it as supplementary"
        return (
            ""
            if checksum == self.checksum
            else f"its checksum is {checksum!r}, not {self.checksum!r}"
        )


def read_supplement_link(debug: Elf) -> SupplementLink | None:
    """Return the link in the .gnu_debugaltlink or .debug_sup section of `debug`, if it has one."""
    path, _, build_id = debug.read_section(".gnu_debugaltlink").partition(b"\0")
    if build_id:
        return SupplementLink(os.fsdecode(path), build_id.hex(), is_dwarf_5=False)
    is_supplementary, file_name, checksum = _parse_debug_sup(debug)
    if file_name and not is_supplementary:
        return SupplementLink(file_name, checksum, is_dwarf_5=True)
    return None


def _parse_debug_sup(elf: Elf) -> tuple[bool, str, str]:
    """Return is_supplementary, sup_filename and sup_checksum, which follow a 2-byte version."""
    if not (section := elf.read_section(".debug_sup")):
        return False, "", ""
    cursor = Cursor(section, 2)
    is_supplementary, file_name = bool(cursor.read_integer(1)), cursor.read_string()
    return is_supplementary, file_name, cursor.read_bytes(cursor.read_uleb()).hex()
