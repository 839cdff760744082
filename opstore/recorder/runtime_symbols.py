"""`--runtime-symbols`: requests JVM maps, and removes the files that the option caused."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from opstore.binary.elf import open_regular
from opstore.errors import OpstoreError
from opstore.recorder import procfs
from opstore.recorder.jcmd import JAVA_OPTION_VARIABLES, is_jvm, request_perf_map
from opstore.recorder.jit_processes import JitProcess, JitProcesses
from opstore.recorder.runtime_environment import PYTHON_VARIABLES
from opstore.symbolize.process_info import TICK_NS

_HEAD_BYTES = 1 << 16
_V8_LOG_NAME = re.compile(r"isolate-0x[0-9a-f]+-(\d+)-v8\.log")
_PYTHON_REQUEST = "|".join([r"-X[\s\0]*perf", *(f"{name}=[^\\s\\0]" for name in PYTHON_VARIABLES)])
# By kind of file, the settings with which users ask for it themselves.
_REQUEST_PATTERNS = {
    "python": re.compile(_PYTHON_REQUEST),
    "java map": re.compile(r"\+DumpPerfMapAtExit"),
    "node map": re.compile(r"--perf.basic.prof"),
    "node jitdump": re.compile(r"--perf.prof"),
    "node log": re.compile(r"--prof\b|--log.(?:all|code|deopt|ic|maps|function|timer)"),
}
# Another JIT compiler in the command writes its map without being asked.
_MAP_SIGNATURES = {
    "python": re.compile(rb"\A\w+ \w+ py::"),
    "java map": re.compile(rb"(?m)^0x\w+ 0x\w+ (?:Interpreter$|StubRoutines|flush_icache_stub)"),
    "node map": re.compile(rb"(?m)^\w+ \w+ (?:Builtin|BytecodeHandler|JS|Eval):"),
}


@dataclass
class _ProcessFiles:
    """What is known of the files of one process that has the option's environment."""

    process: JitProcess
    requested_kinds: set[str]
    """The kinds of file that the user asked for."""
    directories: set[str] = field(default_factory=set)
    """The working directories that it was seen in."""


class RuntimeSymbols:
    """Tracks the files that the option causes in one recording. `close` removes them."""

    def __init__(self, processes: JitProcesses, log_message: Callable[[str], None]) -> None:
        self._processes = processes
        self._log_message = log_message
        self._start_time = time.time_ns() - 2 * TICK_NS
        self._old_paths = {f"/tmp/{name}" for name in _list_directory("/tmp")}
        self._files_by_process: dict[int, _ProcessFiles] = {}
        self._requested_maps: set[str] = set()
        self._logged_pids: set[int] = set()
        self._requested_kinds: set[str] = set()
        self._ancestor_pid: int | None = None

    def track_new_processes(
        self, environment: Mapping[str, str], argv: Sequence[str], ancestor_pid: int | None = None
    ) -> None:
        """Take the processes that started after this object was made to have the option's variables.

        `environment` and `argv` are the user's. With `ancestor_pid`, only its descendants count.
        """
        names = ("NODE_OPTIONS", *JAVA_OPTION_VARIABLES, *PYTHON_VARIABLES)
        settings = [f"{name}={environment.get(name, '')}" for name in names]
        self._requested_kinds = _find_requested_kinds("\0".join([*settings, *argv]))
        self._ancestor_pid = ancestor_pid
        self._processes.on_inspection = self._inspect_process

    def _inspect_process(self, process: JitProcess) -> None:
        pid = process.pid
        if not (files := self._files_by_process.get(id(process))):
            if 0 < process.info.started_at < self._start_time or (
                self._ancestor_pid and pid not in procfs.list_process_trees([self._ancestor_pid])
            ):
                return
            files = _ProcessFiles(process, set(self._requested_kinds))
            self._files_by_process[id(process)] = files
        files.requested_kinds |= _find_requested_kinds(procfs.read_process_file(pid, "cmdline"))
        with suppress(OSError):
            files.directories.add(os.readlink(f"/proc/{pid}/cwd"))

    def has_files(self, process: JitProcess) -> bool:
        """Return whether `close` may have files of `process` to remove."""
        return (
            id(process) in self._files_by_process
            or process.info.perf_map_path in self._requested_maps
        )

    def request_jvm_maps(self) -> None:
        """Have each running JVM write its map, which it otherwise does at exit or never."""
        for process in self._processes.list_processes():
            if not (process.is_running() and is_jvm(process.pid)):
                continue
            path = process.info.perf_map_path
            if files := self._files_by_process.get(id(process)):
                requested_kinds = files.requested_kinds
            else:
                settings = (
                    procfs.read_process_file(process.pid, name) for name in ("cmdline", "environ")
                )
                requested_kinds = _find_requested_kinds("".join(settings))
            if not os.path.lexists(path) and "java map" not in requested_kinds:
                self._requested_maps.add(path)
            try:
                request_perf_map(process.pid, process.info)
            except OpstoreError as error:
                if process.pid not in self._logged_pids and process.is_running():
                    self._logged_pids.add(process.pid)
                    self._log_message(f"cannot get the perf map of JVM {process.pid}: {error}")

    def close(self) -> None:
        """Remove the files. Call it once they have been read, and the command has exited."""
        paths = set(self._requested_maps)
        logs_by_directory: dict[str, dict[int, list[str]]] = {}
        for files in self._files_by_process.values():
            paths.update(_iter_symbol_files(files))
            if "node log" in files.requested_kinds:
                continue
            for directory in {
                *files.directories,
                *map(os.path.dirname, files.process.jitdump_paths),
            }:
                if directory not in logs_by_directory:
                    logs_by_directory[directory] = _list_v8_logs(directory)
                logs = logs_by_directory[directory].get(files.process.info.namespace_pid, ())
                paths.update(filter(_is_empty_v8_log, logs))
        for path in paths - self._old_paths:
            try:
                if os.lstat(path).st_mtime_ns >= self._start_time:
                    os.unlink(path)
            except FileNotFoundError:
                pass
            except OSError as error:
                self._log_message(f"cannot remove {path}: {error.strerror}")


def _find_requested_kinds(settings: str) -> set[str]:
    return {kind for kind, pattern in _REQUEST_PATTERNS.items() if pattern.search(settings)}


def _iter_symbol_files(files: _ProcessFiles) -> Iterator[str]:
    """Yield the perf map and jitdumps of a process, except those that the user asked for."""
    info = files.process.info
    head = _read_head(info.perf_map_path)
    map_kind = next((kind for kind, pattern in _MAP_SIGNATURES.items() if pattern.search(head)), "")
    if map_kind and map_kind not in files.requested_kinds:
        yield info.perf_map_path
    for path in files.process.jitdump_paths:
        if os.path.dirname(path) == "/tmp":
            path = f"{info.temp_directory}/{os.path.basename(path)}"
        head = _read_head(path)
        # A runtime that is killed may not have flushed a record.
        if map_kind == "node map" or b"Builtin:" in head:
            kind = "node jitdump"
        elif b"py::" in head or not head:
            kind = "python"
        else:
            continue
        if kind not in files.requested_kinds:
            yield path


def _list_v8_logs(directory: str) -> dict[int, list[str]]:
    """Return the paths of the logs in `directory` by pid. NODE_OPTIONS cannot turn them off."""
    paths_by_pid: dict[int, list[str]] = {}
    for match in filter(None, map(_V8_LOG_NAME.fullmatch, _list_directory(directory))):
        paths_by_pid.setdefault(int(match[1]), []).append(os.path.join(directory, match[0]))
    return paths_by_pid


def _is_empty_v8_log(path: str) -> bool:
    """Return whether a log has no profile, as it would under `node --prof`."""
    return not re.search(rb"(?m)^(?:code-creation|profiler|shared-library),", _read_head(path))


def _list_directory(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def _read_head(path: str) -> bytes:
    if (descriptor := open_regular(path)) is None:
        return b""
    with open(descriptor, "rb") as file:
        return file.read(_HEAD_BYTES)
