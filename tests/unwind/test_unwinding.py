"""Stacks from built registers and memory, in code whose frames are written in assembly."""

import random
import struct
from pathlib import Path

import pytest

from opstore.binary.elf import Elf
from opstore.store.snapshot import Snapshot
from tests.support.binaries import split_debug_file
from tests.support.children import assert_no_faults, scale_iterations
from tests.support.commands import run_checked
from tests.support.machine import require_program
from tests.support.perfdata import KERNEL_TEXT
from tests.support.programs import capture_output
from tests.support.unwound import (
    LOAD_BIAS,
    STACK_ADDRESS,
    UnwindRecording,
    read_perf_stacks,
    read_stacks,
)
from tests.test_fuzz import list_section_spans, mutate_bytes

FILLER = 0x5EC2E7_5EC2E7
# Each function is 32 bytes of padding, under these rules. None means that it has no entry.
X86 = {
    "start": "undefined rip",
    "leaf": "",
    "middle": "def_cfa_offset 32; offset rbx, -16",
    "framed": "def_cfa rbp, 16; offset rbp, -16",
    "by_rbx": "def_cfa rbx, 8",
    "popped": "offset rbx, -16",
    "in_register": "def_cfa_offset 0; register rip, rdi",
    # The CFA is the word at rbp - 8, and rbp is saved where it points.
    "realigned": "escape 0x0f, 3, 0x76, 0x78, 0x06; escape 0x10, 6, 2, 0x76, 0",
    "trampoline": "signal_frame; escape 0x0f, 3, 0x77, 8, 0x06; escape 0x10, 16, 2, 0x77, 0",
    "computed": "escape 0x16, 16, 2, 0x77, 0",
    "unsaved": "same_value rip",
    "strange": "escape 0x3f",
    "bare": None,
}
ARM = {
    "start": "undefined x30",
    "leaf": "",
    "middle": "def_cfa_offset 32; offset x29, -32; offset x30, -24",
    "signed": "negate_ra_state; def_cfa x29, 16; offset x29, -16; offset x30, -8",
    "recordless": "def_cfa_offset 16; offset x30, -16",
    "bare": None,
}


def assemble_binary(
    frames: dict, *flags: str, arch: str = "x86_64", section: str = ".eh_frame"
) -> Path:
    lines = [f".cfi_sections {section}", ".text"]
    for name, rules in frames.items():
        directives = [f".cfi_{rule.strip()}" for rule in (rules or "").split(";") if rule]
        body = [".skip 32"]
        if rules is not None:
            body = [".cfi_startproc", *directives, *body, ".cfi_endproc"]
        lines += [f".type {name}, %function", f"{name}:", *body, f".size {name}, 32"]
    Path("app.s").write_text("\n".join([*lines, ""]))
    require_program("ld.lld")
    options = (f"--target={arch}-linux-gnu", "-fuse-ld=lld", "-nostdlib", "-shared")
    capture_output("clang", *options, "-Wl,--build-id=sha1", *flags, "app.s", "-o", "app")
    return Path("app").absolute()


def format_only_stack(recording: UnwindRecording) -> str:
    """Return the only stack, leaf first, with an ellipsis if it is truncated."""
    [stack] = read_stacks(recording.write())
    return " ".join(stack.names + ["..."] * stack.is_truncated)


def add_sample(recording: UnwindRecording, memory: list, registers: dict) -> None:
    """A name stands for an address inside that function, and `(name, n)` for its start plus n."""

    def resolve_word(word: object) -> int:
        word = (word, 8) if isinstance(word, str) else word
        return recording.function_addresses[word[0]] + word[1] if isinstance(word, tuple) else word

    recording.add_stack_dump_sample(
        [*map(resolve_word, memory)],
        **{name: resolve_word(word) for name, word in registers.items()},
    )


PLAIN = ["middle", FILLER, FILLER, FILLER, "start"]
X86_CASES = {
    "plain": (PLAIN, {"pc": "leaf"}, "leaf middle start"),
    "call at the very end": ([("middle", 32), *PLAIN[1:]], {"pc": "leaf"}, "leaf middle start"),
    "runs out": (PLAIN[:4], {"pc": "leaf"}, "leaf middle ..."),
    "stale beyond the copy": (PLAIN, {"pc": "leaf", "filled": 32}, "leaf middle ..."),
    "no memory": ([], {"pc": "leaf"}, "leaf ..."),
    "32-bit process": (PLAIN, {"pc": "leaf", "abi": 1}, "leaf ..."),
    "unmapped return": ([FILLER, "start"], {"pc": "leaf"}, "leaf ..."),
    "null return": ([0, "start"], {"pc": "leaf"}, "leaf"),
    "restored register": (
        [FILLER, FILLER, STACK_ADDRESS + 40, "by_rbx", FILLER, "start"],
        {"pc": "middle", "bx": FILLER},
        "middle by_rbx start",
    ),
    "epilogue": (
        ["by_rbx", FILLER, "start"],
        {"pc": "popped", "bx": STACK_ADDRESS + 16},
        "popped by_rbx start",
    ),
    "return in a register": (
        ["start"],
        {"pc": "in_register", "di": "leaf"},
        "in_register leaf start",
    ),
    "realignment": (
        [STACK_ADDRESS + 40, STACK_ADDRESS + 48, FILLER, FILLER, "framed", FILLER, 0, "start"],
        {"pc": "realigned", "bp": STACK_ADDRESS + 8},
        "realigned framed start",
    ),
    "signal at a first instruction": (
        ["trampoline", ("leaf", 0), STACK_ADDRESS + 32, FILLER, "start"],
        {"pc": "leaf"},
        "leaf trampoline leaf start",
    ),
    "handler on its own stack": (
        ["trampoline", "middle", STACK_ADDRESS - 4096, "start"],
        {"pc": "leaf"},
        "leaf trampoline middle ...",
    ),
    "frame pointer": (
        [FILLER, FILLER, *PLAIN],
        {"pc": "bare", "bp": STACK_ADDRESS + 8},
        "bare middle start",
    ),
    "null frame pointer": (["bare"], {"pc": "leaf"}, "leaf bare"),
    "frame pointer below the stack": (PLAIN, {"pc": "bare", "bp": STACK_ADDRESS - 8}, "bare ..."),
    "unaligned frame pointer": ([0, *PLAIN], {"pc": "bare", "bp": STACK_ADDRESS + 1}, "bare ..."),
    "computed return": (PLAIN, {"pc": "computed"}, "computed ..."),
    "unsaved return": (["unsaved", *PLAIN], {"pc": "leaf"}, "leaf unsaved ..."),
    "unknown instruction": ([0, *PLAIN], {"pc": "strange", "bp": STACK_ADDRESS}, "strange ..."),
}
SIGNATURE = 0x6B << 48
ARM_CASES = {
    "link register": ([0, "start"], {"pc": "leaf", "x30": "middle"}, "leaf middle start"),
    "runs out": ([0], {"pc": "leaf", "x30": "middle"}, "leaf middle ..."),
    "stale link register": ([0, "leaf", 0, 0], {"pc": "middle", "x30": "start"}, "middle leaf ..."),
    "pointer authentication": (
        [FILLER, FILLER, 0, ("middle", 8 + SIGNATURE), 0, "start"],
        {"pc": "signed", "x29": STACK_ADDRESS + 16},
        "signed middle start",
    ),
    "frame record beneath locals": (
        [STACK_ADDRESS + 32, "middle", FILLER, "leaf", 0, "start"],
        {"pc": "bare", "x29": STACK_ADDRESS},
        "bare middle start",
    ),
    "no record to go on from": (
        [STACK_ADDRESS + 32, "recordless", "middle", FILLER, 0, "start"],
        {"pc": "bare", "x29": STACK_ADDRESS},
        "bare recordless ...",
    ),
}


@pytest.mark.parametrize(
    ("arch", "frames", "cases"), [("x86_64", X86, X86_CASES), ("aarch64", ARM, ARM_CASES)]
)
def test_built_stacks_alone_and_in_one_batch(arch, frames, cases):
    binary = assemble_binary(frames, arch=arch)
    actual, batch = {}, UnwindRecording(binary, arch)
    start = batch.records.copy()
    for memory, registers, _ in cases.values():
        add_sample(batch, memory, registers)
    batch_stacks = read_stacks(batch.write())
    for name, sample in zip(cases, batch.records[len(start) :], strict=True):
        batch.records = [*start, sample]
        actual[name] = format_only_stack(batch)
    assert actual == {name: case[2] for name, case in cases.items()}
    texts = [
        " ".join(stack.names + ["..."] * stack.is_truncated) for stack in batch_stacks.elements()
    ]
    assert sorted(texts) == sorted(actual.values())


def build_plain_recording(binary: Path) -> UnwindRecording:
    recording = UnwindRecording(binary)
    add_sample(recording, PLAIN, {"pc": "leaf"})
    return recording


BASIC_FRAMES = {name: X86[name] for name in ("start", "leaf", "middle")}


def test_without_a_search_table():
    binary = assemble_binary(BASIC_FRAMES, "-Wl,--no-eh-frame-hdr")
    assert "GNU_EH_FRAME" not in capture_output("readelf", "-lW", binary)
    assert format_only_stack(build_plain_recording(binary)) == "leaf middle start"


@pytest.mark.parametrize("location", ["binary", "compressed", "debug file"])
def test_debug_frame(location, project):
    binary = assemble_binary(
        BASIC_FRAMES, "-g", *["-gz"] * (location == "compressed"), section=".debug_frame"
    )
    recording = build_plain_recording(binary)
    if location == "debug file":
        debug = split_debug_file(binary, project / "app.debug")
        capture_output("objcopy", f"--add-gnu-debuglink={debug}", binary)
        assert ".debug_frame" not in capture_output("readelf", "-SW", binary)
    assert format_only_stack(recording) == "leaf middle start"


@pytest.mark.parametrize("change", ["removed", "rebuilt"])
def test_stack_is_truncated_at_a_missing_binary(change):
    binary = assemble_binary(BASIC_FRAMES)
    recording = UnwindRecording(binary)
    add_sample(recording, ["middle", *PLAIN], {"pc": "leaf", "bp": STACK_ADDRESS})
    binary.unlink() if change == "removed" else assemble_binary(X86)
    [stack] = read_stacks(recording.write())
    assert ([frame.image for frame in stack.frames], stack.is_truncated) == ([str(binary)], True)


def test_anonymous_code_is_unwound_by_frame_pointer():
    recording = UnwindRecording(assemble_binary(BASIC_FRAMES))
    recording.add_mmap(10, 0x5000, 0x1000, "//anon")
    add_sample(recording, [0, *PLAIN], {"pc": 0x5010, "bp": STACK_ADDRESS})
    [stack] = read_stacks(recording.write())
    assert (stack.frames[0].image, stack.names[1:]) == ("[anon]", ["middle", "start"])


@pytest.mark.parametrize(
    ("position", "memory"), [(0, []), (10, []), (11, [FILLER]), (15, [FILLER])]
)
def test_plt_entry_before_and_after_its_push(position, memory, project):
    Path("app.s").write_text(
        ".type start, @function\nstart: .cfi_startproc\n.cfi_undefined rip\n"
        "call elsewhere@plt\n.skip 27\n.cfi_endproc\n.size start, 32\n"
    )
    capture_output("gcc", "-shared", "-nostdlib", "-Wl,--build-id,-z,lazy", "app.s", "-o", "app")
    recording, entry = (
        UnwindRecording(project / "app"),
        Elf.open("app").find_section(".plt").address + 16,
    )
    add_sample(recording, [*memory, "start", FILLER], {"pc": LOAD_BIAS + entry + position})
    assert format_only_stack(recording) == "elsewhere@plt start"


def test_kernel_chain_is_joined_and_a_kernel_thread_is_complete():
    recording, kernel = (
        UnwindRecording(assemble_binary(BASIC_FRAMES)),
        [KERNEL_TEXT + 0x10, KERNEL_TEXT + 0x21],
    )
    recording.add_stack_dump_sample(
        [recording.function_addresses["start"] + 8], kernel, pc=recording.function_addresses["leaf"]
    )
    recording.add_stack_dump_sample([], kernel, abi=0)
    actual = {
        (*(frame.offset for frame in stack.frames[:2]), *stack.names[2:], stack.is_truncated)
        for stack in read_stacks(recording.write())
    }
    assert actual == {(0x10, 0x20, "leaf", "start", False), (0x10, 0x20, False)}


def test_snapshot_does_not_depend_on_other_stack_data(store):
    binary, parts = assemble_binary(BASIC_FRAMES), []
    for name, secret in (("a", FILLER), ("b", 0x1234_5678_9ABC)):
        recording = UnwindRecording(binary)
        add_sample(
            recording, ["middle", *[secret] * 3, "start", secret], {"pc": "leaf", "ax": secret}
        )
        run_checked("opstore", "import", recording.write(), "--name", name)
        run_checked("opstore", "freeze", name)
        assert struct.pack("<Q", secret) not in (store / f"{name}.opsnap").read_bytes()
        [segment] = Snapshot(name, str(store / f"{name}.opsnap")).open_segments()
        parts.append(
            {
                part: segment.read(part)
                for part in segment.parts
                if part not in ("catalog", "time_axis")
            }
        )
    assert parts[0] == parts[1]


@pytest.mark.parametrize("kernel", [[], [KERNEL_TEXT + 0x10, KERNEL_TEXT + 0x21]])
def test_branch_records_give_perfs_callers(kernel):
    recording = UnwindRecording(assemble_binary(BASIC_FRAMES), lbr=True)
    leaf, middle, start = (
        recording.function_addresses[name] for name in ("leaf", "middle", "start")
    )
    recording.add_branch_sample(leaf + 4, [(middle + 9, leaf), (start + 5, middle)], kernel)
    [expected], [actual] = read_perf_stacks(recording.write()), read_stacks(Path("perf.data"))
    kernel_depth = len(kernel)
    assert (
        actual.names[kernel_depth:]
        == [frame.symbol for frame in expected[kernel_depth:]]
        == ["leaf", "middle", "start"]
    )
    assert actual.frames[kernel_depth + 1 :] == expected[kernel_depth + 1 :]
    # perf gives the start of the innermost function, and opstore the sampled address.
    assert (actual.frames[kernel_depth].offset, actual.is_truncated) == (
        expected[kernel_depth].offset + 4,
        False,
    )


@pytest.mark.parametrize(
    ("calls", "is_truncated"), [(0, False), (15, False), (16, True), (32, True)]
)
def test_full_branch_stack_is_truncated(calls, is_truncated):
    recording = UnwindRecording(assemble_binary(BASIC_FRAMES), lbr=True)
    leaf = recording.function_addresses["leaf"]
    recording.add_branch_sample(leaf, [(leaf + 9, leaf)] * calls)
    assert format_only_stack(recording).split() == ["leaf"] * (calls + 1) + ["..."] * is_truncated


@pytest.mark.parametrize("section", [".eh_frame", ".debug_frame"])
def test_damaged_unwind_data_loses_no_samples(section):
    binary = assemble_binary(X86, section=section)
    data, spans = binary.read_bytes(), list_section_spans(Elf.open(str(binary)), section)
    recording = UnwindRecording(binary)
    for memory, registers, _ in X86_CASES.values():
        add_sample(recording, memory, registers)
    path = recording.write()

    def check_seed(seed: int) -> None:
        binary.write_bytes(mutate_bytes(data, seed, spans))
        assert read_stacks(path).total() == len(X86_CASES)

    assert_no_faults(check_seed, range(scale_iterations(60, 3000)))


@pytest.mark.parametrize(("arch", "frames"), [("x86_64", X86), ("aarch64", ARM)])
def test_random_registers_and_stacks_lose_no_samples(arch, frames):
    recording = UnwindRecording(assemble_binary(frames, arch=arch), arch)
    start = recording.records.copy()
    code = [address + step for address in recording.function_addresses.values() for step in (0, 8)]
    pointers = [STACK_ADDRESS + step for step in range(-16, 128, 4)]
    values = [*code, *code, *pointers, 0, 1, 2**63, 2**63 - 1, 2**64 - 1, 2**64 - 8]

    def check_seed(seed: int) -> None:
        rng, recording.records = random.Random(seed), start.copy()
        for _ in range(200):
            names = ("bx", "bp", "di", "x29", "x30", *["sp"] * (rng.random() < 0.2))
            recording.add_stack_dump_sample(
                rng.choices(values, k=rng.randrange(24)),
                filled=rng.choice([None, None, None, 0, 12, 4096, 2**63, 2**64 - 1]),
                pc=rng.choice(code),
                **{name: rng.choice(values) for name in names},
            )
        stacks = read_stacks(recording.write())
        assert stacks.total() == 200
        assert {frame.symbol for stack in stacks for frame in stack.frames} <= set(frames)
        assert max(len(stack.frames) for stack in stacks) < 60

    assert_no_faults(check_seed, range(scale_iterations(10, 500)))
