"""Tracks the processes that generate code, so that their files can be found after they exit."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from opstore.convert.image_names import is_anonymous
from opstore.model.process import ProcessInfo
from opstore.perf.sideband import MmapRecord
from opstore.recorder import procfs
from opstore.symbolize.process_info import TICK_NS, read_process_info

# Some JIT compilers call mprotect thousands of times a second.
_MIN_INSPECTION_INTERVAL_SECONDS = 0.1
_JITDUMP_PATH = re.compile(r"/jit-\d+\.dump$")


@dataclass
class JitProcess:
    """A process that mapped executable anonymous memory or a jitdump."""

    pid: int
    info: ProcessInfo
    inspected_at: float = 0
    jitdump_paths: set[str] = field(default_factory=set)
    """As the process sees them."""
    had_exited: bool = False
    """Whether it had exited at the last call of `discard_exited`."""

    def is_running(self) -> bool:
        """Return whether the process is running, and not a later one with its pid."""
        info = read_process_info(self.pid)
        return (
            info is not None and _is_same_process(info, self.info) and procfs.is_running(self.pid)
        )


class JitProcesses:
    """A thread-safe registry. It keeps the /tmp of each other mount namespace open."""

    def __init__(self) -> None:
        self.on_inspection: Callable[[JitProcess], None] = lambda _process: None
        """Called soon after a process maps code, on the thread that reports the mapping."""
        self._processes_by_pid: dict[int, list[JitProcess]] = {}
        self._descriptor_by_directory: dict[tuple[int, int], int] = {}
        self._lock = threading.Lock()

    def add_mapping(self, mapping: MmapRecord) -> None:
        """Inspect the process of `mapping`, if that is anonymous memory or a jitdump."""
        if _JITDUMP_PATH.search(mapping.path):
            self.inspect_process(mapping.pid, mapping.path)
        elif not mapping.path or is_anonymous(mapping.path):
            self.inspect_process(mapping.pid)

    def inspect_process(self, pid: int, jitdump_path: str = "") -> None:
        """Add process `pid`, or update its description."""
        with self._lock:
            processes, now = self._processes_by_pid.setdefault(pid, []), time.monotonic()
            is_recent = processes and (
                now - processes[-1].inspected_at < _MIN_INSPECTION_INTERVAL_SECONDS
            )
            if is_recent and not jitdump_path:
                return
            info = read_process_info(pid)
            if not processes or (info and not _is_same_process(info, processes[-1].info)):
                processes.append(JitProcess(pid, ProcessInfo(0, None, pid)))
            process = processes[-1]
            # A zombie has no root directory.
            if info and (not process.info.started_at or procfs.is_running(pid)):
                process.info = info._replace(temp_directory=self._pin_directory(info))
            process.inspected_at = now
            if jitdump_path:
                process.jitdump_paths.add(jitdump_path)
            self.on_inspection(process)

    def _pin_directory(self, info: ProcessInfo) -> str:
        """Return a path to the process's /tmp that outlives the process."""
        if info.temp_directory != "/tmp":
            with suppress(OSError):
                status = os.stat(info.temp_directory)
                if (key := (status.st_dev, status.st_ino)) not in self._descriptor_by_directory:
                    self._descriptor_by_directory[key] = os.open(info.temp_directory, os.O_PATH)
                return _format_descriptor_path(self._descriptor_by_directory[key])
        return info.temp_directory

    def find_process_info(self, pid: int, wall_time: int) -> ProcessInfo | None:
        """Return the description of the process that had `pid` at `wall_time`, if it was seen."""
        with self._lock:
            infos = [process.info for process in self._processes_by_pid.get(pid, ())]
        return next((info for info in infos[::-1] if info.started_at <= wall_time + TICK_NS), None)

    def list_processes(self) -> list[JitProcess]:
        """Return every process that has not been discarded."""
        with self._lock:
            return [process for group in self._processes_by_pid.values() for process in group]

    def discard_exited(self, is_needed: Callable[[JitProcess], bool]) -> None:
        """Forget the processes that had exited by the previous call, unless `is_needed`."""
        with self._lock:
            used_directories = set()
            for pid, processes in list(self._processes_by_pid.items()):
                processes[:] = [
                    process for process in processes if not process.had_exited or is_needed(process)
                ]
                for process in processes:
                    process.had_exited = process.had_exited or not process.is_running()
                    used_directories.add(process.info.temp_directory)
                if not processes:
                    del self._processes_by_pid[pid]
            for key, descriptor in list(self._descriptor_by_directory.items()):
                if _format_descriptor_path(descriptor) not in used_directories:
                    os.close(self._descriptor_by_directory.pop(key))

    def close(self) -> None:
        while self._descriptor_by_directory:
            os.close(self._descriptor_by_directory.popitem()[1])


def _format_descriptor_path(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _is_same_process(first: ProcessInfo, second: ProcessInfo) -> bool:
    # The wall-clock time of the boot changes when the clock is stepped.
    return abs(first.started_at - second.started_at) < 10**9
