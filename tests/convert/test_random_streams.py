"""Generated streams of maps, forks and samples, against a model made of dictionaries."""

import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opstore.convert import ordering, tasks
from opstore.profile import merge
from opstore.readers.perfdata.reader import PerfReader
from tests.support import perfdata
from tests.support.commands import read_rows, run_checked, sum_by_key
from tests.support.elf import FUNCTION_SIZE, TEXT_OFFSET, Binary
from tests.support.perfdata import Event, Recording

BASE, SLOTS = 0x10000, 24
EVENTS = [
    Event("cpu-clock", fields=perfdata.PERIOD | perfdata.CALLCHAIN),
    Event("page-faults", config=2),
]
KEYS = ("event", "comm", "pid", "tid", "cpu", "image", "symbol", "address")
# Repetition weights the actions. Each step has a seed for its action's arguments.
ACTIONS = ["add_samples"] * 6 + ["map_binary"] * 5 + ["fork_process", "end_round"] * 2
ACTIONS += ["start_thread", "exec_program", "rename_thread", "exit_process"]
STEPS = st.lists(
    st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2**32)), min_size=120, max_size=240
)
BYTE_ORDERS = st.sampled_from("<>")


@dataclass
class Process:
    threads: dict[int, str]
    slots: dict[int, tuple[Binary, int]]
    """The address space in slots of one function each: which binary, and which function."""


class MachineModel:
    """Applies each action both to a recording and to a reference model."""

    def __init__(self, binaries: list[Binary], order: str) -> None:
        self.rng = random.Random(0)
        self.binaries = binaries
        self.recording = Recording(EVENTS, order=order)
        self.recording.build_ids = {str(binary.path): binary.build_id for binary in binaries}
        self.recording.add_exec(100, "init")
        self.processes = {100: Process({100: "init"}, {})}
        self.next_tid = 1000
        self.samples, self.periods = Counter(), Counter()
        self.round_start = len(self.recording.records)

    def run_step(self, action: str, seed: int) -> None:
        self.rng.seed(f"{seed} {len(self.recording.records)}")
        pid = self.rng.choice(list(self.processes))
        getattr(self, action)(pid, self.processes[pid])

    def end_round(self, *_: object) -> None:
        # Perf writes one CPU's buffer after another, so a round is not in time order.
        records, start = self.recording.records, self.round_start
        records[start:] = self.rng.sample(records[start:], len(records) - start)
        self.recording.end_round()
        self.round_start = len(records)

    def add_samples(self, pid: int, process: Process) -> None:
        for _ in range(self.rng.randint(1, 25)):
            self.add_sample(pid, process)

    def add_sample(self, pid: int, process: Process) -> None:
        randrange = self.rng.randrange
        tid = self.rng.choice(list(process.threads))
        slot, function_offset, cpu, event = (
            randrange(SLOTS),
            randrange(0, FUNCTION_SIZE, 21),
            randrange(3),
            randrange(2),
        )
        period = randrange(1, 1 << randrange(1, 40))
        callers = [BASE + randrange(SLOTS * FUNCTION_SIZE) for _ in range(randrange(4))]
        address = BASE + slot * FUNCTION_SIZE + function_offset
        self.recording.add_sample(
            pid, address, tid=tid, cpu=cpu, event=event, period=period, callers=callers
        )
        location = ("[unknown]", "[unknown]", None)
        if slot in process.slots:
            binary, index = process.slots[slot]
            link_address = binary.text_address + index * FUNCTION_SIZE + function_offset
            location = (str(binary.path), binary.functions[index], link_address)
        key = (EVENTS[event].name, process.threads[tid], pid, tid, cpu, *location)
        self.samples[key] += 1
        self.periods[key] += period

    def map_binary(self, pid: int, process: Process) -> None:
        binary, slot = self.rng.choice(self.binaries), self.rng.randrange(SLOTS)
        first_index, end_index = sorted(self.rng.sample(range(len(binary.functions) + 1), 2))
        start, size = BASE + slot * FUNCTION_SIZE, (end_index - first_index) * FUNCTION_SIZE
        self.recording.add_mmap(
            pid, start, size, binary.path, TEXT_OFFSET + first_index * FUNCTION_SIZE
        )
        process.slots.update(
            {
                slot + index: (binary, first_index + index)
                for index in range(end_index - first_index)
            }
        )

    def fork_process(self, pid: int, process: Process) -> None:
        child_pid = self.rng.randrange(101, 108)
        if child_pid not in self.processes:
            self.recording.add_fork(pid, child_pid)
            self.processes[child_pid] = Process(
                {child_pid: process.threads[pid]}, dict(process.slots)
            )

    def start_thread(self, pid: int, process: Process) -> None:
        self.next_tid += 1
        self.recording.add_fork(pid, pid, self.next_tid)
        process.threads[self.next_tid] = process.threads[pid]

    def exec_program(self, pid: int, process: Process) -> None:
        name = f"program{self.rng.randrange(4)}"
        self.recording.add_exec(pid, name)
        self.processes[pid] = Process({pid: name}, {})
        self.map_binary(pid, self.processes[pid])

    def rename_thread(self, pid: int, process: Process) -> None:
        tid = self.rng.choice(list(process.threads))
        process.threads[tid] = f"worker{self.rng.randrange(4)}"
        self.recording.add_comm(pid, process.threads[tid], tid)

    def exit_process(self, pid: int, process: Process) -> None:
        if pid != 100:
            self.recording.add_exit(pid)
            del self.processes[pid]

    def list_expected_rows(self) -> list[dict]:
        return [
            {**dict(zip(KEYS, key, strict=True)), "samples": count, "period": self.periods[key]}
            for key, count in self.samples.items()
        ]


def simulate_machine(
    steps: list[tuple[str, int]], directory: Path, order: str = "<"
) -> MachineModel:
    binaries = [
        Binary(
            directory / f"lib{library_index}.so",
            [f"f{library_index}_{index}" for index in range(12)],
        ).write()
        for library_index in range(4)
    ]
    machine = MachineModel(binaries, order)
    # Every selection in `check_reports` must match a sample, whatever the steps are.
    while not any(row["cpu"] == 1 and row["address"] for row in machine.list_expected_rows()):
        machine.run_step("map_binary", 0)
        machine.run_step("add_samples", 0)
    for action, seed in steps:
        machine.run_step(action, seed)
    machine.end_round()
    return machine


@contextmanager
def isolate_example() -> Iterator[tuple[Path, pytest.MonkeyPatch]]:
    """Give one example a new store and working directory. Fixtures run only once per test."""
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as path, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPSTORE_DIR", f"{path}/store")
        patch.chdir(path)
        yield Path(path), patch


def check_reports(expected_rows: list[dict]) -> list[list[dict]]:
    """Assert that several reports match `expected_rows`, and return their tables."""
    addresses = read_rows("opannotate", "-d", "image-exclude:[unknown]")
    context = ("comm", "pid", "tid", "cpu", "image")
    comparisons = [
        (read_rows("optime"), expected_rows, ["image"]),
        (read_rows("optime", "--by", ",".join(context)), expected_rows, context),
        (read_rows("opannotate"), expected_rows, ["image", "symbol"]),
        (
            read_rows("opannotate", "cpu:1"),
            [row for row in expected_rows if row["cpu"] == 1],
            ["symbol"],
        ),
        (
            [{**row, "address": int(row["address"], 16)} for row in addresses],
            [row for row in expected_rows if row["address"]],
            ["image", "symbol", "address"],
        ),
    ]
    for table, expected, keys in comparisons:
        assert len(table) == len(sum_by_key(expected, "event", *keys))
        for column in ("samples", "period"):
            assert sum_by_key(table, "event", *keys, of=column) == sum_by_key(
                expected, "event", *keys, of=column
            )
    return [table for table, _, _ in comparisons]


def check_live_and_frozen(expected_rows: list[dict]) -> None:
    live_tables = check_reports(expected_rows)
    run_checked("opstore", "freeze", "s")
    assert check_reports(expected_rows) == live_tables


@pytest.mark.parametrize("chunk_bytes", [520, 4096, PerfReader.chunk_bytes])
@settings(max_examples=5)
@given(steps=STEPS, order=BYTE_ORDERS, is_pipe=st.booleans())
def test_counts_match_the_model_live_and_frozen(chunk_bytes, steps, order, is_pipe):
    with isolate_example() as (directory, patch):
        patch.setattr(PerfReader, "chunk_bytes", chunk_bytes)
        # Exited processes are then discarded while their pids are being reused.
        patch.setattr(tasks, "_MIN_CHANGES_BEFORE_PRUNING", 0)
        patch.setattr(tasks, "_EXIT_GRACE_PERIOD_NS", 0)
        machine = simulate_machine(steps, directory, order)
        run_checked("opstore", "import", machine.recording.write(pipe=is_pipe), "--name", "s")
        check_live_and_frozen(machine.list_expected_rows())


# A file is read a second time, while a pipe's samples are spilled to a temporary file.
@pytest.mark.parametrize("is_pipe", [False, True])
@pytest.mark.parametrize("has_rounds", [False, True])
@settings(max_examples=2)
@given(steps=STEPS, order=BYTE_ORDERS)
def test_counts_match_with_spilling_and_several_segments(is_pipe, has_rounds, steps, order):
    with isolate_example() as (directory, patch):
        patch.setattr(PerfReader, "chunk_bytes", 4096)
        patch.setattr(ordering, "MAX_PENDING_BYTES", 2048)
        patch.setattr(merge, "MAX_BLOCK_ROWS", 400)
        machine = simulate_machine(steps, directory, order)
        recording = machine.recording
        if not has_rounds:  # Every sample then stays pending until the end.
            marker = recording.encode(perfdata.FINISHED_ROUND, b"")
            recording.records = [data for data in recording.records if data != marker]
        run_checked("opstore", "import", recording.write(pipe=is_pipe), "--name", "s")
        check_live_and_frozen(machine.list_expected_rows())


@settings(max_examples=2)
@given(streams=st.lists(STEPS, min_size=2, max_size=3))
def test_appended_streams_sum(streams):
    with isolate_example() as (directory, _):
        expected_rows = []
        for steps in streams:
            machine = simulate_machine(steps, directory)
            append = ["--append", "--allow-duplicates"] if expected_rows else []
            run_checked("opstore", "import", machine.recording.write(), "--name", "s", *append)
            expected_rows += machine.list_expected_rows()
        check_live_and_frozen(expected_rows)
