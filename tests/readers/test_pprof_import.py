"""Compares pprof imports with `go tool pprof` and with constructed messages."""

import gzip
import os
import re
import subprocess
from pathlib import Path

import pytest
import zstandard

from opstore.proto.pprof import Profile
from opstore.readers.pprof import PprofReader
from tests.support.children import assert_no_faults
from tests.support.commands import (
    count_by_symbol,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.machine import get_corpus_file, require_program
from tests.support.programs import SOURCES, capture_output, compile_program
from tests.test_fuzz import SEEDS, check_import, mutate_bytes

# Each test has a separate HOME, in which Go would rebuild its standard library.
_GO_ENVIRONMENT = dict(os.environ)


def run_go(*arguments: object, cwd: Path) -> str:
    command = [require_program("go"), *arguments]
    return subprocess.run(
        command, cwd=cwd, env=_GO_ENVIRONMENT, check=True, capture_output=True, text=True
    ).stdout


@pytest.fixture(scope="module")
def go_profile_directory(tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("go")
    run_go("run", SOURCES / "labelled.go", cwd=directory)
    return directory


def run_pprof_top(path: Path, *options: str, column: int = 0) -> dict[str, int]:
    text = run_go(
        "tool",
        "pprof",
        "-top",
        "-nodefraction=0",
        "-symbolize=none",
        *options,
        path,
        cwd=path.parent,
    )
    table = [line.split(None, 5) for line in text.partition("cum%\n")[2].splitlines()]
    counts = {
        re.sub(r" \(\S*inline\)", "", row[5]): int(row[column].rstrip("nsB")) for row in table
    }
    return {name: count for name, count in counts.items() if count}


def build_profile(types: list[str], samples: list[tuple]) -> Profile:
    """Locations 70 and 5 are `leaf` and `root`. A sample is its ids, values and labels."""
    profile = Profile(string_table=[b""])

    def add_string(text: str) -> int:
        profile.string_table.append(text.encode())
        return len(profile.string_table) - 1

    for name, unit in (sample_type.split("/") for sample_type in types):
        profile.sample_type.add(type=add_string(name), unit=add_string(unit))
    for location_id, name in ((70, "leaf"), (5, "root")):
        profile.function.add(id=location_id, name=add_string(name), filename=add_string("a.c"))
        profile.location.add(id=location_id).line.add(function_id=location_id, line=location_id)
    for location_ids, values, labels in samples:
        sample = profile.sample.add(location_id=location_ids, value=values)
        for key, value in labels.items():
            sample.label.add(
                key=add_string(key),
                **{"num": value} if isinstance(value, int) else {"str": add_string(value)},
            )
    return profile


def write_profile(profile: Profile) -> str:
    Path("p.pb").write_bytes(profile.SerializeToString())
    return "p.pb"


def build_mixed_profile() -> Profile:
    samples = [
        ([70, 5], [2, 2**40, 0], {"tid": 7, "job": "a"}),
        ([5], [3, 30, 9], {"job": "b"}),
        ([], [1, 10, 0], {}),
    ]
    return build_profile(["samples/count", "cpu/nanoseconds", "faults/count"], samples)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstandard.compress])
def test_corpus_profile_has_expected_counts(compress, imported):
    Path("f").write_bytes(
        compress(gzip.decompress(get_corpus_file("pprof/sample.pb.gz").read_bytes()))
    )
    imported("s", "f")
    assert sum_by_key(read_rows("optime", "s"), "event", "unit") == {("cpu", "nanoseconds"): 176}
    table = read_rows("opannotate", "s", "--inline", "--inclusive")
    assert [sum_by_key(table, "symbol")[name] for name in ("runtime.mapiternext", "math.Abs")] == [
        128,
        11,
    ]
    assert sum_by_key(table, "symbol", of="total_samples")["runtime.mapiternext"] == 137


def test_go_cpu_profile_matches_pprof(go_profile_directory):
    path = go_profile_directory / "cpu.pb.gz"
    run_checked("opstore", "import", path, "--name", "s")
    assert "main.scramble" in count_by_symbol("s", "--inline")
    assert count_by_symbol("s") == run_pprof_top(path, "-sample_index=samples", "-noinlines")
    totals = sum_by_key(
        read_rows("opannotate", "s", "--inline", "--inclusive"), "symbol", of="total_period"
    )
    assert totals == run_pprof_top(path, "-unit=ns", column=3)
    red_tenant_counts = run_pprof_top(path, "-sample_index=samples", "-tagfocus=tenant=red")
    assert count_by_symbol("s", "--inline", "label:tenant=red") == red_tenant_counts


def test_go_heap_profile_matches_pprof(go_profile_directory):
    path = go_profile_directory / "heap.pb.gz"
    events = {"alloc_objects", "alloc_space", "inuse_objects", "inuse_space"}
    assert sum_by_key(read_rows("optime", path), "event").keys() == events
    table = read_rows("opannotate", path, "--inline", "event:inuse_space")
    assert sum_by_key(table, "symbol", of="period") == run_pprof_top(
        path, "-inuse_space", "-unit=B"
    )


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_types_labels_and_empty_stacks_are_imported(batch_size, imported, monkeypatch):
    monkeypatch.setattr(PprofReader, "batch_samples", batch_size)
    imported("s", write_profile(build_mixed_profile()))
    assert {
        (row["event"], row["symbol"]): (row["samples"], row["period"])
        for row in read_rows("opannotate", "s")
    } == {
        ("cpu", "leaf"): (2, 2**40),
        ("cpu", "root"): (3, 30),
        ("cpu", "[unknown]"): (1, 10),
        ("faults", "root"): (9, 9),
    }
    assert count_by_symbol("s", "tid:7") == count_by_symbol("s", "label:job=a") == {"leaf": 2}
    assert sum_by_key(read_rows("opannotate", "s", "--lines", "tid:7"), "file", "line") == {
        ("a.c", 70): 2
    }


@pytest.mark.parametrize("is_same_build", [True, False])
def test_addresses_are_symbolized_only_from_a_matching_build(is_same_build, project):
    binary = compile_program("spin.c", project)
    build_id = re.search(r"Build ID: (\w+)", capture_output("readelf", "-n", binary))[1]
    address = int(re.search(r"(\w+) T main\n", capture_output("nm", binary))[1], 16)
    profile = build_profile(["samples/count"], [([9], [4], {})])
    string_index = len(profile.string_table)
    profile.string_table.extend(
        [bytes(binary), (build_id if is_same_build else "ab" * 20).encode()]
    )
    profile.mapping.add(
        id=1,
        memory_start=0x55001000,
        file_offset=0x1000,
        filename=string_index,
        build_id=string_index + 1,
    )
    profile.location.add(id=9, mapping_id=1, address=0x55000000 + address)
    assert count_by_symbol(write_profile(profile)) == {"main" if is_same_build else "[unknown]": 4}


@pytest.mark.parametrize(
    ("location_ids", "values", "message"),
    [
        ([6], [1], "lacks the location 6"),
        ([5], [-1], "negative"),
        ([5], [1, 1], "one value for each"),
    ],
)
def test_invalid_samples_are_rejected(location_ids, values, message):
    assert message in run_expecting_error(
        "opstore",
        "import",
        write_profile(build_profile(["samples/count"], [(location_ids, values, {})])),
    )


def test_fuzzed_profiles_do_not_crash(store):
    seed_inputs = [
        build_mixed_profile().SerializeToString(),
        gzip.decompress(get_corpus_file("pprof/sample.pb.gz").read_bytes()),
    ]

    def check_seed(seed: int) -> None:
        Path("f").write_bytes(mutate_bytes(seed_inputs[seed % 2], seed))
        check_import(store, "f")

    assert_no_faults(check_seed, range(3 * len(SEEDS)))
