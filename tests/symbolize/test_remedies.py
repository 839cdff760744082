"""Carrying out the remedies that are printed for missing names and files.

Those for stripped binaries, other kernels and replaced binaries are in the tests beside this one.
"""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.binaries import copy_to, count_binary_symbols, get_image_info
from tests.support.commands import run_checked, run_command
from tests.support.perfdata import Recording, build_process_recording
from tests.support.programs import capture_output, compile_program, record_with_perf


@pytest.mark.parametrize("runtime", ["node", "java"])
def test_printed_runtime_options_write_a_perf_map(runtime):
    run_checked("opstore", "import", build_process_recording(1, "//anon").write())
    command = re.search(f"`({runtime} .*?)`", get_image_info("[anon]")["problem"])[1]
    Path("Empty.java").write_text("class Empty { public static void main(String[] a) {} }")
    program = {"node": "-e 0", "java": "Empty.java"}[runtime]
    capture_output(runtime, "--version")
    pid = capture_output("sh", "-c", f"echo $$; exec {command} {program}").split()[0]
    perf_map = Path(f"/tmp/perf-{pid}.map")
    size = perf_map.stat().st_size
    perf_map.unlink()
    assert size


@pytest.mark.parametrize("file_name", ["spin", "spin.c"])
def test_symbolize_restores_a_blob_that_verify_reports_missing(file_name, project, store):
    run_checked("opstore", "import", record_with_perf(compile_program("spin.c", project)))
    content = (project / file_name).read_bytes()
    (blob,) = (path for path in (store / "kept").iterdir() if path.read_bytes() == content)
    blob.unlink()
    assert "opstore symbolize" in run_command("opstore", "verify", "--format", "json").out
    run_checked("opstore", "symbolize")
    assert blob.read_bytes() == content
    run_checked("opstore", "verify")


def test_copy_is_accepted_for_a_short_build_id(project):
    binary = compile_program("spin.c", project, "-Wl,--build-id=0x1234abcd")
    data = record_with_perf(binary)
    copy_to(binary, project / "copies/spin")
    binary.unlink()
    run_checked("opstore", "import", data)
    assert "--debug-dir" in get_image_info(binary)["problem"]
    run_checked("opstore", "symbolize", "--debug-dir", "copies")
    assert "hot" in count_binary_symbols(binary)


def test_build_id_cache_names_another_kernels_vdso(project):
    build_id = "ab" * 20
    library = compile_program("spin.c", project, "-shared", "-fPIC", f"-Wl,--build-id=0x{build_id}")
    offset = int(re.search(r"(\w+) T hot", capture_output("nm", library))[1], 16)
    recording = Recording()
    recording.build_ids["[vdso]"] = bytes.fromhex(build_id)
    recording.add_exec(10, "app")
    recording.add_mmap(10, 1 << 40, 0x4000, "[vdso]")
    recording.add_sample(10, (1 << 40) + offset)
    run_checked("opstore", "import", recording.write())
    assert "--buildid-dir" in get_image_info("[vdso]")["problem"]
    entry = f"cache/.build-id/{build_id[:2]}/{build_id[2:]}"
    os.makedirs(entry)
    shutil.move(library, f"{entry}/vdso")
    run_checked("opstore", "symbolize", "--buildid-dir", "cache")
    assert "hot" in run_checked("opannotate").out
