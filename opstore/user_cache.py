"""Data derived from files, cached under `$XDG_CACHE_HOME/opstore`.

The cache changes only speed. Each entry holds its whole key and a checksum, is written by a rename,
and may be deleted at any time. The directory is private, and one that is not is ignored.
"""

import os
import time
from zlib import crc32
lazy import mmap

from opstore.version import __version__

MAX_BYTES = 512 << 20
MAX_ENTRY_BYTES = MAX_BYTES // 8
# File times come from a coarse clock, so a second change within one tick would leave them equal.
_SETTLING_NS, _WHOLE_SECOND_SETTLING_NS = 20_000_000, 2_000_000_000
_TOUCH_AFTER_SECONDS = 3600
_BYTES_BETWEEN_TRIMS = MAX_BYTES // 16
_BLOCK_BYTES = 4096
_MIN_MAPPED_BYTES = 1 << 19


def is_recent_change(change_time: int, wall_time: int) -> bool:
    """Return whether a change at or after `wall_time` could have the ctime `change_time`, in ns."""
    settling_ns = _SETTLING_NS if change_time % 10**9 else _WHOLE_SECOND_SETTLING_NS
    return wall_time - change_time < settling_ns


def get_file_identity(status: os.stat_result) -> tuple[int, ...] | None:
    """Return a key part that changes with the file's content, or None if it changed too recently.

    Call this before reading the file. No user can set a file's ctime, so a rebuilt file never hits.
    """
    if is_recent_change(status.st_ctime_ns, time.time_ns()):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_entry(key: tuple[object, ...]) -> memoryview | None:
    """Return the data stored under `key`, whose `repr` identifies it, or None."""
    path, header = _locate_entry(key)
    try:
        if not _is_private(os.path.dirname(path)):
            return None
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            content = memoryview(
                file.readall() if status.st_size < _MIN_MAPPED_BYTES else _map_file(file.fileno())
            )
    except OSError:
        return None
    data = content[len(header) + 4 :]
    if content[: len(header) + 4] != header + crc32(data).to_bytes(4):
        return None
    if time.time() - status.st_mtime > _TOUCH_AFTER_SECONDS:
        _touch_file(path)
    return data


def write_entry(key: tuple[object, ...], data: bytes) -> None:
    """Store `data` under `key`, if the cache can be written."""
    path, header = _locate_entry(key)
    directory, staged_path = os.path.dirname(path), f"{path}.{os.urandom(4).hex()}"
    try:
        _make_directory(directory)
        if len(data) > MAX_ENTRY_BYTES or not _is_private(directory):
            return
        with open(os.open(staged_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.writelines([header, crc32(data).to_bytes(4), data])
        os.rename(staged_path, path)
        # Trimming lists every entry, so it happens once for so many bytes, on average.
        if int.from_bytes(os.urandom(4)) % _BYTES_BETWEEN_TRIMS < len(data) + _BLOCK_BYTES:
            _trim_directory(directory)
    except OSError:
        _remove_file(staged_path)


def _map_file(descriptor: int) -> mmap.mmap:
    """Mapping avoids a copy. It is safe because entries are replaced, never rewritten."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    return mmap.mmap(descriptor, 0, flags, mmap.PROT_READ, trackfd=False)


def _locate_entry(key: tuple[object, ...]) -> tuple[str, bytes]:
    """Return the entry's path and its header, which is padded so that its data is 8-byte aligned."""
    cache_home = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache_home):
        cache_home = os.path.expanduser("~/.cache")
    text = ascii((__version__, key)).encode()
    header = text + b"\n" * (8 - (len(text) + 4) % 8)
    return f"{cache_home}/opstore/{crc32(text):08x}{crc32(text[::-1]):08x}", header


def _make_directory(directory: str) -> None:
    """Under sudo with another user's home, create nothing there."""
    if os.path.isdir(directory):
        return
    ancestor = os.path.dirname(directory)
    while ancestor and not os.path.isdir(ancestor):
        ancestor = os.path.dirname(ancestor)
    if os.stat(ancestor).st_uid in (os.geteuid(), 0):
        os.makedirs(directory, 0o700, exist_ok=True)


def _is_private(directory: str) -> bool:
    status = os.stat(directory)
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _trim_directory(directory: str) -> None:
    """Remove the least recently used entries, leaving room for the writes until the next trim."""
    with os.scandir(directory) as entries:
        statuses = [(entry.stat(), entry.path) for entry in entries]
    total_bytes = 0
    for status, path in sorted(statuses, key=lambda item: -item[0].st_mtime):
        total_bytes += status.st_size + _BLOCK_BYTES
        if total_bytes > MAX_BYTES * 3 // 4:
            _remove_file(path)


def _touch_file(path: str) -> None:
    try:
        os.utime(path)
    except OSError:
        return


def _remove_file(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        return
