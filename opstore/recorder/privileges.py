"""This process's capabilities and limits, as /proc reports them."""

import os
import resource

CAP_IPC_LOCK, CAP_SYS_ADMIN, CAP_PERFMON = 14, 21, 38
_IDENTITY_UID_MAP = ["0", "0", "4294967295"]


def read_status_field(field: str, pid: int = 0) -> list[str]:
    """Return the values of `field` in /proc/PID/status, or an empty list. `pid` 0 means self."""
    try:
        with open(f"/proc/{pid or 'self'}/status", errors="replace") as file:
            return next((line.split()[1:] for line in file if line.startswith(f"{field}:")), [])
    except OSError:
        return []


def _is_in_user_namespace() -> bool:
    try:
        with open("/proc/self/uid_map") as file:
            return file.read().split() != _IDENTITY_UID_MAP
    except OSError:
        return False


def has_capability(capability: int) -> bool:
    """Return whether `capability` is effective in the initial user namespace, as perf requires."""
    is_effective = any(int(mask, 16) >> capability & 1 for mask in read_status_field("CapEff"))
    return is_effective and not _is_in_user_namespace()


def can_monitor() -> bool:
    """Return whether this process is exempt from kernel.perf_event_paranoid."""
    return has_capability(CAP_PERFMON) or has_capability(CAP_SYS_ADMIN)


def is_under_seccomp() -> bool:
    """Return whether this process runs in a seccomp mode."""
    return read_status_field("Seccomp") not in ([], ["0"])


def get_foreign_owner(pid: int) -> int | None:
    """Return the uid of process `pid` if it differs from this process's, and otherwise None."""
    return next(
        (int(uid) for uid in read_status_field("Uid", pid)[:3] if int(uid) != os.getuid()), None
    )


def get_memlock_limit() -> int | None:
    """Return the locked-memory limit in bytes, or None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY or has_capability(CAP_IPC_LOCK) else limit
