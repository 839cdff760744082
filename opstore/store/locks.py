"""Locks on single bytes of the store's one lock file. The kernel drops them when a holder dies."""

import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

WHOLE_STORE = ""


class BusyError(Exception):
    """Another owner holds the lock."""


def _pack_request(name: str, lock_type: int) -> bytes:
    offset = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7], "big")
    return struct.pack("hhqqi4x", lock_type, 0, offset, 1, 0)


def is_locked(path: str, name: str) -> bool:
    """Return whether anyone holds the lock `name`. Needs no write access to `path`."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return False
    try:
        reply = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _pack_request(name, fcntl.F_WRLCK))
    finally:
        os.close(descriptor)
    return bool(struct.unpack_from("h", reply)[0] != fcntl.F_UNLCK)


class SharedLockSet:
    """Any number of shared locks on one descriptor. `close` releases them all."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)

    def acquire_lock(self, name: str) -> None:
        """Acquire the shared lock `name`, waiting for any exclusive owner."""
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLKW, _pack_request(name, fcntl.F_RDLCK))

    def release_lock(self, name: str) -> None:
        """Release the lock `name`."""
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _pack_request(name, fcntl.F_UNLCK))

    def close(self) -> None:
        os.close(self._descriptor)


@contextmanager
def acquire_lock(path: str, name: str, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold the lock `name` in the file `path`. Without `wait`, contention raises `BusyError`."""
    request = _pack_request(name, fcntl.F_RDLCK if shared else fcntl.F_WRLCK)
    # Locks that belong to an open file, unlike those of a process, also keep threads apart.
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)
        except (BlockingIOError, PermissionError) as error:
            raise BusyError from error
        yield
    finally:
        os.close(descriptor)
