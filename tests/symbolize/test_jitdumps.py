"""Jitdumps: buffering, clocks, forks, shared memory, unwinding records and debug records."""

import os
import struct
import sys
from pathlib import Path

import pytest

from tests.support.commands import (
    count_by_symbol,
    read_rows,
    run_checked,
    run_installed,
    sum_by_key,
)
from tests.support.machine import require_program
from tests.support.perfdata import SECOND, START, Recording
from tests.support.programs import compile_program, record_with_perf
from tests.support.recorders import build_unshare_command

CODE = 0x20000000
UNUSED_PID = 2**22 + 1
WALL_CLOCK_MICROSECONDS = 1_700_000_000_000_000
NODE_SOURCE = """function spin(n) {
  let x = 1;
  for (let i = 0; i < n; i++) {
    x = (x * 31 + i) % 1000003;
  }
  return x;
}
for (let i = 0; i < 50; i++) spin(1e6);
"""
PYTHON_SOURCE = """
import os, time
def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(5000))
def run_child(): spin(0.2)
def run_parent(): spin(1.0)
if child_pid := os.fork():
    os.wait()
    run_parent()
    open("pids", "w").write(f"{os.getpid()} {child_pid}")
else:
    run_child()
"""


def encode_load(time, name, index=0, address=CODE):
    body = struct.pack("<II4Q", 7, 7, address, address, 64, index) + name + b"\0" + b"\x90" * 64
    return struct.pack("<IIQ", 0, 16 + len(body), time) + body


def start_recording(pid, *records, created=WALL_CLOCK_MICROSECONDS, code_path="//anon"):
    """Write a jitdump of `records`, and return it and a recording that maps it at START."""
    dump = Path(f"jit-{pid}.dump").absolute()
    header = struct.pack("<6IQQ", 0x4A695444, 1, 40, 62, 0, pid, created, 0)
    dump.write_bytes(header + b"".join(records))
    recording = Recording(host=os.uname().nodename)
    recording.add_mmap(pid, 0x7F0000000000, 0x1000, dump, time=START)
    recording.add_mmap(pid, CODE, 0x1000, code_path, time=START)
    return dump, recording


def record_command(*arguments):
    result = run_installed("opstore", "record", "--name", "s", "-e", "cpu-clock:u", *arguments)
    assert result.status == 0, result.err


def sum_total_samples(function, *selection):
    rows = read_rows("opannotate", *selection, "--inclusive")
    return sum(row["total_samples"] for row in rows if function in row["symbol"])


@pytest.mark.parametrize("skew", [0, 500 * SECOND, -500 * SECOND])
def test_loads_are_dated_without_the_wall_clock_header(project, skew):
    loads = (
        encode_load(START + skew, b"first"),
        encode_load(START + skew + 3 * SECOND, b"second", 1),
    )
    _, recording = start_recording(UNUSED_PID, *loads)
    recording.add_sample(UNUSED_PID, CODE, count=9, time=START + SECOND)
    recording.add_sample(UNUSED_PID, CODE, count=2, time=START + 6 * SECOND)
    assert count_by_symbol(recording.write()) == {"first": 9, "second": 2}


def test_dump_of_a_later_process_is_ignored(project):
    _, recording = start_recording(UNUSED_PID, encode_load(START, b"later"), created=4 * 10**15)
    recording.add_sample(UNUSED_PID, CODE, time=START + 4 * SECOND)
    assert count_by_symbol(recording.write()) == {"[unknown]": 1}


def test_child_inherits_only_the_loads_before_its_fork(project):
    loads = encode_load(START, b"inherited"), encode_load(START + 6 * SECOND, b"parent_only", 1)
    _, recording = start_recording(UNUSED_PID, *loads)
    recording.add_sample(UNUSED_PID, CODE, time=START + 3 * SECOND)
    recording.add_fork(UNUSED_PID, UNUSED_PID + 1)
    recording.add_sample(UNUSED_PID + 1, CODE, count=5, time=START + 9 * SECOND)
    recording.add_sample(UNUSED_PID, CODE, count=2, time=START + 10 * SECOND)
    assert count_by_symbol(recording.write()) == {"inherited": 6, "parent_only": 2}


@pytest.mark.parametrize("path", ["/memfd:doublemapper (deleted)", "/var/cache/code"])
def test_code_in_a_file_mapping_is_named(project, path):
    _, recording = start_recording(UNUSED_PID, encode_load(START, b"mapped"), code_path=path)
    recording.add_sample(UNUSED_PID, CODE, time=START + 3 * SECOND)
    assert count_by_symbol(recording.write()) == {"mapped": 1}


@pytest.mark.parametrize("cut", [3, 20, 60, 100])
def test_buffer_that_a_child_also_flushed_is_skipped(project, cut):
    first = encode_load(START, b"first")
    last = encode_load(START + 1, b"last", 1, CODE + 64)
    _, recording = start_recording(UNUSED_PID, first, first[cut:], last)
    recording.add_sample(UNUSED_PID, CODE, time=START + 3 * SECOND)
    recording.add_sample(UNUSED_PID, CODE + 64)
    assert count_by_symbol(recording.write()) == {"first": 1, "last": 1}


def test_symbolize_applies_records_that_were_flushed_later(project):
    pid = os.getpid()
    dump, recording = start_recording(pid, encode_load(START, b"old"), created=START)
    recording.add_sample(pid, CODE, count=1, time=START + SECOND)
    recording.add_sample(pid, CODE, count=2, time=START + 5 * SECOND + 1)
    recording.add_sample(pid, CODE, count=4, time=START + 9 * SECOND)
    recording.add_sample(pid, CODE + 64, count=8)
    run_checked("opstore", "import", recording.write(), "--name", "s")
    assert count_by_symbol("s") == {"old": 7, "[unknown]": 8}
    with dump.open("ab") as file:
        file.write(encode_load(START + 2 * SECOND, b"late", 1, CODE + 64))
        file.write(encode_load(START + 5 * SECOND, b"new", 2))
    expected = {"old": 1, "[unknown]": 2, "new": 4, "late": 8}
    run_checked("opstore", "symbolize", "s")
    assert count_by_symbol("s") == expected
    dump.unlink()
    run_checked("opstore", "symbolize", "s")
    assert count_by_symbol("s") == expected


@pytest.mark.parametrize("memory", ["anonymous", "memfd"])
def test_recorder_never_gives_a_reused_address_the_old_name(project, memory):
    record_command("--call-graph", "dwarf", "--", compile_program("jit.c", project), memory)
    counts = count_by_symbol("s", "comm:second")
    assert "first" not in counts
    assert counts["second"] > 0.8 * sum(counts.values())
    # The generated code has no frame pointer, so only its unwinding record leads to its caller.
    assert sum_total_samples("run_code", "s", "comm:second") > 0.95 * sum(counts.values())


def test_epochs_name_code_that_was_buffered_at_their_commits(project):
    record_command("--epoch-every", "1h", "--", compile_program("jit.c", project))
    counts = count_by_symbol("s*", "comm:second")
    assert "first" not in counts
    assert counts["second"] > 0.8 * sum(counts.values())


def test_import_unwinds_generated_code(project):
    data = record_with_perf(compile_program("jit.c", project), "--call-graph", "dwarf,512", "-F500")
    counts = count_by_symbol(data)
    assert counts["second"] > 2 * counts["first"] > 0
    assert sum_total_samples("run_code", data) >= counts["first"] + counts["second"]


def test_recorder_reads_a_dump_in_other_namespaces(project):
    binary = compile_program("jit.c", project)
    Path("private").mkdir()
    script = f"mount -t tmpfs none private && cd private && exec unshare --pid --fork {binary}"
    record_command("--", *build_unshare_command(script))
    counts = count_by_symbol("s", "comm:second")
    assert counts["second"] > 0.8 * sum(counts.values())


@pytest.mark.parametrize("options", [["-g"], ["--call-graph", "dwarf"]])
def test_recorder_names_buffered_python_functions_across_a_fork(project, options):
    Path("app.py").write_text(PYTHON_SOURCE)
    record_command(*options, "-F", "500", "--", sys.executable, "-X", "perf_jit", "app.py")
    pids = Path("pids").read_text().split()
    for pid in pids:
        os.unlink(f"/tmp/jit-{pid}.dump")
    for pid, function in zip(pids, ("run_parent", "run_child"), strict=True):
        sample_count = sum(count_by_symbol("s", f"pid:{pid}").values())
        assert sum_total_samples(function, "s", f"pid:{pid}") > 0.8 * sample_count


def encode_debug_info(time, *entries):
    body = struct.pack("<QQ", CODE, len(entries))
    for offset, file, line in entries:
        body += struct.pack("<QII", CODE + offset, line, 0) + file + b"\0"
    return struct.pack("<IIQ", 2, 16 + len(body), time) + body


def test_lines_of_every_epoch_outlive_the_dump(project):
    debug_info = encode_debug_info(START, (0, b"/a.rb", 3), (16, b"\xff", 4), (32, b"/b.rb", 9))
    dump, recording = start_recording(UNUSED_PID, debug_info, encode_load(START, b"hot"))
    for index, offset in enumerate((15, 16, 63)):
        time = START + (3 + 2 * index) * SECOND
        recording.add_sample(UNUSED_PID, CODE + offset, count=2**index, time=time)
    run_checked("opstore", "import", recording.write(), "--name", "s", "--epoch-every", "1s")
    dump.unlink()
    expected = {("/a.rb", 3): 1, ("/a.rb", 4): 2, ("/b.rb", 9): 4}
    assert sum_by_key(read_rows("opannotate", "s-*", "--lines"), "file", "line") == expected
    run_checked("opstore", "merge", "s-*", "--name", "all")
    assert sum_by_key(read_rows("opannotate", "all", "--lines"), "file", "line") == expected


@pytest.mark.parametrize("name", ["app.js", "my app.mjs"])
def test_node_lines_and_source_outlive_their_files(project, name):
    Path(name).write_text(NODE_SOURCE)
    record_command("--", require_program("node"), "--perf-prof", name)
    for path in (Path(name), *project.glob("jit-*.dump")):
        path.unlink()
    rows = read_rows("opannotate", "s", "--lines", "-i", "*spin*")
    counts = sum_by_key(rows, "file", "line")
    assert counts[str(project / name), 4] > 0.7 * sum(counts.values())
    listing = run_checked("opannotate", "s", "-s", "-i", "*spin*")
    assert "x = (x * 31 + i) % 1000003" in listing.out
    assert "may be wrong" not in listing.out + listing.err


@pytest.mark.parametrize("pid", [UNUSED_PID, os.getpid()], ids=["exited", "running"])
def test_large_dump_with_reused_and_moved_code(project, pid):
    loads = [encode_load(START, b"f%d" % n, n, CODE + n % 9000 * 64) for n in range(18000)]
    move = struct.pack("<IIQ2I5Q", 1, 64, START + 1, 7, 7, 0, 0, CODE - 64, 64, 5)
    last = encode_load(START + 2, b"last", 18000, CODE + 64)
    _, recording = start_recording(pid, *loads, move, last, created=START)
    recording.add_mmap(pid, CODE - 64, 1 << 20, "//anon")
    for slot in (-1, 0, 1, 2, 8999, 9000):
        recording.add_sample(pid, CODE + 64 * slot + 63, time=START + SECOND + slot)
    expected = ["f5", "f9000", "last", "f9002", "f17999", "[unknown]"]
    assert count_by_symbol(recording.write()) == dict.fromkeys(expected, 1)


@pytest.mark.parametrize("pid", [UNUSED_PID, os.getpid()], ids=["killed", "running"])
def test_unflushed_load_does_not_get_the_previous_name(project, pid):
    new_load = encode_load(START + 4 * SECOND, b"new", 2)
    loads = encode_load(START, b"old"), encode_load(START + 2 * SECOND, b"other", 1, CODE + 64)
    dump, recording = start_recording(pid, *loads, new_load[:30], created=START)
    recording.add_sample(pid, CODE, count=1, time=START + SECOND)
    recording.add_sample(pid, CODE, count=2, time=START + 9 * SECOND)
    recording.add_sample(pid, CODE + 64, count=4)
    run_checked("opstore", "import", recording.write(), "--name", "s")
    assert count_by_symbol("s") == {"old": 1, "[unknown]": 6}
    assert "after the process exits" in run_checked("opstore", "info", "s").out
    map_lines = [f"{CODE:x} 40 old", f"{CODE + 64:x} 40 other", f"{CODE:x} 40 new", ""]
    Path(f"perf-{pid}.map").write_text("\n".join(map_lines))
    run_checked("opstore", "symbolize", "s", "--debug-dir", project)
    assert count_by_symbol("s") == {"old": 1, "[unknown]": 2, "other": 4}
    with dump.open("ab") as file:
        file.write(new_load[30:])
    run_checked("opstore", "symbolize", "s")
    assert count_by_symbol("s") == {"old": 1, "new": 2, "other": 4}
