"""`record --runtime-symbols` on the real runtimes."""

import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.support.commands import count_by_symbol, read_rows, run_checked
from tests.support.machine import require_program
from tests.support.programs import capture_output
from tests.support.recorders import build_pages, run_recorder, start_process, start_recorder

RECORD = ("--runtime-symbols", "-e", "cpu-clock:u", "-F", 500, "--name", "s")
PYTHON = """
def busy_loop(): return sum([index * index for index in range(50000)])
def outer_caller():
    for _ in range(100): busy_loop()
outer_caller()
"""
SCRIPT = """
function busyLoop(n) { let x = 1; for (let i = 0; i < n; i++) x = (x * 31 + i) | 0; return x; }
function outerCaller() { for (let i = 0; i < 30; i++) busyLoop(5e6); }
outerCaller();
"""
JAVA = """
public class Busy {
    static int busyLoop(int n) { int x = 1; for (int i = 0; i < n; i++) x = x * 31 + i; return x; }
    static int outerCaller() { int x = 0; for (int i = 0; i < 10; i++) x += busyLoop(5000); return x; }
    public static void main(String[] words) {
        System.out.println("ready");
        for (long i = 0; i < Long.parseLong(words[0]); i++) outerCaller();
    }
}
"""
SAVE_PID = ("sh", "-c", 'echo $$ > pid; exec "$@"', "sh")


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    directory = tmp_path_factory.mktemp("java")
    (directory / "Busy.java").write_text(JAVA)
    capture_output(require_program("javac"), directory / "Busy.java")
    return [require_program("java"), "-XX:-Inline", "-XX:TieredStopAtLevel=1", "-cp", directory]


def get_total_percent(function, session="s"):
    rows = read_rows("opannotate", session, "--inclusive")
    return sum(row["total_percent"] for row in rows if function in row["symbol"])


def list_runtime_files(pid=None):
    pid = pid or int(Path("pid").read_text())
    paths = [Path(f"/tmp/perf-{pid}.map"), Path(f"/tmp/jit-{pid}.dump")]
    return [path for path in paths if path.exists()] + sorted(Path().glob(f"*-{pid}[-.]*"))


def test_python_child_has_named_stacks():
    run_recorder(
        *RECORD, "--", "sh", "-c", '"$@"; true', "sh", *SAVE_PID, sys.executable, "-c", PYTHON
    )
    assert get_total_percent("outer_caller") >= get_total_percent("busy_loop") > 70
    assert not list_runtime_files()


def test_node_has_named_stacks_and_leaves_no_log():
    script = f"{SCRIPT}; new (require('worker_threads').Worker)('0', {{eval: true}})"
    run_recorder(*RECORD, "--", *SAVE_PID, require_program("node"), "-e", script)
    assert get_total_percent("outerCaller") > 40
    assert not list_runtime_files()


def test_java_callers_are_on_the_stack(java):
    run_recorder(*RECORD, "--", *SAVE_PID, *java, "Busy", 10000)
    assert get_total_percent("outerCaller") > 0.8 * get_total_percent("busyLoop") > 40
    assert not list_runtime_files()


def test_running_jvm_is_asked_for_its_map(java):
    require_program("jcmd")
    with start_process(*java, "Busy", 10**12) as process:
        process.read_line()
        run_recorder(*RECORD, "-p", process.pid, "--duration", "0.3s")
        assert process.poll() is None
    assert get_total_percent("busyLoop") > 70
    assert not list_runtime_files(process.pid)


def test_jvm_that_outlives_the_recording_is_named_and_cleaned_up(java):
    require_program("jcmd")
    with start_recorder(
        *RECORD, "--duration=1s", "--", *SAVE_PID, *java, "Busy", 10**12
    ) as process:
        assert any("waiting for" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        process.finish()
    assert get_total_percent("busyLoop") > 40
    assert not list_runtime_files()


def test_user_settings_are_kept_and_take_precedence():
    variables = {
        "NODE_OPTIONS": "--no-warnings",
        "JAVA_TOOL_OPTIONS": "-Da=b",
        "PYTHONPERFSUPPORT": "0",
    }
    script = 'printf "%s\n" "$NODE_OPTIONS" "$JAVA_TOOL_OPTIONS" "$PYTHONPERFSUPPORT" > out'
    run_recorder(*RECORD, "--", "sh", "-c", script, env=os.environ | variables)
    node_options, java_options, python_setting = Path("out").read_text().splitlines()
    assert node_options.startswith("--perf-") and node_options.endswith(" --no-warnings")
    assert "-XX:+PreserveFramePointer" in java_options and java_options.endswith(" -Da=b")
    assert python_setting == "0"


@pytest.mark.parametrize(
    ("option", "suffixes"),
    [("--perf-basic-prof", [".map"]), ("--perf-prof", [".dump"]), ("--prof", [".log"])],
)
def test_files_that_the_user_asked_for_stay(option, suffixes):
    run_recorder(*RECORD, "--", *SAVE_PID, require_program("node"), option, "-e", "0")
    paths = list_runtime_files()
    for path in paths:
        path.unlink()
    assert [path.suffix for path in paths] == suffixes


def test_map_of_another_jit_compiler_stays(project):
    app = build_pages(project)
    script = 'echo $$ > pid; echo "1000 10 mine" > /tmp/perf-$$.map; exec "$0" jit 8'
    run_recorder(*RECORD, "--", "sh", "-c", script, app)
    [perf_map] = list_runtime_files()
    perf_map.unlink()


def test_killed_node_is_named_from_its_map_and_its_files_are_removed():
    script = f"{SCRIPT}; process.kill(process.pid, 'SIGKILL')"
    with start_recorder(*RECORD, "--", *SAVE_PID, require_program("node"), "-e", script) as process:
        assert process.finish() == 128 + signal.SIGKILL
    assert not list_runtime_files()
    counts = count_by_symbol("s", "image:[anon]")
    assert counts.get("[unknown]", 0) < 0.05 * sum(counts.values())


def test_summary_gives_a_command_that_names_python_functions():
    Path("my app.py").write_text(PYTHON)
    summary = run_recorder(*RECORD[1:], "--", sys.executable, "my app.py")
    [line] = [line for line in summary.splitlines() if "--runtime-symbols" in line]
    assert "record --runtime-symbols -- COMMAND" in run_checked("opannotate", "s").err
    summary = run_recorder(*shlex.split(line.partition("run: opstore record ")[2]))
    assert "--runtime-symbols" not in summary
    assert "at 500 Hz" in summary
    assert get_total_percent("busy_loop", summary.split()[2].removesuffix(":")) > 70


def test_summary_says_that_a_running_node_needs_a_restart():
    with start_process(require_program("node"), "-e", "console.log(); for (;;);") as process:
        process.read_line()
        summary = run_recorder("-p", process.pid, "--duration", "0.3s")
    assert (
        "restart the process with: opstore record --runtime-symbols --duration 0.3s -- " in summary
    )
    assert summary.rstrip().endswith("node -e 'console.log(); for (;;);'")


def test_api_names_functions_in_each_block_and_in_children():
    script = f"""
import opstore, os, subprocess, sys
print(os.getpid())
for name in ("first", "second"):
    with opstore.record(name, runtime_symbols=True, frequency=500):
        exec({PYTHON!r})
with opstore.record("child", runtime_symbols=True, frequency=500):
    subprocess.run([*{SAVE_PID!r}, sys.executable, "-c", {PYTHON!r}])
assert "PYTHONPERFSUPPORT" not in os.environ
"""
    pid = int(capture_output(sys.executable, "-c", script))
    for name in ("first", "second", "child"):
        assert get_total_percent("busy_loop", name) > 70
    assert not list_runtime_files(pid) + list_runtime_files()


def test_files_of_a_runtime_that_starts_after_the_recording_are_removed():
    command = [
        "sh",
        "-c",
        'read line; "$@"; true',
        "sh",
        *SAVE_PID,
        require_program("node"),
        "-e",
        "0",
    ]
    with start_recorder(*RECORD, "--duration=0.1s", "--", *command) as process:
        assert any("waiting for" in line for line in process.stderr)
        process.resume()
        assert process.finish() == 0
    assert not list_runtime_files()
