"""Reads /proc, and synthesizes sideband records for state that predates the recording."""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from opstore.binary.kernel import Kallsyms, read_running_build_id
from opstore.convert.image_names import KERNEL_MAP
from opstore.errors import OpstoreError
from opstore.perf.sideband import (
    KERNEL_PID,
    CgroupRecord,
    CommRecord,
    MmapRecord,
    ProcessSnapshot,
    Sideband,
)


def _read_proc_file(path: str) -> str:
    """Return the text of `path`, or "" if it is unreadable: a process may exit at any time."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def read_process_file(pid: int, name: str) -> str:
    """Return the text of the file `name` in /proc/PID, or "" if it is unreadable."""
    return _read_proc_file(f"/proc/{pid}/{name}")


def list_threads(pid: int) -> list[int]:
    """Return the thread ids of process `pid`. Raise `OpstoreError` if it does not exist."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        raise OpstoreError(f"there is no process {pid}") from None


def list_pids() -> list[int]:
    """Return the id of every visible process."""
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def read_comm(pid: int) -> str:
    """Return the comm of task `pid`, or "" if it has exited."""
    return _read_proc_file(f"/proc/{pid}/comm").removesuffix("\n")


def _read_stat_fields(pid: int | str) -> list[str]:
    """Return the fields of /proc/PID/stat from the state on, or none if `pid` has exited."""
    return _read_proc_file(f"/proc/{pid}/stat").rpartition(") ")[2].split()


def read_thread_states(pid: int) -> dict[int, str]:
    """Return the state letter, as ps shows it, of each thread of `pid` that has not exited."""
    states = {}
    with suppress(OpstoreError):
        for tid in list_threads(pid):
            # /proc/TID/stat would add up the times of every thread.
            if (fields := _read_stat_fields(f"{pid}/task/{tid}")) and fields[0] not in "ZX":
                states[tid] = fields[0]
    return states


def list_process_trees(root_pids: Iterable[int], excluded_pids: Collection[int] = ()) -> set[int]:
    """Return `root_pids` and their descendants, without the subtrees of `excluded_pids`."""
    children_by_pid: dict[int, list[int]] = {}
    for pid in list_pids():
        if pid not in excluded_pids and (fields := _read_stat_fields(pid)):
            children_by_pid.setdefault(int(fields[1]), []).append(pid)
    pids = [read_tgid(pid) for pid in root_pids]
    for pid in pids:
        pids += children_by_pid.pop(pid, ())
    return set(pids)


def is_running(pid: int) -> bool:
    """Return whether process `pid` has a thread that has not exited."""
    fields = _read_stat_fields(pid)
    # A zombie leader may still have running threads.
    return bool(fields) and (fields[0] != "Z" or fields[17] != "1")


def read_cpu_model() -> str:
    """Return the model name in /proc/cpuinfo, or "" if there is none."""
    with open("/proc/cpuinfo", errors="replace") as lines:
        return next(
            (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), ""
        )


def read_tgid(tid: int) -> int:
    """Return the pid of the process that has thread `tid`."""
    for line in _read_proc_file(f"/proc/{tid}/status").splitlines():
        if line.startswith("Tgid:"):
            return int(line.removeprefix("Tgid:"))
    return tid


def synthesize_process_records(pid: int) -> Iterator[Sideband]:
    """Yield a comm record per thread of `pid`, and an mmap record per executable mapping."""
    pid = read_tgid(pid)
    with suppress(OpstoreError):
        for tid in list_threads(pid):
            yield CommRecord(pid, tid, read_comm(tid), False)
        yield from read_mappings(pid)


def read_mappings(pid: int, executable_only: bool = True) -> Iterator[MmapRecord]:
    """Yield the mappings of process `pid` in address order, or none if it has exited."""
    with suppress(OpstoreError):
        paths = (f"/proc/{pid}/task/{tid}/maps" for tid in list_threads(pid))
        for line in next(filter(None, map(_read_proc_file, paths)), "").split("\n")[:-1]:
            address_range, permissions, offset, _, inode, *path = line.split(maxsplit=5)
            if "x" in permissions or not executable_only:
                start, end = (int(bound, 16) for bound in address_range.split("-"))
                yield MmapRecord(
                    pid, start, end - start, int(offset, 16), "".join(path), (int(inode), 0)
                )


def read_process_snapshot(pid: int) -> ProcessSnapshot:
    """Return the current comms and mappings of `pid`. Both are empty if it has exited."""
    snapshot_time, records = time.monotonic_ns(), list(synthesize_process_records(pid))
    return ProcessSnapshot(
        pid,
        snapshot_time,
        [record for record in records if isinstance(record, CommRecord)],
        [record for record in records if isinstance(record, MmapRecord)],
    )


def synthesize_kernel_records() -> Iterator[Sideband]:
    """Yield mmap records for the kernel and each module whose address is visible."""
    kallsyms = Kallsyms.read("/proc/kallsyms")
    symbol = "_text" if kallsyms and kallsyms.find_address("_text") else "_stext"
    start, end = (kallsyms.find_address(name) if kallsyms else 0 for name in (symbol, "_etext"))
    yield MmapRecord(
        KERNEL_PID, start, end - start, start, KERNEL_MAP + symbol, None, read_running_build_id()
    )
    for line in _read_proc_file("/proc/modules").splitlines():
        name, size, _, _, _, address, *_ = line.split()
        if start := int(address, 16):
            yield MmapRecord(
                KERNEL_PID, start, int(size), 0, f"[{name}]", None, read_running_build_id(name)
            )


def _find_cgroup_mount() -> str | None:
    mounts = [line.split() for line in _read_proc_file("/proc/self/mounts").splitlines()]
    v1_mounts = [
        fields[1] for fields in mounts if fields[2] == "cgroup" and "perf_event" in fields[3]
    ]
    return next(iter(v1_mounts + [fields[1] for fields in mounts if fields[2] == "cgroup2"]), None)


def find_cgroup_directory(name: str) -> str:
    """Return the directory of cgroup `name`. Raise `OpstoreError` if it does not exist."""
    mount = _find_cgroup_mount() or "/sys/fs/cgroup"
    path = name if name.startswith(f"{mount}/") else f"{mount}/{name.lstrip('/')}"
    if not os.path.isdir(path):
        raise OpstoreError(f"there is no cgroup {name} beneath {mount}")
    return path


def synthesize_cgroup_records() -> Iterator[Sideband]:
    """Yield a record for each existing cgroup."""
    mount = _find_cgroup_mount() or os.devnull
    for path, _, _ in os.walk(mount):
        with suppress(OSError):
            yield CgroupRecord(os.stat(path).st_ino, path.removeprefix(mount) or "/")
