"""Recordings with samples at given addresses of linked programs, and binutils wrappers."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tests.support.perfdata import Recording
from tests.support.programs import capture_output

_EXECUTABLE = 1
_LOAD_BIAS = 0x1000_0000

type Chain = list[tuple[str, str, int]]
"""Function, file and line, innermost first."""


def list_function_ranges(binary: Path, *options: str) -> dict[str, range]:
    """Return each function's link-time address range, according to nm."""
    symbols = re.findall(
        r"(?m)^(\w+) (\w+) [TtWw] (\S+)$", capture_output("nm", "-S", *options, binary)
    )
    return {
        name: range(int(address, 16), int(address, 16) + int(size, 16))
        for address, size, name in symbols
    }


def build_recording_at(
    binary: Path, addresses: Iterable[int], recording: Recording | None = None, event: int = 0
) -> Recording:
    """Return a recording with one sample for each of those link-time addresses."""
    recording = recording or Recording()
    recording.add_exec(10, "app")
    with binary.open("rb") as file:
        elf = ELFFile(file)
        for segment in elf.iter_segments("PT_LOAD"):
            if segment["p_flags"] & _EXECUTABLE:
                start, size = _LOAD_BIAS + segment["p_vaddr"], segment["p_memsz"]
                recording.add_mmap(10, start, size, binary, segment["p_offset"])
        note = next(elf.get_section_by_name(".note.gnu.build-id").iter_notes())
        recording.build_ids[str(binary)] = bytes.fromhex(note["n_desc"])
    for address in addresses:
        recording.add_sample(10, _LOAD_BIAS + address, event=event)
    return recording


def run_addr2line(
    binary: Path, addresses: Iterable[int], tool: str = "addr2line"
) -> dict[int, Chain]:
    """Return each address's chain, with names left mangled."""
    chains: dict[int, Chain] = {}
    lines = iter(
        capture_output(tool, "-a", "-i", "-f", "-e", binary, *map(hex, addresses)).splitlines()
    )
    for text in lines:
        if text.startswith("0x"):
            chain = chains[int(text, 16)] = []
        else:
            file, _, line = next(lines).partition(" (discriminator")[0].rpartition(":")
            chain.append((text, os.path.normpath(file), int(line) if line.isdigit() else 0))
    return chains


def parse_inline_chain(row: dict) -> Chain:
    """Return the chain in a row of `opannotate -d --inline`."""
    calls = re.findall(r"(.+?) at (\S*):(\d+)(?: < |$)", row["inlined_into"])
    return [
        (row["symbol"], row["file"], row["line"]),
        *((function, file, int(line)) for function, file, line in calls),
    ]


def run_objdump(binary: Path, *options: str) -> dict[int, str]:
    """Return the instruction text by address."""
    text = capture_output("objdump", "-d", "-w", "-z", "--no-show-raw-insn", *options, binary)
    return {
        int(address, 16): instruction
        for address, instruction in re.findall(r"(?m)^ *([0-9a-f]+):\t(.*)$", text)
    }
