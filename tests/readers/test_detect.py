"""The reader registry, and the distinction between invalid input and a bug in a reader."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from opstore.convert.presymbolized import PresymbolizedLocations
from opstore.proto.pprof import Profile
from opstore.readers import detect
from opstore.readers.base import Reader, ReadOptions
from opstore.readers.input import Input
from tests.support.commands import run_expecting_error
from tests.support.programs import capture_output


def encode_pprof(function_id=1, mapping_id=0, name=1) -> bytes:
    profile = Profile(string_table=[b"", b"main"])
    profile.sample_type.add(type=1, unit=1)
    profile.function.add(id=1, name=name)
    profile.location.add(id=1, mapping_id=mapping_id).line.add(function_id=function_id)
    profile.sample.add(location_id=[1], value=[1])
    return profile.SerializeToString()


def test_one_module_and_one_registry_entry_add_a_format(monkeypatch):
    reader = Reader()
    module = SimpleNamespace(detect_reader=lambda probe: reader if probe.line == "NEW" else None)
    monkeypatch.setitem(sys.modules, "new_format", module)
    monkeypatch.setattr(detect, "READERS", (*detect.READERS, ("new_format", detect.InputKind.TEXT)))
    Path("input").write_text("NEW\n")
    with Input("input") as source:
        assert detect.create_reader(source, ReadOptions()) is reader


def test_text_input_loads_no_binary_or_directory_reader(project):
    (path := project / "input").write_text("main;work 3\n")
    script = (
        "import sys; from opstore.readers.detect import Input, ReadOptions, create_reader\n"
        "with Input(sys.argv[1]) as source: create_reader(source, ReadOptions())\n"
        "print(*sys.modules)"
    )
    modules = capture_output(sys.executable, "-c", script, path).split()
    assert "opstore.readers.folded" in modules
    for name in ("pprof", "oprofile", "perfdata.reader"):
        assert f"opstore.readers.{name}" not in modules


@pytest.mark.parametrize(
    ("field", "table"), [("function_id", "function"), ("mapping_id", "mapping"), ("name", "string")]
)
def test_undefined_pprof_id_is_reported_with_its_table(field, table):
    Path("input").write_bytes(encode_pprof(**{field: 9}))
    assert f"lacks the {table} 9" in run_expecting_error("opstore", "import", "input")


@pytest.mark.parametrize("data", [encode_pprof(), b"app 1 5.0: 1 cycles:\n"], ids=["pprof", "text"])
def test_key_error_in_a_reader_is_not_reported_as_invalid_input(data, monkeypatch):
    def raise_key_error(*_):
        raise KeyError("bug")

    monkeypatch.setattr(PresymbolizedLocations, "add_location", raise_key_error)
    Path("input").write_bytes(data)
    with Input("input") as source, pytest.raises(KeyError, match="bug"):
        list(detect.create_reader(source, ReadOptions()).read_blocks())
