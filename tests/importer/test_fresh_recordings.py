"""Programs compiled and recorded here, against perf and binutils."""

import hashlib
import re
from pathlib import Path

import pytest

from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    read_rows,
    run_checked,
    sum_by_key,
)
from tests.support.machine import require_program
from tests.support.programs import (
    capture_output,
    compile_program,
    count_perf_symbols,
    record_with_perf,
    run_perf_report,
)

SPIN_FUNCTIONS = ("hot", "warm", "cool")


def select_spin_counts(counts: dict[str, int]) -> dict[str, int]:
    """Return the counts of `SPIN_FUNCTIONS`. perf misattributes some PLT and start-up samples."""
    return {name: counts[name] for name in SPIN_FUNCTIONS}


def read_symbol_addresses(binary: Path) -> dict[str, int]:
    lines = map(str.split, capture_output("nm", "--defined-only", binary).splitlines())
    return {name: int(address, 16) for address, _, name in lines}


@pytest.mark.parametrize(
    "flags", ["", "-no-pie", "-static", "-m32", "-fuse-ld=lld", "-fuse-ld=mold"]
)
def test_symbol_counts_match_perf(flags, recorded, imported):
    if flags.startswith("-fuse-ld="):
        require_program(f"ld.{flags.partition('=')[2]}")
    binary, data_path = recorded("spin.c", tuple(flags.split()))
    imported("s", data_path)
    assert select_spin_counts(count_by_symbol(f"image:{binary}")) == select_spin_counts(
        count_perf_symbols(data_path, binary)
    )


@pytest.mark.parametrize("option", ["-g", "-z", "--threads", "--call-graph=dwarf,1024"])
def test_counts_match_perf_for_each_record_option(option, recorded):
    binary, data_path = recorded("spin.c", options=(option,))
    run_checked("opstore", "import", data_path)
    assert select_spin_counts(count_by_symbol()) == select_spin_counts(
        count_perf_symbols(data_path, binary)
    )


def test_image_counts_match_perf(recorded):
    _, data_path = recorded("spin.c")
    actual = {(Path(image).name,): count for image, count in count_by_image(data_path).items()}
    assert actual == run_perf_report(data_path, "dso")


def test_thread_counts_match_perf(recorded):
    _, data_path = recorded("spin.c")
    actual = sum_by_key(read_rows("optime", data_path, "--by", "tid,comm"), "tid", "comm")
    assert {(f"{tid}:{comm}",): count for (tid, comm), count in actual.items()} == run_perf_report(
        data_path, "pid"
    )


def test_leader_sampling_gives_each_member_perfs_periods(recorded):
    options = ("--no-inherit",)
    _, data_path = recorded("spin.c", options=options, events="{cpu-clock,task-clock}:Su")
    lines = capture_output("perf", "script", "-i", data_path, "-F", "period,event").splitlines()
    expected = [{"period": int(period), "event": event} for period, event in map(str.split, lines)]
    actual = read_rows("optime", data_path)
    for row in expected + actual:
        row["event"] = row["event"].partition(":")[0]
    assert len(actual) >= 2
    assert sum_by_key(actual, "event", of="period") == sum_by_key(expected, "event", of="period")


def test_addresses_match_objdump(recorded):
    binary, data_path = recorded("spin.c")
    listing = capture_output("objdump", "--disassemble=hot", binary)
    table = read_rows("opannotate", data_path, "-d", "-i", "hot")
    assert {row["address"] for row in table} <= set(re.findall(r"^ +(\w+):", listing, re.M))
    assert sum_by_key(table, "symbol") == {"hot": count_perf_symbols(data_path, binary)["hot"]}


def test_cpp_names_match_cxxfilt(recorded):
    binary, data_path = recorded("shapes.cpp")
    mangled = {
        name: count
        for name, count in count_perf_symbols(data_path, binary).items()
        if "shapes" in name
    }
    names = capture_output("c++filt", *mangled).splitlines()
    assert len(names) == 3
    assert count_by_symbol(data_path, "-i", "shapes::*") == dict(
        zip(names, mangled.values(), strict=True)
    )


def test_stripped_functions_are_named_by_their_addresses(recorded, project):
    binary = compile_program("spin.c", project)
    start_addresses = read_symbol_addresses(binary)
    capture_output("strip", binary)
    counts = count_by_symbol(record_with_perf(binary), f"image:{binary}")
    assert set(list(counts)[:3]) == {f"sub_{start_addresses[name]:x}" for name in SPIN_FUNCTIONS}


def test_import_keeps_the_binary_and_its_source(recorded, project, store):
    (project / ".git").mkdir()
    binary = compile_program("spin.c", project)
    run_checked("opstore", "import", record_with_perf(binary))
    for original in (binary, project / "spin.c"):
        blob_path = store / "kept" / hashlib.sha256(original.read_bytes()).hexdigest()
        assert blob_path.read_bytes() == original.read_bytes()
        assert not blob_path.samefile(original)


def test_sources_are_kept_only_beneath_the_source_root(recorded, project, store):
    binary, data_path = recorded("spin.c")
    blob_path = store / "kept" / hashlib.sha256(binary.with_suffix(".c").read_bytes()).hexdigest()
    run_checked("opstore", "import", data_path, "--source-root", project)
    assert not blob_path.exists()
    run_checked("opstore", "import", data_path, "--source-root", binary.parent)
    assert blob_path.exists()
