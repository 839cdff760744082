"""Seeded fuzzing of every parser: an answer or one line, never a crash, hang or huge allocation."""

import copy
import gzip
import json
import random
import shutil
import struct
import tracemalloc
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zstandard

from opstore.binary.dwarf.info import DebugInfo
from opstore.binary.elf import MALFORMED, Elf
from opstore.encoding.catalog import encode_metadata
from opstore.encoding.columns import MAX_ROWS, Part, encode_part
from opstore.store.snapshot import Snapshot, encode_snapshot
from tests.support.children import (
    Child,
    assert_answer_or_one_line,
    assert_no_faults,
    scale_iterations,
)
from tests.support.commands import count_by_symbol, run_checked, run_command, run_expecting_error
from tests.support.perfdata import (
    COMPRESSED,
    COMPRESSED2,
    KERNEL_TEXT,
    Recording,
    build_process_recording,
)
from tests.support.profiles import REPORTS, build_random_recording
from tests.support.programs import compile_program

SEEDS = range(scale_iterations(30, 1000))
_BOUNDARY_VALUES = [
    0,
    1,
    2,
    7,
    8,
    127,
    128,
    255,
    2**15,
    2**16 - 1,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**40,
]
_BOUNDARY_VALUES += [2**62, 2**63 - 1, 2**63, 2**64 - 8, 2**64 - 1]
_INVALID_JSON_VALUES = [None, True, -1, 0, 2**70, 1.5, 1e300, float("nan"), "", "x", "\0/../\ud800"]
_INVALID_JSON_VALUES += [[], [[]], [1], ["x"], {}, {"x": None}]


def mutate_bytes(data: bytes, seed: int, spans: list[range] | None = None) -> bytes:
    """Change a few bytes or words. With `spans`, only there, and nothing moves."""
    rng, result = random.Random(seed), bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        offset = rng.choice(rng.choice(spans or [range(len(result) or 1)]))
        width = rng.choice([1, 2, 4, 8])
        mutation_draw = rng.random()
        if mutation_draw < 0.5:
            offset -= offset % width
            result[offset : offset + width] = rng.choice(_BOUNDARY_VALUES).to_bytes(8, "little")[
                :width
            ]
        elif mutation_draw < 0.9 or spans:
            result[offset : offset + 1] = rng.randbytes(1)
        elif mutation_draw < 0.97:
            result[offset : offset + width] = result[offset : offset + rng.choice([0, 64])]
        else:
            del result[offset:]
    return bytes(result)


def check_commands(*commands: tuple) -> None:
    for command in commands:
        assert_answer_or_one_line(run_command(*command))


def check_import(store: Path, *arguments: object, samples: int | None = None) -> None:
    """Whatever is imported can be read. With `samples`, the import may not lose any."""
    shutil.rmtree(store, ignore_errors=True)
    assert_answer_or_one_line(result := run_command("opstore", "import", *arguments, "--name", "s"))
    if not result.status:
        run_checked("opstore", "info", "s")
        total = sum(count_by_symbol("s", "-d").values())
        assert samples in (None, total)


@pytest.mark.parametrize("form", ["file", "pipe", "big-endian", "z", "z-inside", "gzip", "zstd"])
def test_perf_data(form, project, store):
    recording = build_random_recording(project, 12, order=">" if form == "big-endian" else "<")
    if form == "z":
        recording.compress(COMPRESSED, 500)
    data = recording.encode_pipe() if form == "pipe" else recording.encode_file()
    data = {"gzip": gzip.compress, "zstd": zstandard.compress}.get(form, bytes)(data)

    def check_seed(seed: int) -> None:
        if form == "z-inside":
            inner = copy.copy(recording)
            inner.records = [mutate_bytes(b"".join(recording.records), seed)]
            inner.compress(COMPRESSED2, 500)
        Path("f").write_bytes(
            inner.encode_file() if form == "z-inside" else mutate_bytes(data, seed)
        )
        check_import(store, "f")

    assert_no_faults(check_seed, SEEDS)


def list_section_spans(elf: Elf, *prefixes: str) -> list[range]:
    sections = [s for s in elf.sections if s.name.startswith(prefixes) and s.size]
    return [range(section.offset, section.offset + section.size) for section in sections]


@pytest.mark.parametrize(
    ("flags", "sections"),
    [
        ((), ()),
        ((), (".symtab", ".strtab", ".shstrtab", ".note")),
        (("-s",), (".plt", ".rela", ".dyn", ".got")),
        (("-s",), (".eh_frame",)),
        ((), (".debug",)),
        (("-gz",), (".debug",)),
    ],
    ids=["headers", "symtab", "plt", "eh_frame", "dwarf", "compressed"],
)
def test_malformed_binary_loses_no_samples(flags, sections, project, store):
    path = compile_program("spin.c", project, *flags)
    data, elf = path.read_bytes(), Elf.open(str(path))
    headers = [range(64), range(64, 64 + 56 * elf.header.e_phnum)]
    spans = list_section_spans(elf, *sections) or [*headers, range(elf.header.e_shoff, len(data))]
    [[offset, size, _]] = elf.list_load_segments(executable_only=True)
    recording = Recording()
    recording.build_ids[str(path)] = bytes.fromhex(elf.build_id)
    recording.add_mmap(10, 0x10000, size, path, offset)
    for address in (addresses := range(0x10000, 0x10000 + size, 8)):
        recording.add_sample(10, address)
    run_checked("opstore", "import", recording.write(), "--name", "s")
    assert len(count_by_symbol("s")) > 2

    def check_seed(seed: int) -> None:
        path.write_bytes(mutate_bytes(data, seed, spans))
        check_import(store, "perf.data", samples=len(addresses))
        run_checked("optime", "s")

    assert_no_faults(check_seed, SEEDS)


@pytest.mark.parametrize("flags", ["-gdwarf-4", "-gdwarf-5", "-gdwarf64", "-gsplit-dwarf"])
def test_dwarf_raises_only_what_callers_catch(flags, project):
    path = compile_program("shapes.cpp", project, "-O2", flags)
    target = next(project.glob("*.dwo"), path)
    data, spans = target.read_bytes(), list_section_spans(Elf.open(str(target)), ".debug")
    text = Elf.open(str(path)).find_section(".text")
    addresses = np.arange(text.address, text.address + text.size, 3, np.uint64)

    def lookup_frames() -> list:
        info = DebugInfo(Elf.open(str(path)), None, lambda _: [Elf.open(str(target))])
        return info.lookup_frames(addresses, inlined=True)

    assert any(chain[0][2] for chain in lookup_frames())

    def check_seed(seed: int) -> None:
        target.write_bytes(mutate_bytes(data, seed, spans))
        with suppress(*MALFORMED):
            chains = lookup_frames()
            assert len(chains) == len(addresses)
            assert {tuple(map(type, frame)) for chain in chains for frame in chain} == {
                (str, str, int)
            }

    assert_no_faults(check_seed, range(3 * len(SEEDS)))


def build_kallsyms_inputs(project: Path) -> tuple[Recording, str, bytes, tuple]:
    recording = build_process_recording(1)
    recording.map_kernel()
    recording.add_sample(10, KERNEL_TEXT + 0x110, count=4)
    names = {0: "_text", 0x100: "target_function", 0x200: "next\t[module]", 1 << 24: "_etext"}
    text = "".join(f"{KERNEL_TEXT + offset:x} T {name}\n" for offset, name in names.items())
    return recording, "kallsyms", text.encode(), ("--kallsyms", "kallsyms")


def build_perf_map_inputs(project: Path) -> tuple[Recording, str, bytes, tuple]:
    text = b"10000 80 target_function\n0x10080 0x20 JS:*other file.js:1\n"
    return build_process_recording(5, "//anon"), "tmp/perf-10.map", text, ("--root", project)


def build_jitdump_inputs(project: Path) -> tuple[Recording, str, bytes, tuple]:
    recording = build_process_recording(0, "//anon")
    recording.add_mmap(10, 0x90000, 0x1000, "/tmp/jit-10.dump")
    recording.add_sample(10, 0x10010, count=5)
    load = (
        struct.pack("<IIQQQQ", 10, 10, 0x10000, 0x10000, 32, 1) + b"target_function\0" + bytes(32)
    )
    move = struct.pack("<IIQQQQQ", 10, 10, 0x10100, 0x10000, 0x10100, 32, 1)
    dump = struct.pack("<4sIIIIIQQ", b"DTiJ", 1, 40, 62, 0, 10, recording.now - 7000, 0)
    for kind, body in enumerate([load, move]):
        dump += struct.pack("<IIQ", kind, 16 + len(body), recording.now - 6000) + body
    return recording, "tmp/jit-10.dump", dump, ("--root", project)


@pytest.mark.parametrize(
    "build_inputs", [build_kallsyms_inputs, build_perf_map_inputs, build_jitdump_inputs]
)
def test_malformed_symbol_file_loses_no_samples(build_inputs, project, store):
    recording, name, data, options = build_inputs(project)
    (project / "tmp").mkdir()
    Path(name).write_bytes(data)
    run_checked("opstore", "import", recording.write(), "--name", "s", *options)
    assert "target_function" in count_by_symbol("s")

    def check_seed(seed: int) -> None:
        Path(name).write_bytes(mutate_bytes(data, seed))
        check_import(store, "perf.data", *options, samples=5)

    assert_no_faults(check_seed, SEEDS)


@pytest.fixture
def snapshot(project, store) -> tuple[dict, dict, dict[str, bytes]]:
    """The description, the totals and the parts of a snapshot of one segment."""
    run_checked("opstore", "import", build_random_recording(project).write(), "--name", "s")
    run_checked("opstore", "freeze", "s")
    session = Snapshot("s", str(store / "s.opsnap"))
    [segment] = session.open_segments()
    return (
        session.metadata,
        session.read_totals(),
        {name: segment.read(name) for name in segment.parts},
    )


def split_part(part: bytes) -> tuple[list, bytes]:
    end = 4 + int.from_bytes(part[:4], "little")
    return json.loads(part[4:end]), part[end:]


def join_part(directory: object, frames: bytes) -> bytes:
    text = json.dumps(directory).encode()
    return len(text).to_bytes(4, "little") + text + frames


def mutate_json(value: object, rng: random.Random) -> object:
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(_INVALID_JSON_VALUES)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutate_json(value[key], rng)
    return value


def mutate_part(data: bytes, rng: random.Random) -> bytes:
    part, (directory, frames) = Part(data), split_part(data)
    if rng.random() < 0.15:
        return join_part(mutate_json(directory, rng), frames)
    readers = {
        "numbers": lambda n: list(part.decode_numbers(n)),
        "texts": part.decode_texts,
        "json": part.decode_json,
    }
    columns = {kind: {} for kind in readers}
    for name, kind, *_ in directory:
        columns[kind][name] = readers[kind](name)
    name, kind, *_ = rng.choice(directory)
    column = columns[kind][name]
    if kind == "json":
        columns[kind][name] = mutate_json(column, rng)
    else:
        offset = rng.randrange(len(column) + 1)
        replacement = rng.choice(
            _BOUNDARY_VALUES if kind == "numbers" else ["", "{", "[1]", '{"a":[]}', "\x1b"]
        )
        column[offset : offset + rng.choice([0, 1, 1, 1, 1, 9])] = [replacement] * rng.choice(
            [0, 1, 1, 1]
        )
    return encode_part(*columns.values())


def replace_header_sections(data: bytes, description: object, totals: object) -> bytes:
    """Return the snapshot `data` with arbitrary JSON in its header, and a valid checksum."""
    description_size, totals_size, index_size, body_size = struct.unpack_from("<3IQ", data, 16)
    index_start = 36 + description_size + totals_size
    sections = [json.dumps(section).encode() for section in (description, totals)]
    sections.append(data[index_start : index_start + index_size])
    header = struct.pack("<4IQ", 1, *map(len, sections), body_size) + b"".join(sections)
    return data[:8] + struct.pack("<I", zlib.crc32(header)) + header + data[len(data) - body_size :]


@pytest.mark.parametrize("target", ["description", "totals", "catalog", "columns"])
def test_snapshot_with_repaired_checksums(target, snapshot, store):
    def check_seed(seed: int) -> None:
        rng = random.Random(seed)
        metadata, totals, parts = snapshot
        sections = {"description": encode_metadata(metadata), "totals": totals._asdict()}
        if target in sections:
            sections[target] = mutate_json(json.loads(json.dumps(sections[target])), rng)
        else:
            name = "catalog" if target == "catalog" else rng.choice(list(parts))
            parts = parts | {name: mutate_part(parts[name], rng)}
        data = encode_snapshot(metadata, totals, [parts])
        (store / "s.opsnap").write_bytes(replace_header_sections(data, **sections))
        check_commands(*((*command, "session:s") for command in REPORTS))
        check_commands(("opstore", "ls"), ("opstore", "info", "s"))
        assert run_command("opstore", "verify", "s").status in (0, 1)

    assert_no_faults(check_seed, SEEDS)


@pytest.mark.parametrize("layer", ["zstd", "tar"])
def test_archive(layer, snapshot, project, store):
    run_checked("opstore", "archive", "s", "-o", "a.tar.zst")
    compressed = Path("a.tar.zst").read_bytes()
    tar = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress(compressed)
    headers = [
        offset for offset in range(0, len(tar), 512) if tar[offset + 257 : offset + 262] == b"ustar"
    ]
    spans = [
        range(offset + start, offset + start + 160) for offset in headers for start in (0, 512)
    ]

    def mutate_tar(seed: int) -> bytes:
        data = bytearray(mutate_bytes(tar, seed, spans))
        for offset in headers:
            data[offset + 148 : offset + 156] = b" " * 8
            data[offset + 148 : offset + 155] = b"%06o\0" % sum(data[offset : offset + 512])
        return zstandard.compress(data)

    def check_seed(seed: int) -> None:
        Path("a.tar.zst").write_bytes(
            mutate_tar(seed) if layer == "tar" else mutate_bytes(compressed, seed)
        )
        check_commands(("optime", "a.tar.zst"), ("opannotate", "a.tar.zst"))
        assert run_command("opstore", "verify", "a.tar.zst").status in (0, 1)
        shutil.rmtree(store, ignore_errors=True)
        check_commands(("opstore", "import", "a.tar.zst"))

    before = set(project.parent.iterdir()) | set(project.iterdir())
    assert_no_faults(check_seed, SEEDS)
    assert set(project.parent.iterdir()) | set(project.iterdir()) <= before


@pytest.mark.parametrize("keeps_frames", [True, False])
@pytest.mark.parametrize("name", ["symbols", "contexts", "names", "locations", "tree", "facts"])
def test_small_snapshot_that_claims_huge_columns_is_refused(name, keeps_frames, snapshot):
    metadata, totals, parts = snapshot
    directory, frames = split_part(parts[name])
    directory = [
        [column_name, kind, MAX_ROWS, sizes * keeps_frames]
        for column_name, kind, _, sizes in directory
    ]
    parts[name] = join_part(directory, frames)
    Path("huge.opsnap").write_bytes(encode_snapshot(metadata, totals, [parts]))

    def run_traced_report() -> tuple[str, int]:
        tracemalloc.start()
        message = run_expecting_error(
            "opannotate", "huge.opsnap", *["pid:11"] * (name != "symbols")
        )
        return message, tracemalloc.get_traced_memory()[1]

    message, peak = Child(run_traced_report).wait_result()
    assert "huge.opsnap" in message
    assert peak < 16 << 20
