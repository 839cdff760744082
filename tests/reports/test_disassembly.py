"""Instructions, branch targets and loops, against objdump."""

import re
from pathlib import Path

import pytest

from tests.support.commands import read_rows, run_checked, sum_by_key
from tests.support.linked import build_recording_at, list_function_ranges, run_objdump
from tests.support.machine import skip_or_fail
from tests.support.programs import SOURCES, capture_output

TARGETS = [
    "x86_64-linux-gnu",
    "x86_64-linux-gnu -march=sapphirerapids -mprefer-vector-width=512 -fcf-protection",
    "i386-linux-gnu -march=pentium4",
    "aarch64-linux-gnu -mno-outline-atomics",
    "aarch64-linux-gnu -march=armv8.5-a+sve -mbranch-protection=standard",
    "armv7a-linux-gnueabihf -marm",
    "armv7a-linux-gnueabihf -mthumb",
    "riscv64-linux-gnu -mno-relax",
    "riscv64-linux-gnu -mno-relax -march=rv64gcv_zba_zbb",
    "riscv32-linux-gnu -mno-relax -march=rv32gc",
    "powerpc-linux-gnu",
    "powerpc64le-linux-gnu",
    "powerpc64le-linux-gnu -mcpu=power10",
    "s390x-linux-gnu -march=z13",
]
_DIRECT_BRANCH = re.compile(r"[^#@/;]*[\s,]([0-9a-f]+) <([\w.]+(?:\+0x\w+)?)>")


def build_binary(target: str, source: Path) -> Path:
    options = ["-O2", "-fno-pic", "-c", source, "-o", "app.o"]
    capture_output("clang", "-target", *target.split(), *options)
    linker = "ld.mold" if target.startswith("s390x") else "ld.lld"
    capture_output(linker, "--build-id=sha1", "app.o", "-o", "app")
    return Path("app").resolve()


def assemble_binary(code: str) -> Path:
    lines = [".globl _start", ".type _start, @function", "_start:", code, ".size _start, .-_start"]
    Path("app.s").write_text("\n".join([*lines, ""]))
    return build_binary("x86_64-linux-gnu", Path("app.s"))


def read_instruction_rows(binary: Path, ranges: list[range]) -> dict[int, dict]:
    run_checked(
        "opstore",
        "import",
        build_recording_at(binary, [code_range.start for code_range in ranges]).write(),
    )
    rows = read_rows("opannotate", "-a", "--top", len(ranges))
    assert sum_by_key(rows, "symbol") == sum_by_key(read_rows("opannotate"), "symbol")
    return {int(row["address"], 16): row for row in rows}


def list_code_ranges(binary: Path, target: str) -> list[range]:
    is_thumb = "-mthumb" in target
    return [
        range(
            code_range.start & ~int(is_thumb), (code_range.start & ~int(is_thumb)) + len(code_range)
        )
        for code_range in list_function_ranges(binary).values()
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_instructions_targets_and_loops_are_those_of_objdump(target):
    binary = build_binary(target, SOURCES / "mixed.c")
    ranges = list_code_ranges(binary, target)
    actual = read_instruction_rows(binary, ranges)
    expected = {
        address: text
        for address, text in run_objdump(binary).items()
        if any(address in code_range for code_range in ranges)
    }
    assert {
        address: actual.get(address, {}).get("instruction") or expected[address]
        for address in {*actual} ^ {*expected}
    } == {}

    branches = {
        address: match
        for address, text in expected.items()
        if (match := _DIRECT_BRANCH.match(text))
        and any(int(match[1], 16) in code_range for code_range in ranges)
        and not text.startswith(("adr", "pla"))
    }
    assert len(branches) > 8
    for address, match in branches.items():
        # For RISC-V, objdump counts from the assembler's local labels.
        label = "" if match[2].startswith(".L") else f"{match[2]}>"
        assert f"{match[1]} <{label}" in actual[address]["instruction"], expected[address]

    in_loop = [row["instruction"] for row in actual.values() if row["loop"]]
    assert sum("<leaf" in text for text in in_loop) == 1
    assert not {"leaf", "straight"} & {row["symbol"] for row in actual.values() if row["loop"]}


def test_the_c_librarys_vector_string_functions_are_split_as_by_objdump():
    archive = Path(capture_output("gcc", "-print-file-name=libc.a").strip())
    members = [
        name
        for name in capture_output("ar", "t", archive).split()
        if "evex" in name or "avx" in name
    ]
    if not members:
        skip_or_fail("the C library has no AVX-512 functions")
    capture_output("ar", "x", archive, *members)
    options = ["--build-id=sha1", "--unresolved-symbols=ignore-all", "--noinhibit-exec"]
    capture_output("ld.lld", *options, *members, "-o", "app")
    binary = Path("app").resolve()
    ranges = list(set(list_function_ranges(binary).values()))
    function_addresses = {address for code_range in ranges for address in code_range}
    expected = {
        address: text
        for address, text in run_objdump(binary).items()
        if address in function_addresses
    }
    assert sum("%zmm" in text for text in expected.values()) > 100
    actual = read_instruction_rows(binary, ranges)
    assert {
        address: expected.get(address) or actual[address]["instruction"]
        for address in {*actual} ^ {*expected}
    } == {}


def test_a_jump_back_to_a_shared_exit_is_no_loop():
    code = "1: dec %edi; jnz 1b; test %esi, %esi; js 3f; 2: ret; 3: neg %esi; jmp 2b"
    binary = assemble_binary(code)
    actual = read_instruction_rows(binary, list(list_function_ranges(binary).values()))
    assert [row["loop"] for row in actual.values()] == [True] * 2 + [False] * 5


def test_x86_instructions_newer_than_capstone_keep_their_bounds():
    code = """vaddph 64(%rax,%rbx,2), %zmm1, %zmm2; vcmpph $1, 0x1234(%rip), %zmm1, %k1
        {vex} vpdpbusd %fs:8(%rax), %ymm1, %ymm2; tileloadd (%rax,%rbx,1), %tmm1; tilerelease
        vpshldw $3, 0x12345(%rax), %zmm1, %zmm2; serialize; hreset $1; enqcmd 8(%rsp), %r9
        aesenc128kl 0x1000(,%rax,8), %xmm9; uiret; fstsw %ax; fstcw 2(%rsp); wait; ret"""
    binary = assemble_binary(code)
    assert sorted(
        read_instruction_rows(binary, list(list_function_ranges(binary).values()))
    ) == sorted(run_objdump(binary))
