"""Names, lines and inlined calls of stripped Go binaries, against the DWARF that was stripped."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opstore.binary.elf import MALFORMED, Elf
from opstore.binary.go.lines import GoLineTable
from opstore.binary.go.table import GoTable, read_go_table
from tests.support.binaries import (
    find_address,
    get_image_info,
    list_functions,
    run_objcopy,
    write_recording_at,
)
from tests.support.commands import count_by_symbol, read_rows, run_checked
from tests.support.machine import require_program
from tests.support.programs import SOURCES, capture_output

# Each test has a separate HOME, in which Go would rebuild its standard library.
_GO_ENVIRONMENT = {**os.environ, "CC": "gcc", "CGO_ENABLED": "1"}
_BUILD_ID = "-B 0x" + "12" * 20
_EXTERNAL = f"-ldflags={_BUILD_ID} -linkmode=external"
_FLAGS_BY_MODE = {
    "static": [f"-ldflags={_BUILD_ID}"],
    "pie": ["-buildmode=pie", f"-ldflags={_BUILD_ID}"],
    "external": [_EXTERNAL],
    "external-pie": ["-buildmode=pie", _EXTERNAL],
    "lld-pie": ["-buildmode=pie", f"{_EXTERNAL} -extldflags=-fuse-ld=lld"],
}


@pytest.fixture(scope="module")
def build_program(tmp_path_factory):
    """Builds inlined.go once for each mode, and returns the binary and a stripped copy."""
    binaries = {}

    def build(mode):
        if mode not in binaries:
            directory = tmp_path_factory.mktemp(mode)
            shutil.copy(SOURCES / "inlined.go", directory)
            command = [require_program("go"), "build", *_FLAGS_BY_MODE[mode], "inlined.go"]
            subprocess.run(command, cwd=directory, env=_GO_ENVIRONMENT, check=True)
            binary = directory / "inlined"
            stripped = Path(shutil.copy2(binary, directory / "stripped"))
            run_objcopy(stripped, "strip", stripped)
            binaries[mode] = binary, stripped
        return binaries[mode]

    return build


def list_instruction_addresses(binary, prefixes):
    return [
        address
        for name, start, size in list_functions(binary)
        if name.startswith(prefixes)
        for address in range(start, start + size, 7)
    ]


@pytest.mark.parametrize("mode", _FLAGS_BY_MODE)
def test_frames_equal_those_of_the_dwarf(build_program, mode):
    binary, stripped = build_program(mode)
    addresses = list_instruction_addresses(binary, ("main.", "runtime.malloc", "runtime.gcDrain"))
    output = capture_output(
        "llvm-symbolizer", "--output-style=JSON", "-e", binary, *map(hex, addresses)
    )
    expected = [
        [(frame["FunctionName"], frame["FileName"], frame["Line"]) for frame in entry["Symbol"]]
        for entry in json.loads(output)
    ]
    with Elf.open(str(stripped)) as elf:
        line_table = GoLineTable(read_go_table(elf))
        chains = line_table.lookup_go_frames(np.array(addresses, np.uint64), inlined=True)
    assert [[frame[:3] for frame in chain] for chain in chains] == expected
    start_lines = {frame.function: frame.start_line for chain in chains for frame in chain}
    actual = [start_lines[f"main.{name}"] for name in ("inner", "middle", "spin")]
    assert actual == ([6, 10, 15] if line_table.table.version >= 20 else [0, 0, 0])


@pytest.mark.parametrize("mode", ["static", "external-pie"])
def test_reports_name_a_stripped_binary_and_keep_its_source(build_program, mode, monkeypatch):
    binary, stripped = build_program(mode)
    monkeypatch.chdir(binary.parent)
    addresses = list_instruction_addresses(binary, "main.spin")
    recording = write_recording_at(stripped, dict.fromkeys(addresses, 1))
    run_checked("opstore", "import", recording, "--name", "go")
    assert count_by_symbol("go") == {"main.spin": len(addresses)}
    assert set(count_by_symbol("go", "--inline")) == {"main.spin", "main.middle", "main.inner"}
    assert {7, 16} <= {row["line"] for row in read_rows("opannotate", "go", "--lines")}
    # Only an external linker adds C functions, which remain without names.
    assert ("stripped, so" in str(get_image_info(stripped, "go"))) == (mode != "static")
    monkeypatch.chdir("/")
    assert "value*value + sum" in run_checked("opannotate", "go", "--source").out


def test_an_unknown_table_version_is_reported(build_program, tmp_path):
    binary, stripped = build_program("static")
    with Elf.open(str(stripped)) as elf:
        offset = elf.find_section(".gopclntab").offset
    data = bytearray(stripped.read_bytes())
    data[offset] = 0xE0
    (damaged := tmp_path / "damaged").write_bytes(data)
    recording = write_recording_at(damaged, {find_address(binary, "main.spin"): 3})
    assert count_by_symbol(recording) == {"[unknown]": 3}
    assert "no header of a known version" in str(get_image_info(damaged, recording))


def test_a_damaged_table_raises_only_format_errors(build_program):
    rng, error_count = random.Random(1), 0
    with Elf.open(str(build_program("static")[1])) as elf:
        section = elf.find_section(".gopclntab")
        for _ in range(100):
            data = bytearray(elf.read_section(section))
            for _ in range(200):
                data[rng.randrange(8, len(data))] = rng.randrange(256)
            try:
                table = GoTable(elf, bytes(data), section.address)
                chains = GoLineTable(table).lookup_go_frames(table.bounds[:-1:9] + 1, inlined=True)
            except MALFORMED:
                error_count += 1
            else:
                assert all(chains)
    assert error_count
