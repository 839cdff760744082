"""Names in the kernel and its modules."""

import os
import subprocess
from pathlib import Path

import pytest

from opstore.model.host import RecordingHost
from tests.support.binaries import get_image_info
from tests.support.commands import count_by_symbol, read_rows, run_checked, sum_by_key
from tests.support.elf import Binary
from tests.support.machine import require_program, skip_or_fail
from tests.support.perfdata import KERNEL_MODE, KERNEL_TEXT, MMAP, Recording
from tests.support.programs import run_perf_report

TEXT_SIZE = 1 << 24
MODULE = 0xFFFFFFFFC0400000


def write_kallsyms(slide=0, text_size=TEXT_SIZE, hidden=False):
    """Write the kallsyms of a boot with KASLR offset `slide`, and return its path."""
    text, module = KERNEL_TEXT + slide, MODULE + 2 * slide
    lines = [
        (text, "T _text"),
        (text, "T _stext"),
        (text + 0x100, "T schedule"),
        (text + 0x200, "t idle"),
        (text + text_size, "T _etext"),
        (module, "t nf_first\t[nf_nat]"),
        (module + 0x80, "t nf_second\t[nf_nat]"),
    ]
    Path("kallsyms").write_text(
        "".join(f"{address * (not hidden):016x} {description}\n" for address, description in lines)
    )
    return "kallsyms"


@pytest.fixture
def foreign_recording(project):
    recording = Recording()
    recording.map_kernel()
    path = b"/lib/modules/6.1.0/nf-nat.ko.xz".ljust(40, b"\0")
    recording._add_sideband(
        MMAP, recording.pack("iIQQQ", -1, 0, MODULE, 0x4000, 0) + path, 0, 0, KERNEL_MODE
    )
    recording.add_exec(10, "app")
    recording.add_sample(10, KERNEL_TEXT + 0x110, count=3)
    recording.add_sample(10, MODULE + 0x90, count=2)
    return recording.write()


def count_by_image_and_symbol():
    return sum_by_key(read_rows("opannotate"), "image", "symbol")


UNNAMED = {("[kernel]", "[unknown]"): 3, ("[nf_nat]", "[unknown]"): 2}
NAMED = {("[kernel]", "schedule"): 3, ("[nf_nat]", "nf_second"): 2}


def test_another_kernel_is_named_only_from_its_kallsyms(foreign_recording, imported):
    imported("s", foreign_recording)
    assert count_by_image_and_symbol() == UNNAMED
    assert "--kallsyms" in get_image_info("[kernel]")["problem"]
    assert (
        "named 5 "
        in run_checked("opstore", "symbolize", "--kallsyms", write_kallsyms(0x1E00000)).err
    )
    assert count_by_image_and_symbol() == NAMED
    run_checked("opstore", "symbolize")
    run_checked("opstore", "symbolize", "--kallsyms", write_kallsyms(hidden=True))
    assert count_by_image_and_symbol() == NAMED
    assert not get_image_info("[kernel]")["problem"]


def test_kallsyms_of_zeros_names_nothing(foreign_recording):
    run_checked("opstore", "import", foreign_recording, "--kallsyms", write_kallsyms(hidden=True))
    assert count_by_image_and_symbol() == UNNAMED
    assert "kptr_restrict" in get_image_info("[kernel]")["problem"]


@pytest.mark.parametrize("text_size", [TEXT_SIZE + 0x1234, TEXT_SIZE - 0x200000])
def test_kallsyms_of_another_kernel_is_rejected(text_size, foreign_recording):
    run_checked(
        "opstore", "import", foreign_recording, "--kallsyms", write_kallsyms(text_size=text_size)
    )
    assert count_by_image_and_symbol() == UNNAMED
    assert "another kernel" in get_image_info("[nf_nat]")["problem"]


@pytest.mark.parametrize("has_matching_id", [True, False])
def test_vmlinux_names_only_the_kernel_with_its_build_id(has_matching_id, project):
    vmlinux = Binary(project / "vmlinux-6.1", ["_text", "schedule"], text_address=KERNEL_TEXT)
    recording = Recording()
    recording.build_ids["[kernel.kallsyms]"] = vmlinux.build_id if has_matching_id else b"x" * 20
    vmlinux.write()
    recording.map_kernel()
    recording.add_sample(10, KERNEL_TEXT + vmlinux.get_function_offset("schedule"))
    expected = "schedule" if has_matching_id else "[unknown]"
    assert count_by_symbol(recording.write(), "--debug-dir", project) == {expected: 1}


def test_kernel_names_match_perf(project):
    workload = ["dd", "if=/dev/zero", "of=/dev/null", "bs=512", "count=200000"]
    options = ["-N", "--no-bpf-event", "-F", "5000", "-e", "cpu-clock:k", "-o", "perf.data"]
    result = subprocess.run(
        [require_program("perf"), "record", *options, "--", *workload], capture_output=True
    )
    if result.returncode or not int(Path("/proc/kallsyms").read_text()[:16], 16):
        skip_or_fail("this user may not sample the kernel, or see its addresses")
    perf_counts = {
        symbol.removeprefix("[k] "): count
        for (image, symbol), count in run_perf_report(project / "perf.data", "dso", "sym").items()
        if image.startswith("[kernel.")
    }
    assert len(perf_counts) > 3
    assert count_by_symbol("perf.data", "image:[kernel]") == perf_counts
    Path("kallsyms").write_bytes(Path("/proc/kallsyms").read_bytes())
    run_checked("opstore", "import", "perf.data", "--kallsyms", "kallsyms")
    assert count_by_symbol("image:[kernel]") == perf_counts
    assert get_image_info("[kernel]")["names_from"] == "the --kallsyms file"


def test_recording_of_an_earlier_boot_needs_a_build_id_or_kallsyms(project, monkeypatch):
    # A package upgrade can keep the host name and the release, and change every address.
    monkeypatch.setattr(RecordingHost, "is_this_kernel", lambda _host: True)
    recording = Recording()
    recording.map_kernel()
    recording.add_sample(10, KERNEL_TEXT + 0x110)
    os.utime(path := recording.write(), (10**9, 10**9))
    run_checked("opstore", "import", path)
    assert count_by_symbol() == {"[unknown]": 1}
    assert "earlier boot" in get_image_info("[kernel]")["problem"]
    run_checked("opstore", "symbolize", "--kallsyms", write_kallsyms())
    assert count_by_symbol() == {"schedule": 1}
