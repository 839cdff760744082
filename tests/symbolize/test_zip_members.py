"""Libraries that are mapped from inside a zip file."""

import hashlib
import struct
import zipfile
from pathlib import Path

import pytest

from tests.support.binaries import compile_source, find_address
from tests.support.commands import count_by_symbol, read_rows, run_checked
from tests.support.programs import capture_output, compile_program
from tests.support.recorders import run_recorder

_SOURCE = "void NAME(void) {\n for (volatile int index = 0; index < 60000000; index++) {}\n}\n"
_NAMES = ("first", "second")
_PAGE_SIZE = 4096


@pytest.fixture
def command(project):
    """Writes app.apk with two page-aligned libraries, and returns a command that runs both."""
    arguments = [compile_program("zipped.c", project), project / "app.apk"]
    with zipfile.ZipFile("app.apk", "w") as archive:
        archive.writestr("manifest", "text" * 99, zipfile.ZIP_DEFLATED)
        for name in _NAMES:
            flags = "-g", "-shared", "-fPIC", f"-DNAME={name}"
            library = compile_source(_SOURCE, project / f"{name}.so", *flags)
            entry = zipfile.ZipInfo(f"lib/{library.name}")
            padding = -(archive.fp.tell() + 34 + len(entry.filename)) % _PAGE_SIZE
            entry.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
            archive.writestr(entry, library.read_bytes())
            # These libraries have their text in one page, at an address equal to its offset.
            offset = archive.fp.tell() - entry.file_size + find_address(library, name)
            arguments += [offset - offset % _PAGE_SIZE, _PAGE_SIZE, offset]
    return arguments


def record_command(command, *options):
    capture_output(
        "perf", "record", "-N", "-e", "cpu-clock:u", "-o", "perf.data", *options, "--", *command
    )


def assert_members_are_named(project, *selection):
    rows = read_rows("opannotate", *selection, "--lines", "-i", "first", "-i", "second")
    assert {(row["image"], row["symbol"], row["file"]) for row in rows} == {
        (f"{project}/app.apk!/lib/{name}.so", name, f"{project}/{name}.c") for name in _NAMES
    }
    assert sum(row["percent"] for row in rows) > 80


@pytest.mark.parametrize("recorder", ["perf", "opstore"])
def test_members_are_named_and_kept(command, project, store, recorder):
    if recorder == "perf":
        record_command(command)
        assert_members_are_named(project, "perf.data")
        run_checked("opstore", "import", "perf.data", "--name", "s")
    else:
        run_recorder("--name", "s", "--", *command)
    Path("app.apk").unlink()
    for name in _NAMES:
        content = Path(f"{name}.so").read_bytes()
        Path(f"{name}.so").unlink()
        assert (store / "kept" / hashlib.sha256(content).hexdigest()).read_bytes() == content
    run_checked("opstore", "symbolize", "s")
    assert_members_are_named(project, "s")
    assert "ret" in run_checked("opannotate", "s", "--assembly", "-i", "second").out


def test_stacks_are_unwound_through_a_member(command):
    record_command(command, "-F", "300", "--call-graph", "dwarf")
    rows = read_rows("opannotate", "perf.data", "--inclusive")
    assert next(row["total_percent"] for row in rows if row["symbol"] == "main") > 80


def test_a_replaced_zip_file_is_used_only_through_a_copy(command, project):
    record_command(command)
    Path("old").mkdir()
    content = Path("app.apk").rename("old/app.apk").read_bytes()
    Path("app.apk").write_bytes(content.replace(b"first", b"wrong"))
    assert not {"first", "second", "wrong"} & set(count_by_symbol("perf.data"))
    run_checked("opstore", "import", "perf.data", "--name", "s", "--debug-dir", "old")
    assert_members_are_named(project, "s")
