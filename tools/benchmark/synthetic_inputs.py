"""Builds worst-case recordings. Usage: python -m tools.benchmark.synthetic_inputs DIRECTORY NAME."""

import random
import sys
from pathlib import Path

from tests.support.elf import FUNCTION_SIZE, Binary
from tests.support.perfdata import CALLCHAIN, PERIOD, Event, Recording

TEXT_ADDRESS = 0x7000_0000
RECORDS_PER_ROUND = 5000
draw_integer = random.Random(1).randrange


def write_binary(directory: Path, name: str, function_count: int) -> Binary:
    """Write an ELF file with `function_count` functions to `directory`."""
    return Binary(directory / name, [f"{name}_function_{n}" for n in range(function_count)]).write()


def draw_address(function_count: int, start: int = TEXT_ADDRESS) -> int:
    """Return a random address in one of `function_count` functions loaded at `start`."""
    return start + draw_integer(function_count) * FUNCTION_SIZE + draw_integer(16)


def add_sample(
    recording: Recording, pid: int, address: int, callers: list[int] | None = None
) -> None:
    """Add a sample to `recording`, ending a round every `RECORDS_PER_ROUND` records."""
    recording.add_sample(pid, address, callers=callers or ())
    if len(recording.records) % RECORDS_PER_ROUND == 0:
        recording.end_round()


def build_many_processes(directory: Path) -> Recording:
    """Return a recording of 100,000 short-lived processes."""
    recording, programs = Recording(), [write_binary(directory, f"tool{n}", 100) for n in range(5)]
    for pid in range(10, 100_010):
        recording.add_fork(1, pid)
        recording.add_exec(pid, f"tool{pid % 5}")
        for index, program in enumerate(programs):
            recording.map_binary(pid, program, TEXT_ADDRESS + (pid << 24) + (index << 16))
        for _ in range(10):
            add_sample(
                recording,
                pid,
                draw_address(100, TEXT_ADDRESS + (pid << 24) + (draw_integer(5) << 16)),
            )
        recording.add_exit(pid)
    return recording


def build_many_images(directory: Path) -> Recording:
    """Return a recording of 10,000 libraries."""
    recording = Recording()
    for index in range(10_000):
        recording.map_binary(
            10, write_binary(directory, f"lib{index}", 20), TEXT_ADDRESS + (index << 16)
        )
    for _ in range(1_000_000):
        add_sample(recording, 10, draw_address(20, TEXT_ADDRESS + (draw_integer(10_000) << 16)))
    return recording


def build_many_symbols(directory: Path) -> Recording:
    """Return a recording of a binary with 1,000,000 functions."""
    recording = Recording()
    recording.map_binary(10, write_binary(directory, "huge", 1_000_000), TEXT_ADDRESS)
    for _ in range(1_000_000):
        add_sample(recording, 10, draw_address(1_000_000))
    return recording


def build_deep_stacks(directory: Path) -> Recording:
    """Return a recording of 10,000 stacks with 1,000 callers each."""
    recording = Recording([Event(fields=PERIOD | CALLCHAIN)])
    recording.map_binary(10, write_binary(directory, "parser", 200), TEXT_ADDRESS)
    callers = [draw_address(200) + 1 for _ in range(1000)]
    for _ in range(10_000):
        changed_depth = draw_integer(100)
        callers[:changed_depth] = [draw_address(200) + 1 for _ in range(changed_depth)]
        add_sample(recording, 10, draw_address(200), callers)
    return recording


def build_many_mappings(directory: Path) -> Recording:
    """Return a recording of 100,000 mappings that replace each other."""
    recording, plugins = (
        Recording(),
        [write_binary(directory, f"plugin{n}", 100) for n in range(50)],
    )
    for _ in range(100_000):
        start = TEXT_ADDRESS + (draw_integer(1000) << 16)
        recording.map_binary(10, plugins[draw_integer(50)], start)
        for _ in range(10):
            add_sample(recording, 10, draw_address(100, start))
    return recording


BUILDERS = {
    "processes": build_many_processes,
    "images": build_many_images,
    "symbols": build_many_symbols,
    "stacks": build_deep_stacks,
    "maps": build_many_mappings,
}

if __name__ == "__main__":
    directory, input_name = Path(sys.argv[1]), sys.argv[2]
    (directory / input_name).mkdir(exist_ok=True)
    BUILDERS[input_name](directory / input_name).write(directory / f"{input_name}.data")
