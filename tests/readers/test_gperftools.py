"""gperftools' binary CPU profiles."""

import re
import shutil
import struct
import time
from pathlib import Path

import pytest

from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    read_rows,
    run_expecting_error,
    sum_by_key,
)
from tests.support.machine import skip_or_fail
from tests.support.programs import capture_output, compile_program

WORDS = (0, 3, 0, 10000, 0, 5, 2, 0x1010, 0x3000, 2, 1, 0x3000, 0, 1, 0)
MAPS = b"1000-2000 r-xp 00001000 00:00 1 /opt/app\n2000-3000 r-xp 00000000 00:00 2  /opt/my lib\n"


@pytest.mark.parametrize("word_format", "QI")
def test_return_address_belongs_to_the_mapping_of_its_call(word_format):
    Path("in").write_bytes(struct.pack(f"<15{word_format}", *WORDS) + MAPS)
    assert count_by_image("in") == {"/opt/app": 5, "[unknown]": 2}
    totals = sum_by_key(read_rows("opannotate", "--inclusive", "in"), "image", of="total_period")
    assert totals["/opt/my lib"] == 50_000_000


@pytest.mark.parametrize("word_count", [4, 8, 12, 15])
def test_truncated_profile_is_refused(word_count):
    Path("in").write_bytes(struct.pack(f"<{word_count}Q", *WORDS[:word_count]))
    assert "memory map" in run_expecting_error("optime", "in")


def record_profile(project):
    """Write the profile `in`, and return the binary and the number of samples."""
    if "/" not in capture_output("gcc", "-print-file-name=libprofiler.so"):
        skip_or_fail("libprofiler is not installed")
    binary = compile_program("calls.c", project, "-Wl,--no-as-needed", "-lprofiler")
    output = capture_output("sh", "-c", f"CPUPROFILE=in CPUPROFILE_FREQUENCY=1000 {binary} 2>&1")
    return binary, int(re.search(r"= (\d+)/", output)[1])


def test_real_profile_is_named_until_its_binary_is_rebuilt(project):
    _, sample_count = record_profile(project)
    totals = sum_by_key(read_rows("opannotate", "--inclusive", "in"), "symbol", of="total_samples")
    assert sum(count_by_symbol("in").values()) == sample_count
    assert totals["main"] >= totals["spin"] > sample_count / 2
    compile_program("calls.c", project, "-O0")
    assert "spin" not in count_by_symbol("in")


@pytest.mark.parametrize("overwrites_file", [False, True])
def test_copy_with_a_new_mtime_does_not_date_a_rebuilt_binary(project, overwrites_file):
    if overwrites_file:
        Path("copy").touch()
    binary, _ = record_profile(project)
    Path("saved").mkdir()
    shutil.copy(binary, "saved")
    Path("other").mkdir()
    rebuilt = compile_program("calls.c", project / "other", "-O0", "-falign-functions=128")
    Path(binary).write_bytes(Path(rebuilt).read_bytes())  # The inode stays.
    shutil.copyfile("in", "copy")
    assert set(count_by_symbol("copy", f"image:{binary}")) == {"[unknown]"}
    assert "spin" in count_by_symbol("copy", "--debug-dir", "saved")


def test_copy_keeps_its_names_with_its_mtime_or_with_root(project):
    record_profile(project)
    time.sleep(0.05)  # File times are coarse: a copy in the same tick looks like a fresh write.
    assert "spin" in count_by_symbol(shutil.copy2("in", "preserved"))
    assert "spin" in count_by_symbol(shutil.copyfile("in", "copy"), "--root", "/")
