"""DWARF 5 supplementary files, BOLT's line tables, and debuginfod's client conventions."""

import shutil
from pathlib import Path

import pytest

from tests.support.binaries import (
    compile_source,
    copy_to,
    find_address,
    lookup_names,
    preserve_build_time,
    read_build_id,
    split_debug_file,
    write_recording_at,
)
from tests.support.commands import count_by_symbol, read_rows
from tests.support.programs import capture_output

SOURCE = """
volatile long sink;
static inline __attribute__((always_inline)) void inner(void) { sink += 3; }
__attribute__((noinline)) static void outer(void) { inner(); }
int main(void) { outer(); }
"""

# One DWARF 5 unit whose line table lists only file 0, with a row that never sets the file.
BOLT_STYLE_ASSEMBLY = """
.text
.globl main
.type main, @function
main: ret
.size main, 1
.section .debug_abbrev
.byte 1, 0x11, 0, 0x10, 0x17, 0x11, 0x01, 0x12, 0x0b, 0, 0, 0
.section .debug_info
.long 2f - 1f
1: .short 5
.byte 1, 8
.long 0
.byte 1
.long 0
.quad main
.byte 1
2:
.section .debug_line
.long 3f - 1f
1: .short 5
.byte 8, 0
.long 3f - 2f - 18
2: .byte 1, 1, 1, -5, 14, 13, 0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1
.byte 1, 1, 0x08, 1
.asciz "/src"
.byte 1, 1, 0x08, 1
.asciz "bolted.c"
.byte 0, 9, 2
.quad main
.byte 25, 1, 2, 1, 0, 1, 1
3:
.section .note.GNU-stack
"""


@pytest.mark.parametrize("is_same_build", [True, False])
def test_dwarf_5_supplementary_file_is_followed_if_its_checksum_matches(is_same_build, project):
    def compress_dwarf(name, source):
        binary = compile_source(source, project / name, "-g", "-O1")
        with preserve_build_time(binary):
            twin = shutil.copy(binary, project / f"{name}-twin")
            capture_output("dwz", "-5", "-m", project / "common.sup", binary, twin)
        return binary

    binary = compress_dwarf("app", SOURCE)
    if not is_same_build:
        compress_dwarf("other", SOURCE.replace("inner", "wrong"))
    recording = write_recording_at(binary, {find_address(binary, "outer"): 1})
    assert list(count_by_symbol(recording, "--inline")) == [
        "inner" if is_same_build else "[inlined]"
    ]


def test_rows_of_file_1_belong_to_file_0_if_that_is_the_only_one(project):
    Path("bolted.s").write_text(BOLT_STYLE_ASSEMBLY)
    capture_output("gcc", "bolted.s", "-o", binary := project / "app")
    [row] = read_rows(
        "opannotate", write_recording_at(binary, {find_address(binary, "main"): 1}), "--lines"
    )
    assert (row["file"], row["line"]) == ("/src/bolted.c", 8)


@pytest.fixture
def served_binary(project):
    """A stripped binary, the address of `outer`, and the URL of a server that has its debug file."""
    binary = compile_source(SOURCE, project / "app", "-g")
    address, debug = (
        find_address(binary, "outer"),
        split_debug_file(binary, project / "hidden/file"),
    )
    copy_to(debug, project / f"server/buildid/{read_build_id(binary)}/debuginfo")
    return binary, address, (project / "server").as_uri()


@pytest.mark.parametrize(
    ("urls", "timeout", "is_named"),
    [
        ("{}", "0", True),
        ("{}", "-1", True),
        ("ima:enforcing {}", "5", False),
        ("ima:enforcing file:///absent ima:ignore {}", "5", True),
    ],
)
def test_server_list_and_timeout(urls, timeout, is_named, served_binary, monkeypatch):
    binary, address, url = served_binary
    monkeypatch.setenv("DEBUGINFOD_URLS", urls.format(url))
    monkeypatch.setenv("DEBUGINFOD_TIMEOUT", timeout)
    assert (lookup_names(binary, [address]) == {address: "outer"}) == is_named


def test_the_cache_is_shared_with_elfutils(served_binary, project, monkeypatch):
    binary, address, url = served_binary
    monkeypatch.setenv("DEBUGINFOD_URLS", url)
    assert lookup_names(binary, [address]) == {address: "outer"}
    shutil.rmtree(project / "server")
    cached_path = capture_output("debuginfod-find", "debuginfo", read_build_id(binary)).strip()
    assert b"outer" in Path(cached_path).read_bytes()
    assert lookup_names(binary, [address]) == {address: "outer"}
