"""The unwind rules of generated code, from the unwinding records of its jitdump."""

from functools import lru_cache

from opstore.binary.address_arrays import FileOffsets
from opstore.binary.cfi import UNKNOWN_RULE, FrameRules, Interpreter, Rule
from opstore.binary.elf import MALFORMED
from opstore.binary.frame_index import FrameEntries
from opstore.binary.jitdump import Jitdump, UnwindingInfo
from opstore.model.addresses import LinkAddress

# Entries at link address 0 count as discarded, so the code is given another address.
_CODE_ADDRESS = 1 << 32


def find_jit_rules(dump: Jitdump, offsets: FileOffsets, pc_register: int) -> list[Rule | None]:
    """Return the rule at each offset in `dump`, or None where no FDE covers it."""
    rows = dump.find_rows(offsets).tolist()
    info_by_row = {row: dump.read_unwinding_info(row) for row in set(rows) if row >= 0}
    rules: list[Rule | None] = []
    for row, offset in zip(rows, offsets.tolist(), strict=True):
        if info := info_by_row.get(row):
            address = LinkAddress(_CODE_ADDRESS + offset - int(dump.loads["offset"][row]))
            rules.append(_find_rule(info, dump.order, address, pc_register))
        else:
            rules.append(None)
    return rules


@lru_cache(1024)  # All of CPython's trampolines have the same record.
def _find_rule(
    info: UnwindingInfo, order: str, address: LinkAddress, pc_register: int
) -> Rule | None:
    try:
        entries = FrameEntries(info.eh_frame, _CODE_ADDRESS + info.address, order, 64, True)
        entries.scan_entries()
        for row in ((entries.starts <= address) & (address < entries.ends)).nonzero()[0].tolist():
            fde = entries.read_fde(row)
            return FrameRules(Interpreter(fde.cie, pc_register), fde).find_row(address)[2]
    except MALFORMED:
        return UNKNOWN_RULE
    return None
