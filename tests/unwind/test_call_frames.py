"""Call frame rules, against readelf's reading of the same files."""

import re
from pathlib import Path

import numpy as np
import pytest

from opstore.binary.cfi import CFA, IN_REGISTER, UNDEFINED, FrameRules, Rule
from opstore.binary.elf import Elf
from opstore.unwind.section_rules import SectionRules
from opstore.user_cache import get_file_identity
from tests.support.programs import capture_output, compile_program
from tests.support.recorders import wait_until

_REGISTER_NAMES = ["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp"]
_REGISTER_NAMES += [*(f"r{n}" for n in range(8, 16)), "ra"]


def read_readelf_rows(path: Path) -> dict[int, dict[str, str]]:
    """readelf prints `u` both for undefined registers and for those that have no rule yet."""
    rows = {}
    text = capture_output("readelf", "--debug-dump=frames-interp,no-follow-links", path)
    for entry in re.sub(r"r\d+ \((\w+)\)", r"\1", text).split("\n\n"):
        title, *lines = entry.strip().splitlines() or [""]
        if " FDE " in title and lines:
            columns, end = lines[0].split()[1:], int(title.rsplit("..")[-1], 16)
            for address, *cells in map(str.split, lines[1:]):
                if int(address, 16) < end:
                    pairs = zip(columns, cells, strict=True)
                    rows[int(address, 16)] = {
                        column: cell for column, cell in pairs if cell not in ("u", "s")
                    }
    return rows


def format_as_readelf(rule: Rule, cfa_is_expression: bool) -> dict[str, str]:
    row = {"CFA": f"{_REGISTER_NAMES[rule.register]}{rule.offset:+}"}
    if cfa_is_expression and rule.register >= 0:
        row["CFA"] = "exp"
    for register, (base, offset) in rule.saved:
        if base == IN_REGISTER:
            row[_REGISTER_NAMES[register]] = _REGISTER_NAMES[offset]
        elif base != UNDEFINED:
            row[_REGISTER_NAMES[register]] = f"c{offset:+}" if base == CFA else "exp"
    return row


def assert_rules_match_readelf(path: Path, section: str, min_row_count: int) -> None:
    expected = read_readelf_rows(path)
    assert len(expected) > min_row_count
    # The second pass mixes cached rows with new ones, and the third has only cached rows.
    for addresses in ([*expected][::3], [*expected], [*expected]):
        with Elf.open(str(path)) as elf:
            section_rules = SectionRules(elf, section, 16)
        indexes = section_rules.find_rule_indexes(np.array(addresses, np.uint64))
        section_rules.save_rows()
        for address, index in zip(addresses, indexes, strict=True):
            row, rule = expected[address], section_rules.rules[index]
            assert format_as_readelf(rule, row["CFA"] == "exp") == row, hex(address)


@pytest.mark.parametrize("library", ["libc.so.6", "libstdc++.so.6"])
def test_system_library(library):
    path = Path(capture_output("g++", f"-print-file-name={library}").strip())
    assert_rules_match_readelf(path, ".eh_frame", 10_000)


@pytest.mark.parametrize("flags", [(), ("-gdwarf64", "-fno-dwarf2-cfi-asm")])
def test_debug_frame(flags, project):
    options = ("-O2", "-fomit-frame-pointer", "-fno-asynchronous-unwind-tables", "-fPIC")
    link_options = ("-shared", "-nostdlib", "-Wl,--no-ld-generated-unwind-info")
    path = compile_program("frames.c", project, *options, *link_options, *flags)
    assert_rules_match_readelf(path, ".debug_frame", 30)


def test_rebuilt_binary_does_not_get_cached_rows(project):
    for flag in ("-fomit-frame-pointer", "-fno-omit-frame-pointer"):
        path = compile_program("frames.c", project, "-O2", flag, "-fPIC", "-shared", "-nostdlib")
        wait_until(lambda path=path: get_file_identity(path.stat()))
        assert_rules_match_readelf(path, ".eh_frame", 30)


def test_cached_rows_are_not_decoded_again(monkeypatch):
    path = capture_output("g++", "-print-file-name=libc.so.6").strip()
    addresses = np.array([*read_readelf_rows(Path(path))][:500], np.uint64)
    with Elf.open(path) as elf:
        first = SectionRules(elf, ".eh_frame", 16)
        expected = [first.rules[index] for index in first.find_rule_indexes(addresses)]
        first.save_rows()
        monkeypatch.delattr(FrameRules, "find_row")
        second = SectionRules(elf, ".eh_frame", 16)
    assert [second.rules[index] for index in second.find_rule_indexes(addresses)] == expected
