"""Joining samples with PERF_RECORD_CALLCHAIN_DEFERRED records."""

import random
import subprocess
from collections import Counter

import pytest

from opstore.convert import deferred_callchains
from opstore.readers.perfdata.reader import PerfReader
from tests.support.callchains import (
    CALLCHAIN_DEFERRED,
    CODE_ADDRESS,
    CONTEXT_USER_DEFERRED,
    CallchainRecording,
    count_offset_stacks,
)
from tests.support.children import scale_iterations
from tests.support.commands import run_expecting_error
from tests.support.perfdata import CONTEXT_USER, SECOND
from tests.support.recorders import build_pages
from tests.support.unwound import read_perf_stacks, read_stacks


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(PerfReader, "chunk_bytes", 256)


def add_user_rounds(recording: CallchainRecording, round_count: int) -> None:
    """Append rounds one second apart, each with ten samples of thread 11 at offset 1."""
    for _ in range(round_count):
        recording.now += SECOND
        for _ in range(10):
            recording.add_chain_sample(CODE_ADDRESS + 1, [CONTEXT_USER, CODE_ADDRESS + 1], tid=11)
        recording.end_round()


@pytest.mark.parametrize("order", "<>")
def test_samples_with_one_cookie_share_its_user_frames(order):
    recording = CallchainRecording(order=order)
    recording.add_deferred_sample(1)
    recording.add_deferred_sample(1)
    recording.add_deferred_callchain(1, [8, 301])
    recording.add_deferred_sample(1)
    recording.add_chain_sample(CODE_ADDRESS + 16, [CONTEXT_USER_DEFERRED, 2])
    recording.add_deferred_callchain(2, [16, 401])
    assert count_offset_stacks(recording.write()) == {"kernel 8 300": 3, "16 400": 1}


def test_a_late_record_is_resolved_by_the_mappings_of_its_sample():
    recording = CallchainRecording()
    recording.add_deferred_sample(1)
    for _ in range(1100):
        recording.add_mmap(10, CODE_ADDRESS + 256, 256, "/opt/other")
    add_user_rounds(recording, 20)
    recording.add_deferred_callchain(1, [8, 301])
    assert count_offset_stacks(recording.write()) == {"kernel 8 300": 1, "1": 200}


@pytest.mark.parametrize(("depth", "is_truncated"), [(0, True), (127, False), (510, True)])
def test_an_empty_or_full_deferred_callchain_is_truncated(depth, is_truncated):
    recording = CallchainRecording()
    recording.add_deferred_sample(1)
    recording.add_deferred_callchain(1, [8] * depth)
    [stack] = count_offset_stacks(recording.write())
    assert len(stack.split()) - is_truncated == 1 + depth
    assert stack.endswith("...") == is_truncated


@pytest.mark.parametrize("expiry", ["size limit", "later record"])
def test_an_expired_sample_is_released_before_the_end(expiry, monkeypatch):
    recording = CallchainRecording()
    recording.add_deferred_sample(1)
    if expiry == "size limit":
        monkeypatch.setattr(deferred_callchains, "MAX_UNMATCHED_BYTES", 0)
    else:
        recording.add_deferred_callchain(2, [16])
    add_user_rounds(recording, 20)
    recording.add_deferred_callchain(1, [8])
    assert count_offset_stacks(recording.write()) == {"kernel ...": 1, "1": 200}


def test_a_chain_longer_than_its_record_is_an_error():
    recording = CallchainRecording()
    recording.add_deferred_sample(1)
    recording.add_record(CALLCHAIN_DEFERRED, recording.pack("3Q", 1, 99, 0))
    message = run_expecting_error("optime", recording.write())
    assert "deferred callchain of 99 addresses" in message


@pytest.mark.parametrize("seed", range(scale_iterations(12, 200)))
def test_random_interleavings_give_each_sample_its_chain(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 2:
        monkeypatch.setattr(deferred_callchains, "MAX_TABLE_BYTES", 0)
    recording, expected = CallchainRecording(order=rng.choice("<>")), Counter()
    cookies = iter(rng.sample(range(1, 2**60), 1000))
    cookie_by_tid = {tid: next(cookies) for tid in range(10, 16)}
    sample_counts, rings = Counter(), [[], [], []]
    round_probability = rng.choice([0, 0.02, 0.2])
    for _ in range(400):
        [tid] = rng.choices(list(cookie_by_tid), [1, 2, 4, 8, 16, 32])
        recording.now += rng.randrange(SECOND // 10)
        if rng.random() < 0.7:
            recording.add_deferred_sample(cookie_by_tid[tid], tid)
            sample_counts[tid] += 1
            rng.choice(rings).append(recording.records.pop())
        else:
            offset, is_lost = rng.randrange(1, 5000), rng.random() < 0.2
            if not is_lost:
                recording.add_deferred_callchain(cookie_by_tid[tid], [offset, 9001], tid)
                rng.choice(rings).append(recording.records.pop())
            stack = "kernel ..." if is_lost else f"kernel {offset} 9000"
            expected[stack] += sample_counts.pop(tid, 0)
            cookie_by_tid[tid] = next(cookies)
        if rng.random() < round_probability:
            recording.records += [record for ring in rings for record in ring]
            recording.end_round()
            rings = [[], [], []]
    recording.records += [record for ring in rings for record in ring]
    expected["kernel ..."] += sample_counts.total()
    assert count_offset_stacks(recording.write(pipe=rng.random() < 0.5)) == expected


@pytest.mark.parametrize("option", ["--sample-cpu", "-z", "--threads"])
def test_recorded_deferred_callchains_match_perf(option, project, recorded, monkeypatch):
    monkeypatch.setattr(PerfReader, "chunk_bytes", 4096)
    binary, data_path = build_pages(project), project / "perf.data"
    command = ["perf", "record", "-N", "--no-bpf-event", "-e", "cpu-clock", "-o", data_path, option]
    command += ["--call-graph", "fp,defer", "--", binary, "thread", "20000", "fork", "20000"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("perf or the kernel does not support --call-graph fp,defer")

    def list_names(frames):
        return tuple(frame.symbol for frame in frames if frame.image == str(binary))

    expected, actual = Counter(map(list_names, read_perf_stacks(data_path))), Counter()
    for stack, count in read_stacks(data_path).items():
        actual[list_names(stack.frames)] += count
    assert sum(count for names, count in expected.items() if names) > 20
    assert actual == expected
