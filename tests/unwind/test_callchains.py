"""Kernel-written callchains: the depth limit, precise samples and the AArch64 link register."""

import os
from pathlib import Path

import pytest

from tests.support.callchains import (
    CODE_ADDRESS,
    CallchainRecording,
    count_offset_stacks,
)
from tests.support.perfdata import (
    CALLCHAIN,
    CONTEXT_KERNEL,
    CONTEXT_USER,
    KERNEL_TEXT,
    PERIOD,
    Event,
    Recording,
)
from tests.support.unwound import UnwindRecording, read_stacks
from tests.unwind.test_unwinding import ARM, assemble_binary


@pytest.mark.parametrize(
    ("max_stack", "is_local", "depths", "expected"),
    [
        (0, False, [126, 127], [127]),
        (0, False, [127, 150, 200], []),
        (0, True, [127, 150, 200], [200]),
        (0, True, [127, 150, 199], []),
        (64, False, [63, 64], [64]),
    ],
)
def test_only_stacks_at_the_depth_limit_are_truncated(
    max_stack, is_local, depths, expected, monkeypatch
):
    monkeypatch.setattr("opstore.convert.converter.read_sysctl", {"perf_event_max_stack": 200}.get)
    recording = CallchainRecording(max_stack=max_stack)
    if is_local:
        recording.host = os.uname().nodename
    for depth in depths:
        recording.add_chain_sample(CODE_ADDRESS, [CONTEXT_USER, *[CODE_ADDRESS] * depth])
    stacks = read_stacks(recording.write())
    assert sorted(len(stack.frames) for stack in stacks) == depths
    assert [len(stack.frames) for stack in stacks if stack.is_truncated] == expected


def test_a_precise_user_sample_has_no_kernel_caller():
    recording = CallchainRecording()
    user_chain = [CONTEXT_USER, CODE_ADDRESS + 100, CODE_ADDRESS + 201]
    chain = [CONTEXT_KERNEL, KERNEL_TEXT + 16, KERNEL_TEXT + 33, *user_chain]
    recording.add_chain_sample(CODE_ADDRESS + 96, chain)
    recording.add_chain_sample(KERNEL_TEXT + 8, chain)
    assert count_offset_stacks(recording.write()) == {"96 200": 1, "kernel kernel 100 200": 1}


class LinkRegisterRecording(UnwindRecording):
    """What `perf record -g` writes on AArch64: a callchain and x30, with no stack dump."""

    def __init__(self, binary: Path) -> None:
        super().__init__(binary, "aarch64")

    def add_link_sample(self, chain: list[int], link_register: int) -> None:
        """Add a sample whose address is the first entry of `chain`."""
        self._add_sample(chain[1], chain, [2, link_register])

    def _encode_attr(self, event) -> bytes:
        attr = bytearray(super()._encode_attr(event))
        attr[25] &= ~0x20  # PERF_SAMPLE_STACK_USER
        attr[80:92] = self.pack("QI", 1 << 30, 0)
        return bytes(attr)


@pytest.mark.parametrize("kernel_depth", [0, 2])
@pytest.mark.parametrize(
    ("chain", "signature", "expected"),
    [
        ("leaf start", 0, "leaf middle start"),
        ("leaf start", 0x2A << 48, "leaf middle start"),
        ("leaf", 0, "leaf middle"),
        ("leaf middle start", 0, "leaf middle start"),
        ("signed start", 0, "signed start"),
        ("bare start", 0, "bare start"),
        ("start", 0, "start"),
    ],
)
def test_the_link_register_is_the_caller_only_where_it_is_unsaved(
    chain, signature, expected, kernel_depth
):
    recording = LinkRegisterRecording(assemble_binary(ARM, arch="aarch64"))
    addresses = {name: address + 8 for name, address in recording.function_addresses.items()}
    kernel_chain = [CONTEXT_KERNEL, *[KERNEL_TEXT + 8] * kernel_depth] if kernel_depth else []
    for _ in range(3):
        recording.add_link_sample(
            [*kernel_chain, CONTEXT_USER, *map(addresses.get, chain.split())],
            addresses["middle"] | signature,
        )
    [(stack, sample_count)] = read_stacks(recording.write()).items()
    assert (stack.names[kernel_depth:], sample_count) == (expected.split(), 3)


def test_equal_callchains_follow_the_mappings_of_their_process_and_time():
    recording = Recording([Event(fields=PERIOD | CALLCHAIN)])
    callers = [CODE_ADDRESS + 17] * 5
    recording.add_mmap(11, CODE_ADDRESS, 4096, "/opt/app", 0x3000)
    for offset in (0x1000, 0x2000):
        recording.add_mmap(10, CODE_ADDRESS, 4096, "/opt/app", offset)
        for pid in (10, 11, 10):
            recording.add_sample(pid, CODE_ADDRESS + 16, callers=callers)
    assert count_offset_stacks(recording.write()) == {
        " ".join([str(offset + 16)] * 6): 2 for offset in (0x1000, 0x2000, 0x3000)
    }
