"""The user's cache changes the speed of symbolization, and never a name."""

import os
import struct
import time
from pathlib import Path

import numpy as np
import pytest

from opstore.binary.elf import Elf
from opstore.binary.elf_symbols import ElfSymbols
from opstore.binary.kernel import Kallsyms, read_running_build_id
from opstore.binary.symbol_table import lookup_symbols
from opstore.model.host import RecordingHost
from opstore.model.image import Image
from opstore.symbolize import kernel, recording_clock
from opstore.symbolize.recording_clock import is_long_before_mapping
from opstore.symbolize.search_paths import SymbolSearchPaths
from tests.support.elf import FUNCTION_SIZE, Binary
from tests.support.machine import skip_or_fail
from tests.support.programs import capture_output

KERNEL_TEXT = 0xFFFFFFFF9A200000


def list_cache_entries():
    return list(Path.home().glob(".cache/opstore/*"))


def wait_for_file_identity():
    time.sleep(0.03)  # A file that changed in the last 20 ms has no identity.


def write_binary(prefix):
    binary = Binary(Path("app"), [f"{prefix}_{index}" for index in range(3000)]).write()
    wait_for_file_identity()
    return binary


def read_name_and_hash(binary):
    with Elf.open(str(binary.path)) as elf:
        addresses = np.array([binary.text_address + 7 * FUNCTION_SIZE], np.uint64)
        ((_, _, name),), _ = lookup_symbols(ElfSymbols(elf, None).iter_tables(), addresses)
        return name, elf.content_hash


def compute_sha256(binary):
    return capture_output("sha256sum", binary.path).split()[0]


def test_known_binary_is_neither_hashed_nor_parsed(monkeypatch):
    binary = write_binary("old")
    read_name_and_hash(binary)
    monkeypatch.delattr(Elf, "iter_chunks")
    monkeypatch.delattr("opstore.binary.elf_symbols.Symtab")
    assert read_name_and_hash(binary) == ("old_7", compute_sha256(binary))


def test_rebuilt_binary_with_the_same_inode_size_and_mtime_misses():
    binary = write_binary("old")
    read_name_and_hash(binary)
    status = binary.path.stat()
    write_binary("new")
    os.utime(binary.path, ns=(status.st_atime_ns, status.st_mtime_ns))
    wait_for_file_identity()
    assert read_name_and_hash(binary) == ("new_7", compute_sha256(binary))


def test_damaged_entries_are_ignored():
    binary = write_binary("old")
    read_name_and_hash(binary)
    entries = list_cache_entries()
    assert len(entries) == 2
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-1] + b"??")
    assert read_name_and_hash(binary) == ("old_7", compute_sha256(binary))


def test_unwritable_home_changes_no_name(monkeypatch):
    monkeypatch.setenv("HOME", "/proc/self")  # Even root cannot create a directory there.
    binary = write_binary("old")
    assert read_name_and_hash(binary) == ("old_7", compute_sha256(binary))


def write_kallsyms(path, is_hidden=False):
    symbols = {0: "T _stext", 0x100: "T schedule", 0x200: "t idle", 0x300: "D data"}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "".join(
            f"{0 if is_hidden else KERNEL_TEXT + offset:016x} {description}\n"
            for offset, description in symbols.items()
        )
    )
    wait_for_file_identity()


def lookup_kernel_name(build_id):
    symbolizer = kernel.KernelSymbolizer(RecordingHost(), SymbolSearchPaths())
    table, message = symbolizer.find_table(Image("[kernel]", "kernel", build_id=build_id))
    return table.names(table.find_rows(np.array([0x110], np.uint64)))[0] if table else message


@pytest.mark.parametrize("is_running", [True, False])
def test_kernel_entry_has_no_address_and_needs_visible_kallsyms(is_running, project, monkeypatch):
    if not (build_id := read_running_build_id()):
        skip_or_fail("the running kernel has no build-id")
    monkeypatch.setattr(kernel, "RUNNING_KALLSYMS", str(project / "kallsyms"))
    perf_copy = SymbolSearchPaths().get_perf_cache_path(build_id, "kallsyms")
    path = Path(kernel.RUNNING_KALLSYMS if is_running else perf_copy)
    write_kallsyms(path)
    assert lookup_kernel_name(build_id) == "schedule"

    (entry,) = list_cache_entries()
    address_prefix = KERNEL_TEXT >> 16
    for encoded in (b"%x" % address_prefix, struct.pack("<Q", KERNEL_TEXT)[2:]):
        assert encoded not in entry.read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(Kallsyms, "extract_kernel_data")
        assert lookup_kernel_name(build_id) == "schedule"

    write_kallsyms(path, is_hidden=True)
    assert "hides its addresses" in lookup_kernel_name(build_id)


def test_reboot_invalidates_the_kernel_entry(project, monkeypatch):
    if not (build_id := read_running_build_id()):
        skip_or_fail("the running kernel has no build-id")
    monkeypatch.setattr(kernel, "RUNNING_KALLSYMS", str(path := project / "kallsyms"))
    write_kallsyms(path)
    assert lookup_kernel_name(build_id) == "schedule"
    path.write_text(path.read_text().replace("schedule", "reordered"))
    monkeypatch.setattr(kernel, "read_boot_id", lambda: "another boot")
    assert lookup_kernel_name(build_id) == "reordered"


def test_cached_tables_equal_built_tables():
    """The shell has PLT stubs, aliases and FDEs, which the generated binaries lack."""

    def read_tables():
        with Elf.open(os.path.realpath("/bin/sh")) as elf:
            return [
                (
                    table.starts.tolist(),
                    table.ends.tolist(),
                    table.names(np.arange(len(table.ends))),
                )
                for table in ElfSymbols(elf, None).iter_tables()
            ]

    built_tables = read_tables()
    assert len(list_cache_entries()) == len(built_tables) == 4
    assert read_tables() == built_tables


def test_cached_clock_skew_dates_only_files_well_before_the_mapping():
    host = RecordingHost(os.uname().nodename, os.uname().release)
    host.last_time = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
    mapped_at = time.time_ns()
    host.ended_at = mapped_at + 5 * 10**9
    image = Image("app", "file").with_mapping(mapped_at=mapped_at, clock_time=host.last_time)

    def is_accepted(age_seconds):
        return is_long_before_mapping(mapped_at - age_seconds * 10**9, image, host, 0)

    assert not is_accepted(60)
    if recording_clock._measure_scheduler_clock_skew.__wrapped__() is None:
        skip_or_fail("this user may not open perf events")
    assert [is_accepted(age_seconds) for age_seconds in (60, 1, -60)] == [True, False, False]
