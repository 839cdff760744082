"""Machine code as instructions, through capstone."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import capstone
import numpy as np

from opstore.binary.elf import Elf
from opstore.binary.symtab import Symtab

_BRANCHES = {
    "x86": r"(?:notrack |bnd )?(?:j|call|loop)",
    "arm": r"b(?:l|lx|\.\w\w|eq|ne|[cv][sc]|hs|lo|mi|pl|hi|ls|[gl][et])?(?:\.w)?$|[ct]bn?z",
    "riscv": r"(?:c\.)?(?:b(?:eq|ne|lt|ge|le|gt)|j$|jal$)",
    "ppc": r"b(?!perm|cd|r[dhw])",
    "s390": r"j|br(?:as|c|x)|c\w*j",
}
# Instructions after which the next one does not run: returns, and unconditional jumps.
_ENDS = {
    "x86": r"(?:notrack |bnd |repz )?(?:(?P<jump>jmp)|ret|ud2|hlt)",
    "arm": r"(?P<jump>(?:b|b\.w|br|tb[bh]) |bx +r)|ret|bx +lr|pop(?:\.w)? .*pc|udf|brk",
    "riscv": r"ret|c\.jr +ra|(?P<jump>(?:c\.)?jr? )",
    "ppc": r"blr$|(?P<jump>b |bctr$)",
    "s390": r"br +%r14|(?P<jump>(?:j|jg|br) )",
}
_FAMILIES = {
    **{"EM_X86_64": "x86", "EM_386": "x86", "EM_ARM": "arm", "EM_AARCH64": "arm"},
    **{"EM_RISCV": "riscv", "EM_PPC": "ppc", "EM_PPC64": "ppc", "EM_S390": "s390"},
}
_CALLS = ("call", "bnd call", "jal", "c.jal", "bras")
_TARGET = re.compile(r"(?:^|, )#?(-?(?:0x[0-9a-f]+|\d))$")
_DISPLACEMENT = re.compile(r" (-?(?:0x[0-9a-f]+|\d))")
# Legacy prefixes and REX, then EVEX, either VEX, or an escape to another map of opcodes.
_X86_PREFIXES = re.compile(
    rb"(?s)[\x64-\x67\xf0\xf2\xf3]{0,4}[\x40-\x4f]?(\x62...|\xc4..|\xc5.|\x0f[\x38\x3a]?)"
)
_OPCODE_MAPS = {b"\x0f\x38": 2, b"\x0f\x3a": 3}
_WITH_IMMEDIATE = (0x70, 0x71, 0x72, 0x73, 0xC2, 0xC4, 0xC5, 0xC6)


class Instruction(NamedTuple):
    """One decoded instruction and its effect on control flow."""

    address: int
    text: str
    target: int | None = None
    is_call: bool = False
    falls_through: bool = True
    is_computed_jump: bool = False


def can_disassemble(elf: Elf) -> bool:
    """Return whether the architecture of `elf` is supported."""
    return elf.machine in _FAMILIES


def _create_engine(elf: Elf, thumb: bool, intel: bool) -> capstone.Cs:
    word_mode = capstone.CS_MODE_64 if elf.bits == 64 else capstone.CS_MODE_32
    order = capstone.CS_MODE_BIG_ENDIAN if elf.order == ">" else 0
    family = _FAMILIES[elf.machine]
    if family == "x86":
        engine = capstone.Cs(
            capstone.CS_ARCH_X86,
            capstone.CS_MODE_32 if elf.machine == "EM_386" else capstone.CS_MODE_64,
        )
        engine.syntax = capstone.CS_OPT_SYNTAX_INTEL if intel else capstone.CS_OPT_SYNTAX_ATT
        return engine
    if elf.machine == "EM_AARCH64":
        return capstone.Cs(capstone.CS_ARCH_ARM64, 0)
    if family == "arm":
        return capstone.Cs(
            capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB if thumb else capstone.CS_MODE_ARM
        )
    if family == "riscv":
        width = capstone.CS_MODE_RISCV64 if elf.bits == 64 else capstone.CS_MODE_RISCV32
        return capstone.Cs(capstone.CS_ARCH_RISCV, width | capstone.CS_MODE_RISCVC)
    if family == "ppc":
        return capstone.Cs(capstone.CS_ARCH_PPC, word_mode | order)
    return capstone.Cs(capstone.CS_ARCH_SYSZ, capstone.CS_MODE_BIG_ENDIAN)


def disassemble(
    elf: Elf, debug: Elf | None, start: int, size: int, intel: bool = False
) -> list[Instruction]:
    """Return the instructions in the `size` bytes at the link address `start`."""
    code = elf.read_at_address(start, size) if size else b""
    regions = (
        _split_arm_regions(debug or elf, start, start + len(code))
        if elf.machine == "EM_ARM"
        else [(start, "")]
    )
    ends = [address for address, _ in regions[1:]] + [start + len(code)]
    decoded = [
        instruction
        for (begin, mode), end in zip(regions, ends, strict=True)
        for instruction in _decode_region(
            elf, code[begin - start : end - start], begin, mode, intel
        )
    ]
    # To assemblers and objdump, `wait; fnstsw` is the one instruction `fstsw`, and so on.
    for index in reversed(
        [index for index, instruction in enumerate(decoded[:-1]) if instruction.text == "wait"]
    ):
        if (text := decoded[index + 1].text).startswith("fn"):
            decoded[index : index + 2] = [Instruction(decoded[index].address, f"f{text[2:]}")]
    return decoded


def _decode_region(
    elf: Elf, code: bytes, start: int, mode: str, intel: bool
) -> Iterator[Instruction]:
    family, engine = _FAMILIES[elf.machine], _create_engine(elf, mode == "t", intel)
    is_branch, match_terminator = (
        re.compile(_BRANCHES[family]).match,
        re.compile(_ENDS[family]).match,
    )
    position, upper = 0, 0
    while position < len(code):
        decoded = engine.disasm_lite(code[position:], start + position) if mode != "d" else ()
        for address, size, mnemonic, operands in decoded:
            text, target = f"{mnemonic:<7} {operands}".rstrip(), None
            if is_branch(mnemonic) and (match := _TARGET.search(operands)):
                target = (int(match[1], 0) + address * (family == "riscv")) % 2**64
                text = f"{mnemonic:<7} {operands[: match.start(1)].rstrip('#')}{target:x}"
            if family == "riscv":
                target = _compute_far_target(upper, text) if target is None else target
                upper = _compute_upper_address(address, operands) if mnemonic == "auipc" else 0
            is_call = mnemonic.startswith(_CALLS) or mnemonic in ("bl", "blx")
            terminator = match_terminator(text)
            is_computed = bool(terminator and terminator["jump"]) and target is None
            yield Instruction(address, text, target, is_call, not terminator, is_computed)
            position += size
        if position < len(code):
            size = _measure_instruction(family, mode, elf.order, code[position : position + 15])
            unknown = code[position : position + size]
            yield Instruction(start + position, f"{'.byte':<7} {unknown.hex(' ')}")
            position += len(unknown)


def _compute_upper_address(address: int, operands: str) -> int:
    pages = int(operands.rpartition(" ")[2], 0)
    return address + ((pages ^ 0x80000) - 0x80000 << 12)


def _compute_far_target(upper: int, text: str) -> int | None:
    """RISC-V calls with two instructions: auipc for the upper bits, then jalr for the lower."""
    if not upper or not text.startswith(("jalr", "jr")):
        return None
    lower = _DISPLACEMENT.search(text)
    return (upper + (int(lower[1], 0) if lower else 0)) % 2**64


def _measure_instruction(family: str, mode: str, order: str, code: bytes) -> int:
    """Return the length of an instruction that capstone cannot decode, to resynchronize."""
    code = code.ljust(15, b"\0")
    if family == "x86":
        return _measure_x86_instruction(code)
    if family == "riscv":
        return 4 if code[0] & 3 == 3 else 2
    if family == "ppc":  # Opcode 1 is the prefix of a POWER10 instruction.
        return 8 if code[3 * (order == "<")] >> 2 == 1 else 4
    if family == "s390":
        return (2, 4, 4, 6)[code[0] >> 6]
    return 2 if mode == "t" and code[1] < 0xE8 else 4


def _measure_x86_instruction(code: bytes) -> int:
    """Newer instructions are regular: prefixes, opcode, ModRM, address, and perhaps a byte."""
    if not (match := _X86_PREFIXES.match(code)):
        return 1
    prefix, escape = match.end(), match[1]
    opcode_map = _OPCODE_MAPS.get(escape, 1) if len(escape) < 3 else escape[1] & 7
    mod, register = code[prefix + 1] >> 6, code[prefix + 1] & 7
    has_sib = mod != 3 and register == 4
    base = code[prefix + 2] & 7 if has_sib else register
    displacement = 1 if mod == 1 else 4 * (mod == 2 or (mod == 0 and base == 5))
    has_immediate = opcode_map == 3 or (opcode_map == 1 and code[prefix] in _WITH_IMMEDIATE)
    return prefix + 2 + has_sib + displacement + has_immediate


def _split_arm_regions(elf: Elf, start: int, end: int) -> list[tuple[int, str]]:
    """Split a function at its mapping symbols: a for ARM code, t for Thumb, d for data."""
    table = Symtab(elf, elf.find_section(".symtab") or elf.find_section(".dynsym"))
    values = table.entries["value"]
    rows = np.flatnonzero((values >= start) & (values < end))
    pairs = zip(values[rows].tolist(), table.read_names(rows), strict=True)
    mapping_symbols = sorted(
        (value, name[1]) for value, name in pairs if name[:2] in ("$a", "$t", "$d")
    )
    default_mode = "t" if (values == start + 1).any() else "a"
    first_inner_index = bisect_right(mapping_symbols, (start, "z"))
    return [
        (start, mapping_symbols[first_inner_index - 1][1] if first_inner_index else default_mode),
        *mapping_symbols[first_inner_index:],
    ]
