"""The log of candidate files, their descriptors, and the errors that count as a malformed file."""

import logging
import os

import pytest

from opstore.binary.dwarf.units import DebugFile
from opstore.binary.elf import Elf
from opstore.errors import FormatError
from opstore.model.host import RecordingHost
from opstore.model.image import Image
from opstore.symbolize.binary_match import find_binary
from opstore.symbolize.elf import ElfImage
from opstore.symbolize.image_files import ImageFiles
from opstore.symbolize.kernel import KernelSymbolizer
from opstore.symbolize.perf_map import create_perf_map_lookup
from opstore.symbolize.search_paths import SymbolSearchPaths, select_by_build_id
from tests.support.binaries import read_build_id, split_debug_file
from tests.support.elf import Binary
from tests.support.programs import compile_program


@pytest.fixture(autouse=True)
def debug_logging(caplog):
    caplog.set_level(logging.DEBUG, "opstore")


def test_binary_candidates_are_logged(project, caplog):
    (project / "copies").mkdir()
    original = Binary(project / "copies/app", ["old"]).write()
    rebuilt = Binary(project / "app", ["new"]).write()
    image = Image(str(rebuilt.path), "file", build_id=original.build_id.hex())
    search_paths = SymbolSearchPaths(debug_dirs=[str(project / "copies")])
    find_binary(image, RecordingHost(), search_paths).close()
    assert (
        f"rejected binary '{rebuilt.path}': its build-id is '{rebuilt.build_id.hex()}'"
        in caplog.text
    )
    assert f"accepted binary '{original.path}'" in caplog.text


def test_debug_file_candidates_are_logged(project, caplog):
    path = compile_program("spin.c", project)
    debug_path = split_debug_file(path, project / "other.sym")
    (project / "spin.debug").write_text("text")
    search_paths = SymbolSearchPaths(debug_dirs=[str(project)])
    search_paths.find_debug_file(str(path), read_build_id(path), None).close()
    assert f"rejected file '{path}.debug': not an ELF file" in caplog.text
    assert f"rejected debug file '{path}': it has neither" in caplog.text
    assert f"accepted debug file '{debug_path}': its build-id matches" in caplog.text


@pytest.mark.parametrize(("address", "verdict"), [(0, "rejected"), (0x1000, "accepted")])
def test_kallsyms_candidates_are_logged(address, verdict, project, caplog):
    (project / "kallsyms").write_text(f"{address:016x} T _stext\n")
    symbolizer = KernelSymbolizer(RecordingHost(), SymbolSearchPaths(kallsyms="kallsyms"))
    symbolizer.find_table(Image("[kernel]", "kernel"))
    assert f"{verdict} kallsyms 'kallsyms'" in caplog.text


def test_perf_map_candidates_are_logged(project, caplog):
    (project / "perf-10.map").write_text("1000 10 function\n")
    search_paths = SymbolSearchPaths(debug_dirs=["missing", "."])
    create_perf_map_lookup(
        Image("[anon]", "anon").with_mapping(pid=10), RecordingHost(), search_paths
    )
    assert "rejected perf map 'missing/perf-10.map': it is missing" in caplog.text
    assert "accepted perf map './perf-10.map'" in caplog.text


def test_rejected_candidate_is_closed_while_still_referenced(project):
    candidate = Elf.open(str(Binary(project / "app", ["main"]).write().path))
    descriptor = candidate.descriptor
    assert select_by_build_id("binary", iter([candidate]), "ab" * 20) is None
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


@pytest.mark.parametrize("error_type", [TypeError, KeyError, ZeroDivisionError])
def test_bug_is_not_reported_as_a_malformed_binary(error_type, project, monkeypatch):
    def raise_error(*_arguments):
        raise error_type

    monkeypatch.setattr("opstore.symbolize.elf.ElfSymbols", raise_error)
    files = ImageFiles(SymbolSearchPaths(), lambda _: None)
    with pytest.raises(error_type):
        ElfImage(Image("app", "file"), None, None, files, None)


def test_attribute_of_the_wrong_form_class_is_a_format_error(project):
    low_pc, high_pc, address_form, string_form = 0x11, 0x12, 0x01, 0x08
    with Elf.open(str(compile_program("spin.c", project))) as elf:
        unit = DebugFile(elf).get_unit(0)
        with pytest.raises(FormatError, match="DW_AT_high_pc has invalid form 0x8, with value 'x'"):
            unit.read_ranges({low_pc: (address_form, 4096), high_pc: (string_form, "x")})
