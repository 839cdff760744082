"""The Python API, and the examples in its documentation."""

import asyncio
import os
import re
import select
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import opstore
from tests.support.commands import count_by_symbol, list_sessions, sum_by_key
from tests.support.machine import REPOSITORY
from tests.support.recorders import build_pages, require_sampling, start_process

EVERY_FAULT = {"events": "page-faults:u", "period": 1}


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return build_pages(tmp_path_factory.mktemp("pages"))


def test_the_documented_examples_run():
    require_sampling()
    text = (REPOSITORY / "docs" / "api.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    outputs = []
    for example in examples:
        process = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
        assert (process.returncode, process.stderr) == (0, "")
        assert len(example.splitlines()) < 20
        outputs.append(process.stdout.splitlines())
    recorded, queried, framed, sampled, added = outputs
    assert framed[0].split()[:2] == ["samples", "percent"]
    assert len(recorded) == 3
    assert queried[0] == "['packing']" and Path("packing.folded").read_text()
    assert sampled[-1].startswith("[('")
    assert set(added) == {"40 main", "30 parse", "10 render"}


def test_record_covers_its_block_only_even_if_that_raises(pages):
    subprocess.run([pages, "touch", "1"], check=True)
    with pytest.raises(KeyError), opstore.record(**EVERY_FAULT) as recorded:
        subprocess.run([pages, "touch", "20"], check=True)
        raise KeyError
    subprocess.run([pages, "touch", "300"], check=True)
    assert [row["samples"] for row in recorded.open().symbols("touch")] == [20]
    assert list(list_sessions()) == [recorded.name]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"events": "no-such-event"}, "no-such-event"), ({"name": "taken"}, "taken exists")],
)
def test_record_fails_before_its_block(options, message):
    require_sampling()
    opstore.add("taken", {"main": 1})
    with pytest.raises(opstore.OpstoreError, match=message), opstore.record(**options):
        pytest.fail("the block ran")


def test_a_sampler_feeds_an_event_loop_in_bounded_reads(pages):
    batches = []

    async def read_until_enough(sampler):
        loop, has_enough = asyncio.get_running_loop(), asyncio.Event()

        def read_batch():
            batches.append(sampler.read(64))
            if sum(map(len, batches)) >= 1000:
                has_enough.set()

        loop.add_reader(sampler.fileno(), read_batch)
        await asyncio.wait_for(has_enough.wait(), 60)
        loop.remove_reader(sampler.fileno())

    with start_process(pages, "pause", "touch", 1000, "pause") as program:
        program.read_line()
        start_time = time.monotonic_ns()
        with opstore.Sampler(program.pid, stacks=True, **EVERY_FAULT) as sampler:
            program.resume()
            program.read_line()
            asyncio.run(read_until_enough(sampler))
            samples = [sample for batch in [*batches, sampler.read()] for sample in batch]
            assert (sampler.read(), sampler.lost) == ([], 0)
            assert select.select([sampler], [], [], 0)[0] == []
    assert max(map(len, batches)) <= 64
    times = [sample.time for sample in samples]
    assert times == sorted(times) and start_time < times[0] < time.monotonic_ns()
    touch_samples = [sample for sample in samples if sample.stack[0].symbol == "touch"]
    assert len(touch_samples) == 1000
    actual = {(s.event, s.period, s.comm, s.pid, s.stack[0].image) for s in touch_samples}
    assert actual == {("page-faults:u", 1, "pages", program.pid, str(pages))}
    assert all("main" in [frame.symbol for frame in sample.stack] for sample in touch_samples)


def test_a_closed_sampler_leaves_no_descriptor_open():
    require_sampling()
    initial_descriptors = set(os.listdir("/proc/self/fd"))
    with opstore.Sampler() as sampler:
        assert sampler.read(0) == []
    assert set(os.listdir("/proc/self/fd")) <= initial_descriptors


def test_added_counts_accumulate_and_are_queried_like_any_others():
    opstore.add("mine", {("main", "parse"): 3, ("main",): 1}, period=10, labels={"k": "v"})
    opstore.add("mine", [(["main", ("parse", "p.py", 7)], 2)], period=10)
    assert count_by_symbol("label:k=v") == {"parse": 5, "main": 1}
    profile = opstore.open("mine")
    assert sum_by_key(profile.inclusive(), "symbol", of="total_period") == {"main": 60, "parse": 50}
    assert sum_by_key(profile.lines(), "file", "line")["p.py", 7] == 2


@pytest.mark.parametrize("counts", [{}, {"f": 0}, {"f": -1}, {"f": 2**64}])
def test_invalid_counts_add_no_session(counts, store):
    with pytest.raises(opstore.OpstoreError):
        opstore.add("mine", counts)
    assert not store.exists()


@pytest.mark.parametrize(
    "arguments",
    [
        {"counts": {"f": 1.5}},
        {"counts": {"\ud800": 1}},
        {"counts": {(("f", "f.py"),): 1}},
        {"counts": {(("f", "f.py", -1),): 1}},
        {"period": 0.5},
        {"period": 0},
        {"duration": -1},
        {"duration": float("nan")},
        {"event": 7},
        {"unit": None},
        {"image": Path("app")},
        {"labels": {1: "one"}},
    ],
    ids=ascii,
)
def test_invalid_argument_leaves_the_session_readable(arguments):
    opstore.add("mine", {"main": 3})
    with pytest.raises(opstore.OpstoreError):
        opstore.add("mine", **{"counts": {"f": 1}} | arguments)
    assert count_by_symbol("mine") == {"main": 3}


def test_add_accepts_numpy_numbers_and_numeric_labels():
    opstore.add("mine", {"f": np.int64(3)}, duration=np.float32(2), labels={"level": 9})
    assert count_by_symbol("label:level=9") == {"f": 3}


def test_negative_top_is_refused():
    opstore.add("mine", {"f": 3, "g": 1})
    with pytest.raises(opstore.OpstoreError, match="`top` is -1"):
        opstore.open("mine").symbols(top=-1)
