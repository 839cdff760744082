"""JIT code of real runtimes, named from perf maps and jitdumps."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.binaries import get_image_info, preserve_build_time
from tests.support.commands import count_by_image, count_by_symbol, read_rows, run_checked
from tests.support.machine import require_program
from tests.support.perfdata import Recording
from tests.support.programs import capture_output, run_perf_report

SCRIPT = """
function busyLoop(n) { let x = 1; for (let i = 0; i < n; i++) x = (x * 31 + i) | 0; return x; }
for (let i = 0; i < 10; i++) busyLoop(5e6);
"""
JAVA = """
public class Busy {
    static int busyLoop(int n) { int x = 1; for (int i = 0; i < n; i++) x = x * 31 + i; return x; }
    public static void main(String[] words) { for (int i = 0; i < 20; i++) busyLoop(5000000); }
}
"""
PYTHON = "def leaf(n): pass\nsum(1 for _ in map(leaf, range(2000000)))"


@pytest.fixture
def record_runtime(project):
    """Return a function that records a command and gives the path of its perf map."""
    maps = []

    def record_command(*command, options=()):
        perf_options = ["-N", "--no-bpf-event", "-F", "2000", "-e", "cpu-clock:u", *options]
        shell = ["sh", "-c", 'echo $$ > pid; exec "$@"', "sh"]
        capture_output("perf", "record", *perf_options, "-o", "perf.data", "--", *shell, *command)
        maps.append(Path(f"/tmp/perf-{int(Path('pid').read_text())}.map"))
        return maps[-1]

    yield record_command
    for path in maps:
        path.unlink(missing_ok=True)


def count_function_samples(function, counts):
    return sum(count for name, count in counts.items() if function in name)


def count_perf_function_samples(function, data="perf.data"):
    counts = {name: count for (name,), count in run_perf_report(Path(data), "sym").items()}
    assert count_function_samples(function, counts)
    return count_function_samples(function, counts)


def test_node_perf_map_is_kept_in_the_session(record_runtime):
    perf_map = record_runtime(require_program("node"), "--perf-basic-prof", "-e", SCRIPT)
    expected = count_perf_function_samples("busyLoop")
    run_checked("opstore", "import", "perf.data")
    perf_map.write_text("0 7fffffffffff another_process\n")
    run_checked("opstore", "symbolize")
    assert count_function_samples("busyLoop", count_by_symbol("image:[anon]")) == expected


def test_unnamed_jit_code_counts_and_is_named_later(record_runtime, project):
    perf_map = record_runtime(require_program("node"), "--perf-basic-prof", "-e", SCRIPT)
    expected = count_perf_function_samples("busyLoop")
    shutil.move(perf_map, project)
    run_checked("opstore", "import", "perf.data")
    assert count_by_symbol("image:[anon]")["[unknown]"] >= expected
    assert "--perf-basic-prof" in get_image_info("[anon]")["problem"]
    run_checked("opstore", "symbolize", "--debug-dir", project)
    assert count_function_samples("busyLoop", count_by_symbol()) == expected


def test_node_jitdump_with_and_without_perf_inject(record_runtime, project):
    record_runtime(require_program("node"), "--perf-prof", "-e", SCRIPT, options=["-k", "mono"])
    capture_output("perf", "inject", "--jit", "-i", "perf.data", "-o", "injected.data")
    expected = count_perf_function_samples("busyLoop", "injected.data")
    for data in ("perf.data", "injected.data"):
        run_checked("opstore", "import", data, "--name", data.removesuffix(".data"))
    for path in project.glob("jitted-*.so"):  # Older perfs write no program headers.
        with preserve_build_time(path), path.open("r+b") as file:
            file.seek(56)
            file.write(bytes(2))
    run_checked("opstore", "import", "injected.data", "--name", "older")
    for path in project.glob("jit*"):
        path.unlink()
    for name in ("perf", "injected", "older"):
        assert count_function_samples("busyLoop", count_by_symbol(name)) == expected
    assert sum(count_by_image("perf").values()) == sum(count_by_image("injected").values())


def test_java_perf_map(record_runtime):
    Path("Busy.java").write_text(JAVA)
    options = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DumpPerfMapAtExit", "-XX:-Inline"]
    record_runtime(require_program("java"), *options, "-XX:TieredStopAtLevel=1", "Busy.java")
    assert count_function_samples(
        "busyLoop", count_by_symbol("perf.data")
    ) == count_perf_function_samples("busyLoop")


def test_python_trampolines(record_runtime):
    perf_map = record_runtime(sys.executable, "-X", "perf", "-c", PYTHON)
    perf_counts = {
        name: count for (name,), count in run_perf_report(Path("perf.data"), "sym").items()
    }
    assert count_function_samples(
        " (<string>)", count_by_symbol("perf.data")
    ) == count_function_samples(":<string>", perf_counts)

    # A trampoline is a few instructions long, and a real recording may never hit one.
    [line] = [line for line in perf_map.read_text().splitlines() if "py::leaf" in line]
    start = line.split()[0]
    pid, recording = int(Path("pid").read_text()), Recording(host=os.uname().nodename)
    recording.add_mmap(pid, int(start, 16), 0x1000, "//anon")
    recording.add_sample(pid, int(start, 16) + 1)
    assert count_by_symbol(recording.write("built.data")) == {"leaf (<string>)": 1}


def test_memory_that_two_functions_used_has_no_name(project):
    (project / "perf-10.map").write_text("1000 100 first\n1080 100 second one\n")
    recording = Recording()
    recording.add_mmap(10, 0x1000, 0x1000, "//anon")
    for address in (0x1010, 0x1090, 0x1110):
        recording.add_sample(10, address)
    table = read_rows("opannotate", recording.write(), "--debug-dir", project)
    assert sorted(row["symbol"] for row in table) == ["[unknown]", "first", "second one"]
