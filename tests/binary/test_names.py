"""Symbol names, from binaries built with known contents."""

import hashlib
from pathlib import Path

import pytest

from tests.support.commands import count_by_symbol, read_rows, run_checked
from tests.support.elf import Binary
from tests.support.machine import DEMO
from tests.support.perfdata import build_binary_recording


@pytest.mark.parametrize(
    ("mangled", "name"),
    [
        ("_ZN3geo5Point4moveEii", "geo::Point::move(int, int)"),
        ("_ZNK3geo3BoxIdE4areaEv", "geo::Box<double>::area() const"),
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("_RNvNtCs1234_7mycrate3foo3bar", "mycrate::foo::bar"),
        ("_Znot_mangled", "_Znot_mangled"),
        ("f", "f"),
    ],
)
def test_names_are_demangled(mangled, name, project):
    binary = Binary(project / "app", [mangled]).write()
    [symbol] = count_by_symbol(build_binary_recording(binary, {mangled: 1}).write())
    assert symbol.removesuffix("::h0123456789abcdef") == name


def test_address_past_a_symbols_end_is_not_that_symbol(project):
    recording = build_binary_recording(Binary(project / "app", ["only"]).write(), {}, start=0x10000)
    recording.add_sample(10, 0x1003F)
    recording.add_sample(10, 0x10040, count=2)
    assert count_by_symbol(recording.write()) == {"only": 1, "[unknown]": 2}


def test_functions_with_the_same_name_are_distinct(project):
    recording = build_binary_recording(
        Binary(project / "app", ["twin", "twin"]).write(), {}, start=0x10000
    )
    recording.add_sample(10, 0x10000, count=2)
    recording.add_sample(10, 0x10040)
    table = read_rows("opannotate", recording.write())
    assert [(row["symbol"], row["samples"]) for row in table] == [("twin", 2), ("twin", 1)]


def test_binary_rebuilt_after_import_keeps_the_recorded_names(project, store, imported):
    binary = Binary(project / "app", ["old"]).write()
    original = binary.path.read_bytes()
    imported("s", build_binary_recording(binary, {"old": 3}).write())
    Binary(binary.path, ["new"]).write()
    assert count_by_symbol() == count_by_symbol("pid:10") == {"old": 3}
    assert (store / "kept" / hashlib.sha256(original).hexdigest()).read_bytes() == original


def test_binary_rebuilt_before_import_gives_a_reason_and_no_names(project, store):
    data = build_binary_recording(Binary(project / "app", ["old"]), {"old": 3}).write()
    Binary(project / "app", ["new"]).write()
    run_checked("opstore", "import", data, "--name", "s")
    assert count_by_symbol() == {"[unknown]": 3}
    [image] = read_rows("opstore", "info", "s", "--images")
    assert image["problem"]
    assert not list(store.glob("kept/*"))


def test_info_lists_each_images_build_id(project, imported):
    binary = Binary(project / "app", ["main"]).write()
    imported("s", build_binary_recording(binary, {"main": 3}).write())
    [image] = read_rows("opstore", "info", "s", "--images")
    assert (image["image"], image["samples"]) == (str(binary.path), 3)
    assert image["build_id"] == binary.build_id.hex()
    assert image["names_from"]
    assert not image["problem"]


def test_demo_recording_is_named_through_its_root(imported):
    lines = map(str.split, Path(DEMO, "expected.tsv").read_text().splitlines())
    imported("demo", DEMO / "perf.data", "--root", DEMO / "root")
    assert count_by_symbol("image:/opt/demo/demo") == {name: int(count) for name, count in lines}
