"""Leases keep blobs from garbage collection while a recorder may still refer to them."""

from collections.abc import Iterable

from opstore.store.directory import Store
from opstore.store.locks import SharedLockSet, is_locked


def is_leased(store: Store, content_hash: str) -> bool:
    """Return whether a running process holds a lease on the blob `content_hash`."""
    return is_locked(f"{store.path}/lock", f"kept/{content_hash}")


class BlobLeases:
    """A set of leases. They end at `release_leases` or `close`, or when the process dies."""

    def __init__(self, store: Store) -> None:
        self._locks = SharedLockSet(f"{store.path}/lock")
        self._hashes: set[str] = set()

    def acquire_leases(self, content_hashes: Iterable[str]) -> None:
        """Lease blobs. The caller holds the store lock, so no collection is in progress."""
        for content_hash in set(content_hashes) - self._hashes:
            self._locks.acquire_lock(f"kept/{content_hash}")
            self._hashes.add(content_hash)

    def release_leases(self) -> None:
        """End every lease in the set."""
        while self._hashes:
            self._locks.release_lock(f"kept/{self._hashes.pop()}")

    def close(self) -> None:
        """End all leases, and close the lock file."""
        self._locks.close()
