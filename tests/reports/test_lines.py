"""Lines and chains of inlined calls, against addr2line."""

import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from opstore.binary.demangle import demangle_name
from tests.support.binaries import copy_to, get_build_id_path, split_debug_file
from tests.support.commands import read_rows, run_checked, sum_by_key
from tests.support.linked import (
    Chain,
    build_recording_at,
    list_function_ranges,
    parse_inline_chain,
    run_addr2line,
)
from tests.support.programs import SOURCES, capture_output

ADDRESS_COUNT = 10_000
_RUSTUP_HOME = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))


def build_binary(compiler: str, *flags: str, name: str = "app") -> Path:
    source = shutil.copy(SOURCES / ("words.rs" if compiler == "rustc" else "containers.cpp"), ".")
    capture_output(compiler, *flags, source, "-o", name)
    return Path(name).resolve()


def sample_addresses(binary: Path, count: int) -> list[int]:
    addresses = sorted(
        {address for span in list_function_ranges(binary).values() for address in span}
    )
    return sorted(random.Random(0).sample(addresses, count))


def normalize_chain(chain: Chain) -> Chain:
    """The outermost name is the symbol's, and a line of 0 has no file worth comparing."""
    names = [demangle_name(name) for name, _, _ in chain[:-1]] + [""]
    return [
        (name, file * bool(line), line) for name, (_, file, line) in zip(names, chain, strict=True)
    ]


def read_inline_chains() -> dict[int, Chain]:
    rows = read_rows("opannotate", "-d", "--inline")
    return {int(row["address"], 16): normalize_chain(parse_inline_chain(row)) for row in rows}


def assert_matches_addr2line(actual: dict[int, Chain], binary: Path, addresses: list[int]) -> None:
    """binutils 2.40 misreads parts of DWARF 5, so where it differs, LLVM is the reference."""
    assert sorted(actual) == addresses
    assert sum(len(chain) > 2 for chain in actual.values()) > len(actual) / 10
    for tool in ("addr2line", "llvm-addr2line"):
        expected = run_addr2line(binary, addresses, tool) if addresses else {}
        addresses = [
            address
            for address in addresses
            if actual[address] != normalize_chain(expected[address])
        ]
    assert [
        (hex(address), actual[address], normalize_chain(expected[address]))
        for address in addresses[:2]
    ] == []


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("compiler", ["g++", "clang++", "rustc"])
def test_lines_and_chains_are_those_of_addr2line(compiler, version, monkeypatch):
    monkeypatch.setenv("RUSTUP_HOME", _RUSTUP_HOME)
    rust_flags = ("-O", "-g", f"-Cdwarf-version={version}")
    binary = build_binary(
        compiler, *(rust_flags if compiler == "rustc" else ("-O2", f"-gdwarf-{version}"))
    )
    addresses = sample_addresses(binary, ADDRESS_COUNT)
    run_checked("opstore", "import", build_recording_at(binary, addresses).write())
    assert_matches_addr2line(read_inline_chains(), binary, addresses)


@pytest.mark.parametrize("version", [4, 5])
def test_repacked_debug_information_reads_the_same(version):
    plain = build_binary("g++", "-O2", f"-gdwarf-{version}", name="plain")
    addresses = sample_addresses(plain, 1000)
    for name in ("zlib", "zlib-gnu", "zstd"):
        capture_output("objcopy", f"--compress-debug-sections={name}", plain, name)
    for name in ("dwz", "twin"):
        shutil.copy(plain, name)
    capture_output("dwz", "-m", plain.with_name("shared.debug"), "dwz", "twin")
    for name in ("zlib", "zlib-gnu", "zstd", "dwz"):
        recording_path = build_recording_at(plain.with_name(name), addresses).write(f"{name}.data")
        run_checked("opstore", "import", recording_path, "--name", name)
        Path(name).unlink()
        if name == "dwz":
            Path("shared.debug").unlink()
        assert_matches_addr2line(read_inline_chains(), plain, addresses)


@pytest.mark.parametrize(
    ("compiler", "version", "dwp_tool"), [("g++", 4, "dwp"), ("clang++", 5, "llvm-dwp")]
)
def test_split_dwarf_is_read_from_objects_and_packages(compiler, version, dwp_tool):
    binary = build_binary(compiler, "-O2", f"-gdwarf-{version}", "-gsplit-dwarf")
    addresses = sample_addresses(binary, 1000)
    expected = run_addr2line(binary, addresses, "llvm-addr2line")
    assert max(map(len, expected.values())) > 3
    recording_path = build_recording_at(binary, addresses).write()
    run_checked("opstore", "import", recording_path, "--name", "objects")
    capture_output(dwp_tool, "-e", binary, "-o", "package")
    next(Path().glob("*.dwo")).unlink()
    assert read_inline_chains() == {
        address: normalize_chain(chain) for address, chain in expected.items()
    }

    shutil.rmtree(Path("../store"))
    Path("package").rename("app.dwp")
    run_checked("opstore", "import", recording_path, "--name", "package")
    Path("app.dwp").unlink()
    assert read_inline_chains() == {
        address: normalize_chain(chain) for address, chain in expected.items()
    }


def test_split_dwarf_5_of_gcc_reads_as_the_same_code_unsplit():
    unsplit_binary = build_binary("g++", "-O2", "-gdwarf-5", name="whole")
    split_binary = build_binary("g++", "-O2", "-gdwarf-5", "-gsplit-dwarf")
    assert list_function_ranges(split_binary) == list_function_ranges(unsplit_binary)
    addresses = sample_addresses(unsplit_binary, 1000)
    run_checked("opstore", "import", build_recording_at(split_binary, addresses).write())
    assert_matches_addr2line(read_inline_chains(), unsplit_binary, addresses)


def test_sessions_are_summed_by_address_line_and_inlined_function():
    binary = build_binary("clang++", "-O2", "-g")
    candidate_addresses = sample_addresses(binary, 300)
    chains = run_addr2line(binary, candidate_addresses, "llvm-addr2line")
    counts = Counter()
    for index in range(3):
        addresses = random.Random(index).choices(candidate_addresses, k=200)
        counts.update(addresses)
        run_checked(
            "opstore",
            "import",
            build_recording_at(binary, addresses).write(),
            "--name",
            f"run-{index}",
        )
    run_checked("opstore", "freeze", "run-1")

    by_address = sum_by_key(read_rows("opannotate", "run-*", "-d"), "address")
    assert {int(address, 16): samples for address, samples in by_address.items()} == counts
    by_line = sum_by_key(read_rows("opannotate", "run-*", "--lines"), "line")
    assert by_line == Counter(chains[address][0][2] for address in counts.elements())
    session_rows = [
        row for index in range(3) for row in read_rows("opannotate", f"run-{index}", "--inline")
    ]
    assert sum_by_key(read_rows("opannotate", "run-*", "--inline"), "symbol") == sum_by_key(
        session_rows, "symbol"
    )


def test_a_build_keeps_each_sessions_names_when_only_one_had_its_debug_file():
    binary = build_binary("g++", "-O2", "-g")
    main = list_function_ranges(binary)["main"].start
    debug = split_debug_file(binary, Path("elsewhere") / "app.debug")
    recording_path = build_recording_at(binary, [main]).write()
    run_checked("opstore", "import", recording_path, "--name", "run-0")
    copy_to(debug, get_build_id_path(Path("debug"), binary))
    run_checked(
        "opstore",
        "import",
        recording_path,
        "--name",
        "run-1",
        "--debug-dir",
        "debug",
        "--allow-duplicates",
    )
    by_symbol = sum_by_key(read_rows("opannotate", "run-*"), "symbol")
    assert by_symbol["main"] == 1 and len(by_symbol) == 2
    assert sum_by_key(read_rows("opannotate", "run-*", "-d"), "symbol") == by_symbol


def test_code_inlined_into_a_nested_function_has_its_chain():
    Path("nested.c").write_text(
        "volatile int sink;\n"
        "static inline __attribute__((always_inline)) void store(int x) { sink = x; }\n"
        "int outer(int count) {\n"
        "  __attribute__((noinline)) void nested(int x) { store(x * count); }\n"
        "  nested(1), nested(2);\n"
        "  return 0;\n"
        "}\n"
        "int main(int count) { return outer(count); }\n"
    )
    capture_output("gcc", "-O1", "-g", "-fno-inline", "nested.c", "-o", "app")
    binary = Path("app").resolve()
    ranges = list_function_ranges(binary)
    (addresses,) = [list(span) for name, span in ranges.items() if name.startswith("nested")]
    run_checked("opstore", "import", build_recording_at(binary, addresses).write())
    expected = run_addr2line(binary, addresses, "llvm-addr2line")
    assert max(map(len, expected.values())) == 2
    assert read_inline_chains() == {
        address: normalize_chain(chain) for address, chain in expected.items()
    }
