"""Text that a process moved to anonymous memory is named only if it equals the file's."""

import subprocess

import pytest

from tests.support.commands import read_rows
from tests.support.programs import compile_program
from tests.support.recorders import run_recorder, start_process


@pytest.fixture(scope="module", params=["-pie", "-no-pie"])
def binary(request, tmp_path_factory):
    flags = request.param, "-fno-toplevel-reorder", "-Wl,-z,max-page-size=0x200000"
    return compile_program("remapped.c", tmp_path_factory.mktemp("remapped"), *flags)


def read_top_function():
    row = read_rows("opannotate")[0]
    assert row["percent"] > 80
    return row["image"], row["symbol"]


def test_text_that_moves_during_the_recording_is_named(binary):
    run_recorder("--", binary, stdin=subprocess.DEVNULL)
    assert read_top_function() == (str(binary), "moved")


@pytest.mark.parametrize("is_modified", [False, True])
def test_text_that_moved_earlier_is_named_unless_modified(binary, is_modified):
    with start_process(binary, *["modify"] * is_modified) as process:
        assert process.read_line() == "moved"
        run_recorder("-p", process.pid, "--duration", "200ms")
    expected = ("[anon]", "[unknown]") if is_modified else (str(binary), "moved")
    assert read_top_function() == expected
