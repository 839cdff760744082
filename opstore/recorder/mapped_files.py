"""Keeps mapped files open, so that they can be read after they are deleted or replaced."""

import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from opstore.binary.elf import count_free_descriptors, open_regular
from opstore.model.image import Image
from opstore.perf import abi
from opstore.perf.abi import Record
from opstore.perf.sideband import MmapRecord, decode_sideband
from opstore.recorder.remapped_text import find_text_source, may_be_remapped_text

ORDER = "<" if sys.byteorder == "little" else ">"
_MAP_HEADER = struct.pack("=IH", Record.MMAP2, abi.MODE_USER)
_MAX_OPEN_FILES = 2048
_UNKNOWN_VERSION = 1


def iter_mappings(data: bytes) -> Iterator[MmapRecord]:
    """Yield the user mappings among the records in `data`, without framing the other records."""
    position = -1
    while (position := data.find(_MAP_HEADER, position + 1)) >= 0:
        size = int.from_bytes(data[position + 6 : position + 8], sys.byteorder)
        # A sample's payload can look like this too. Then no file has the inode that it states.
        if position % 8 == 0 and 72 < size <= len(data) - position:
            mapping = decode_sideband(
                Record.MMAP2, abi.MODE_USER, data[position : position + size], ORDER, 0
            )
            if isinstance(mapping, MmapRecord):
                yield mapping


class MappedFileCache:
    """A thread-safe LRU cache of descriptors of the files that sampled processes map."""

    def __init__(self, on_mapping: Callable[[MmapRecord], None] | None = None) -> None:
        """`on_mapping` is called with each mapping that `open_mapping` is given."""
        self._on_mapping = on_mapping
        # By path, inode and generation, since two containers may agree on the first two.
        self._descriptors: dict[tuple[str, int, int], int] = {}
        self.file_versions: frozendict[tuple[str, int, int], int] = frozendict()
        """The mtime of each cached file when it was last mapped. A change replaces the object."""
        self._mtime_by_mapping: dict[MmapRecord, int] = {}
        self._source_by_remapping: dict[MmapRecord, MmapRecord] = {}
        self._lock = threading.Lock()
        self._duplicates: list[int] = []
        # An entry may also have a duplicate descriptor, and symbolization needs the other half.
        self._capacity = max(min(count_free_descriptors() // 4, _MAX_OPEN_FILES), 1)

    def scan_records(self, data: bytes) -> list[MmapRecord]:
        """Open the files that `data` maps, before their processes exit. Return its mappings."""
        mappings = list(iter_mappings(data))
        for mapping in mappings:
            self.open_mapping(mapping)
        return mappings

    def open_mapping(self, mapping: MmapRecord) -> None:
        """Cache a descriptor of the file behind `mapping`, if it is still reachable."""
        if self._on_mapping:
            self._on_mapping(mapping)
        if may_be_remapped_text(mapping):
            if source := find_text_source(mapping, self._duplicate_descriptor):
                self._source_by_remapping[mapping] = source
        else:
            self._cache_descriptor(mapping)

    def _duplicate_descriptor(self, mapping: MmapRecord) -> int | None:
        self._cache_descriptor(mapping)
        with self._lock:
            self._mtime_by_mapping.pop(mapping, None)
            descriptor = self._descriptors.get((mapping.path, *(mapping.inode or (0, 0))))
            return None if descriptor is None else os.dup(descriptor)

    def _cache_descriptor(self, mapping: MmapRecord) -> None:
        if not (mapping.inode and mapping.inode[0] and mapping.path.startswith("/")):
            return
        key = (mapping.path, *mapping.inode)
        with self._lock:
            descriptor = self._descriptors.pop(key, None) or _open_mapped_file(
                mapping, mapping.inode[0]
            )
            if descriptor is None:
                return
            self._descriptors[key] = descriptor
            mtime = os.fstat(descriptor).st_mtime_ns
            self._mtime_by_mapping.setdefault(mapping, mtime)
            if self.file_versions.get(key) != mtime:
                versions = {**self.file_versions, key: mtime}
                if len(self._descriptors) > self._capacity:
                    oldest_key = next(iter(self._descriptors))
                    os.close(self._descriptors.pop(oldest_key))
                    del versions[oldest_key]
                self.file_versions = frozendict(versions)

    def add_file_version(self, mapping: MmapRecord, mapped_at: int) -> MmapRecord:
        """Return `mapping` with its inode generation replaced by the file's mtime.

        The mtime distinguishes the versions of a file that is overwritten in place and run
        again. A copy of a file's text in anonymous memory becomes a mapping of that file.
        """
        if may_be_remapped_text(mapping):
            # The process may have been still copying when the record was first seen.
            source = self._source_by_remapping.pop(mapping, None)
            mapping = source or find_text_source(mapping, self._duplicate_descriptor) or mapping
        with self._lock:
            mtime_at_open = self._mtime_by_mapping.pop(mapping, None)
            if (
                not mapping.inode
                or (key := (mapping.path, *mapping.inode)) not in self._descriptors
            ):
                return mapping
            file_stat = os.fstat(self._descriptors[key])
            version = mtime_at_open or self.file_versions[key]
        was_opened_too_late = mapped_at < version <= file_stat.st_ctime_ns
        return mapping._replace(
            inode=(key[1], _UNKNOWN_VERSION if was_opened_too_late else version)
        )

    def attach_descriptors(self, images: list[Image]) -> list[Image]:
        """Return `images`, each with a path to the executed file, valid until the next call."""
        self._close_duplicates()
        paths = {image.name for image in images if image.kind == "file"}

        def find_path(image: Image) -> str:
            inode, version = image.mapping.inode or (0, 0)
            if (descriptor := descriptor_by_version.get((image.name, inode, version))) is not None:
                self._duplicates.append(os.dup(descriptor))
                return f"/proc/self/fd/{self._duplicates[-1]}"
            # Its descriptor may have been evicted.
            is_unchanged = version != _UNKNOWN_VERSION and _has_version(image.name, inode, version)
            return image.name if is_unchanged else ""

        with self._lock:
            descriptor_by_version = {
                (path, inode, os.fstat(descriptor).st_mtime_ns): descriptor
                for (path, inode, _), descriptor in self._descriptors.items()
                if path in paths
            }
            return [
                image.with_mapping(path=find_path(image)) if image.kind == "file" else image
                for image in images
            ]

    def list_open_paths(self, mapping: MmapRecord) -> list[str]:
        """Return paths to the inode of `mapping`, in whichever namespace its process runs.

        They are valid until the next `attach_descriptors`.
        """
        identity = (mapping.path, mapping.inode[0] if mapping.inode else 0)
        with self._lock:
            # An inode number can be reused, and the last entry is the most recent.
            keys = [key for key in self._descriptors if key[:2] == identity][-1:]
            duplicates = [os.dup(self._descriptors[key]) for key in keys]
        self._duplicates += duplicates
        return [f"/proc/self/fd/{descriptor}" for descriptor in duplicates]

    def _close_duplicates(self) -> None:
        while self._duplicates:
            os.close(self._duplicates.pop())

    def close(self) -> None:
        self._close_duplicates()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _has_version(path: str, inode: int, mtime_ns: int) -> bool:
    try:
        file_stat = os.stat(path)
    except OSError:
        return False
    return (file_stat.st_ino, file_stat.st_mtime_ns) == (inode, mtime_ns)


def _open_mapped_file(mapping: MmapRecord, inode: int) -> int | None:
    proc_directory = f"/proc/{mapping.pid}"
    for path in _iter_candidate_paths(proc_directory, mapping):
        with suppress(OSError, ValueError):
            if os.stat(path).st_ino == inode and (descriptor := open_regular(path)) is not None:
                return descriptor
    return None


def _iter_candidate_paths(proc_directory: str, mapping: MmapRecord) -> Iterator[str]:
    yield f"{proc_directory}/map_files/{mapping.start:x}-{mapping.start + mapping.size:x}"
    yield f"{proc_directory}/root{mapping.path}"
    if not os.path.exists(f"{proc_directory}/root"):  # The process exited, but may be a zombie.
        yield mapping.path
    yield f"{proc_directory}/exe"
    with suppress(OSError):
        yield from [f"{proc_directory}/fd/{name}" for name in os.listdir(f"{proc_directory}/fd")]
