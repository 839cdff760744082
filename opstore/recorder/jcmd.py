"""Asks a running JVM to write its perf map."""

import os
import shutil
import signal
import subprocess

from opstore.errors import OpstoreError
from opstore.model.process import ProcessInfo
from opstore.recorder import procfs
from opstore.recorder.privileges import read_status_field

_TIMEOUT_SECONDS = 15
JAVA_OPTION_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")


def is_jvm(pid: int) -> bool:
    """Return whether process `pid` has loaded HotSpot."""
    return "/libjvm.so" in procfs.read_process_file(pid, "maps")


def request_perf_map(pid: int, info: ProcessInfo) -> None:
    """Have JVM `pid` write its perf map. Raise `OpstoreError` with the cause if it does not."""
    # jcmd sends SIGQUIT unless the socket exists, which kills a process that does not catch it.
    catches_sigquit = any(
        int(mask, 16) >> (signal.SIGQUIT - 1) & 1 for mask in read_status_field("SigCgt", pid)
    )
    if not (
        catches_sigquit or os.path.exists(f"{info.temp_directory}/.java_pid{info.namespace_pid}")
    ):
        raise OpstoreError("it does not accept attach requests")
    # jcmd is a JVM too, and must not load the user's agents or write a map of its own.
    environment = {
        name: value for name, value in os.environ.items() if name not in JAVA_OPTION_VARIABLES
    }
    previous_mtime = _get_mtime(info.perf_map_path)
    try:
        result = subprocess.run(
            [_find_jcmd(pid, info), str(pid), "Compiler.perfmap"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OpstoreError(str(error)) from None
    if _get_mtime(info.perf_map_path) == previous_mtime:
        lines = [line for line in result.stdout.splitlines() if line != f"{pid}:"]
        raise OpstoreError(f"jcmd wrote no map: {next(iter(lines), 'it printed no error')}")


def _get_mtime(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def _find_jcmd(pid: int, info: ProcessInfo) -> str:
    directories = os.get_exec_path()
    # Another user, or a container, must not choose the program that the recorder runs.
    if info.uid == os.geteuid() and os.path.samefile(f"/proc/{pid}/root", "/"):
        directories.append(os.path.dirname(os.readlink(f"/proc/{pid}/exe")))
    if path := shutil.which("jcmd", path=os.pathsep.join(directories)):
        return path
    raise OpstoreError("jcmd is not on PATH: install a JDK")
