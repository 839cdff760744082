"""A reader written from docs/format.md alone, which shares no code with opstore."""

import json
import random
import struct
import zlib
from collections import Counter
from itertools import accumulate, islice, pairwise
from pathlib import Path

import pytest
import zstandard

from tests.support.commands import run_checked
from tests.support.elf import FUNCTION_SIZE, TEXT_OFFSET, Binary
from tests.support.perfdata import CALLCHAIN, HOST, PERIOD, SECOND, START, Event, Recording


def read_snapshot(data: bytes) -> tuple[dict, dict, list[dict]]:
    """Return the description, the totals, and each segment's decoded parts."""
    magic, checksum, version, *lengths, body_length = struct.unpack_from("<8s5IQ", data)
    bounds = list(accumulate(lengths, initial=36))
    body = data[bounds[-1] :]
    assert (magic, version, len(body)) == (b"OPSNAP\r\n", 1, body_length)
    assert zlib.crc32(data[12 : bounds[-1]]) == checksum
    description, totals, index = (json.loads(data[start:end]) for start, end in pairwise(bounds))
    segments = [
        {
            name: read_part(body[offset : offset + size], crc)
            for name, (offset, size, crc) in parts.items()
        }
        for parts in (entry["parts"] for entry in index)
    ]
    return description, totals, segments


def read_part(data: bytes, checksum: int) -> dict:
    assert zlib.crc32(data) == checksum
    position = 4 + int.from_bytes(data[:4], "little")
    columns = {}
    for name, kind, count, sizes in json.loads(data[4:position]):
        frames = []
        for size in sizes:
            frames.append(zstandard.decompress(data[position : position + size]))
            position += size
        if kind == "numbers":
            columns[name] = [
                sum(frame[row] << 8 * k for k, frame in enumerate(frames)) for row in range(count)
            ]
        elif kind == "texts":
            columns[name] = frames[0].decode(errors="surrogateescape").split("\0")[:count]
        else:
            columns[name] = json.loads(frames[0])
    assert position == len(data)
    return columns


def decode_zigzag(zigzag: int) -> int:
    return (zigzag >> 1) ^ -(zigzag & 1)


def decode_periods(part: dict, events: list[int], samples: list[int]) -> list[int]:
    values = [n * part["period_step"][event] for event, n in zip(events, samples, strict=True)]
    for row, remainder in zip(accumulate(part["rest_row_step"]), part["rest"], strict=True):
        values[row] += decode_zigzag(remainder)
    return values


def read_contexts(part: dict) -> list[tuple[str, int, int, int]]:
    columns = zip(part["comm"], part["pid"], part["tid"], part["cpu"], strict=True)
    return [
        (comm, pid - 1, tid - 2 if tid else pid - 1, cpu - 1) for comm, pid, tid, cpu in columns
    ]


def read_locations(part: dict) -> list[tuple[int, int]]:
    far_steps = iter(part["far_step"])
    steps = (next(far_steps) if step == 127 else step for step in part["offset_step"])
    return [
        (image, offset % 2**64)
        for image, count in enumerate(part["per_image"])
        for offset in accumulate(islice(steps, count))
    ]


def read_nodes(part: dict) -> list[tuple[int, ...]]:
    """Return the locations on each node's path, leaf first."""
    weights = [0] * part["successors"][0] + part["popularity"]
    entries = zip(accumulate(map(decode_zigzag, part["targets"])), weights, strict=True)
    table = [
        [target for target, _ in sorted(islice(entries, length), key=lambda entry: -entry[1])]
        for length in part["successors"]
    ]
    children, choices = iter(part["children"]), iter(part["choices"])
    nodes = [(location,) for location in table[0]]
    for path in nodes:
        row = table[path[0] + 1]
        for _ in range(next(children) if row else 0):
            nodes.append((row[next(choices) if len(row) > 1 else 0], *path))
    assert [*children, *choices] == []
    return nodes


def read_facts(part: dict) -> list[tuple[int, ...]]:
    """Return event, node, context, samples and period."""
    groups = []
    for event, step in zip(part["event"], part["node_step"], strict=True):
        groups.append((event, step + (groups[-1][1] if groups and groups[-1][0] == event else 0)))
    first_contexts, steps, counts = (
        iter(part[n]) for n in ("first_context", "context_step", "samples")
    )
    rows_by_group = {}
    for group in sorted(range(len(groups)), key=lambda group: min(part["rows"][group], 255)):
        contexts = accumulate(islice(steps, part["rows"][group] - 1), initial=next(first_contexts))
        rows_by_group[group] = [(*groups[group], context, next(counts)) for context in contexts]
    ordered_rows = [row for group in sorted(rows_by_group) for row in rows_by_group[group]]
    sums = decode_periods(part, [row[0] for row in ordered_rows], [row[3] for row in ordered_rows])
    return [(*row, period) for row, period in zip(ordered_rows, sums, strict=True)]


EVENTS = ("cpu-clock", "page-faults")
FUNCTIONS = [f"function_{number}" for number in range(12)]
SAMPLE_SPACING = 1_000_000
BASES = {"app": 0x7000_0000, "lib.so": 0x7100_0000}


@pytest.fixture
def snapshot_and_samples(project):
    """A snapshot, and its samples: event, context, frames of (path, offset, function), period."""
    fields, rng = PERIOD | CALLCHAIN, random.Random(1)
    recording = Recording([Event(fields=fields), Event(EVENTS[1], config=2, fields=fields)])
    binaries = [
        Binary(project / name, [f"{name}_{f}" for f in FUNCTIONS]).write() for name in BASES
    ]
    recording.add_exec(10, "app")
    locations = []
    for binary in binaries:
        recording.map_binary(10, binary, BASES[binary.path.name])
        for function in binary.functions[:3] + binary.functions[-2:]:
            position = binary.get_function_offset(function) + 8
            frame = (str(binary.path), TEXT_OFFSET + position, function)
            locations.append((BASES[binary.path.name] + position, frame))
    recording.add_fork(10, 10, tid=11)
    samples = []
    for number in range(3000):
        # The first 600 share one stack, so that its group has more than 255 contexts.
        stack = rng.choices(locations, range(1, 11), k=rng.randint(1, 6))
        stack, cpu = (locations[:2], number % 300) if number < 600 else (stack, rng.randrange(3))
        event, tid = rng.randrange(2) * (number >= 600), rng.choice([10, 11])
        period = rng.choice([1000, 1000, 7, 2**33])
        leaf, *callers = (address for address, _ in stack)
        # A return address lies just after its call.
        callers = [address + 1 for address in callers]
        recording.add_sample(
            10,
            leaf,
            tid=tid,
            cpu=cpu,
            event=event,
            period=period,
            callers=callers,
            time=START + SECOND + number * SAMPLE_SPACING,
        )
        samples.append((EVENTS[event], ("app", 10, tid, cpu), tuple(f for _, f in stack), period))
    run_checked("opstore", "import", recording.write(), "--name", "made", "--label", "branch=main")
    run_checked("opstore", "freeze", "made", "-o", "made.opsnap")
    return read_snapshot(Path("made.opsnap").read_bytes()), samples


def sum_by_key(rows) -> dict:
    """Add up rows of key, samples and period."""
    samples, period = Counter(), Counter()
    for key, count, cost in rows:
        samples[key] += count
        period[key] += cost
    return {key: (samples[key], period[key]) for key in samples}


def test_header_holds_the_description_and_the_totals(snapshot_and_samples):
    (description, totals, _), samples = snapshot_and_samples
    assert (description["host"], description["labels"]) == (HOST, {"branch": "main"})
    assert {e["name"]: (e["samples"], e["period"]) for e in description["events"]} == sum_by_key(
        (event, 1, period) for event, _, _, period in samples
    )
    keys = zip(totals["event"], totals["image"], strict=True)
    assert sum_by_key(zip(keys, totals["samples"], totals["period"], strict=True)) == sum_by_key(
        ((event, frames[0][0]), 1, period) for event, _, frames, period in samples
    )


@pytest.mark.parametrize(
    ("kind", "columns", "list_keys"),
    [
        ("symbols", ["symbol"], lambda stack: [(stack[0],)]),
        ("inclusive", ["symbol"], lambda stack: {(function,) for function in stack}),
        ("edges", ["symbol", "caller"], lambda stack: set(pairwise(stack))),
    ],
)
def test_summaries_hold_the_counts_by_symbol(kind, columns, list_keys, snapshot_and_samples):
    (_, _, [segment]), samples = snapshot_and_samples
    part, names = segment[kind], segment["names"]["name"]
    keys = [
        (segment["catalog"]["events"][event]["name"], *(names[part[c][row]] for c in columns))
        for row, event in enumerate(part["event"])
    ]
    values = zip(
        keys, part["samples"], decode_periods(part, part["event"], part["samples"]), strict=True
    )
    assert sum_by_key(values) == sum_by_key(
        ((event, *key), 1, period)
        for event, _, frames, period in samples
        for key in list_keys([function for _, _, function in frames])
    )


def list_expected_intervals(samples):
    """Ten samples fall in each interval of 10 ms. Stored intervals count from 1."""
    return [(number // 10 + 1, *sample) for number, sample in enumerate(samples)]


def test_times_divide_each_fact_among_intervals(snapshot_and_samples):
    (description, _, [segment]), samples = snapshot_and_samples
    assert description["time_axis"] == segment["time_axis"]["axis"]
    assert description["time_axis"]["resolution"] == 10 * SAMPLE_SPACING
    part, contexts, entries = segment["times"], read_contexts(segment["contexts"]), []
    inner_entries = zip(part["interval_step"], part["samples"], part["period_rest"], strict=True)
    facts = read_facts(segment["facts"])
    sorted_facts = sorted(facts, key=lambda fact: (part["context_span"][fact[2]], min(fact[3], 15)))
    sorted_values = zip(part["sorted_entries"], part["sorted_first_interval"], strict=True)
    values_by_fact = dict(zip(sorted_facts, sorted_values, strict=True))
    for fact in facts:
        event, _, context, fact_samples, fact_period = fact
        entry_count, first_interval = values_by_fact[fact]
        key = (segment["catalog"]["events"][event]["name"], contexts[context])
        interval = part["context_start"][context] + first_interval
        remaining_samples, remaining_period = fact_samples, fact_period
        for step, count, correction in islice(inner_entries, entry_count - 1):
            period = count * part["period_step"][event] + decode_zigzag(correction)
            entries.append(((interval, *key), count, period))
            interval += step
            remaining_samples, remaining_period = (
                remaining_samples - count,
                remaining_period - period,
            )
        entries.append(((interval, *key), remaining_samples, remaining_period))
    assert sum_by_key(entries) == sum_by_key(
        ((interval, event, context), 1, period)
        for interval, event, context, _, period in list_expected_intervals(samples)
    )


def test_time_summary_holds_the_counts_by_symbol(snapshot_and_samples):
    (_, _, [segment]), samples = snapshot_and_samples
    part, entries = segment["time_symbols"], []
    symbols = [
        total % len(part["ranked_key_step"]) for total in accumulate(part["ranked_key_step"])
    ]
    rows = zip(part["rank_step"], part["samples"], part["period_rest"], strict=True)
    for event, interval, row_count in zip(
        part["event"], part["interval"], part["rows"], strict=True
    ):
        rank = 0
        for step, count, correction in islice(rows, row_count):
            rank += step
            key = (
                interval,
                segment["catalog"]["events"][event]["name"],
                segment["names"]["name"][symbols[rank]],
            )
            entries.append(
                (key, count, count * part["period_step"][event] + decode_zigzag(correction))
            )
    assert sum_by_key(entries) == sum_by_key(
        ((interval, event, frames[0][2]), 1, period)
        for interval, event, _, frames, period in list_expected_intervals(samples)
    )


def test_symbols_have_their_addresses(snapshot_and_samples):
    (_, _, [segment]), _ = snapshot_and_samples
    names, end = segment["names"], 0
    assert len(names["name"]) == 10
    for name, gap, size in zip(names["name"], names["address_gap"], names["size"], strict=True):
        address = (end + gap) % 2**64
        assert address == Binary.text_address + FUNCTION_SIZE * int(name.rpartition("_")[2])
        assert size == FUNCTION_SIZE
        end = address + size


def test_sample_rows_hold_every_complete_stack(snapshot_and_samples):
    (_, _, [segment]), samples = snapshot_and_samples
    catalog, names = segment["catalog"], segment["names"]
    symbols = accumulate(map(decode_zigzag, names["location_step"]))
    frames = [
        (catalog["images"][image]["name"], offset, names["name"][symbol])
        for (image, offset), symbol in zip(
            read_locations(segment["locations"]), symbols, strict=True
        )
    ]
    stacks = [tuple(frames[location] for location in path) for path in read_nodes(segment["tree"])]
    contexts = read_contexts(segment["contexts"])
    assert sum_by_key(
        ((catalog["events"][event]["name"], contexts[context], stacks[node]), count, period)
        for event, node, context, count, period in read_facts(segment["facts"])
    ) == sum_by_key((sample[:3], 1, sample[3]) for sample in samples)
