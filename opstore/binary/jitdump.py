"""Jitdumps: the binary logs in which runtimes describe their generated code."""

import os
import re
import struct
import threading
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opstore.binary.demangle import demangle_name
from opstore.model.host import RecordingHost
from opstore.model.record import Record
from opstore.profile.arrays import Addresses, Ints, expand_ranges

_BYTE_ORDERS = {b"DTiJ": "<", b"JiTD": ">"}
_CODE_LOAD, _CODE_MOVE, _DEBUG_INFO, _UNWINDING_INFO = 0, 1, 2, 4
_HEADER_SIZE, _PREFIX_SIZE, _NAME_OFFSET = 40, 16, 56
_CLOSE_RECORD_SIZE, _MOVE_RECORD_SIZE = 16, 64
_MAX_RECORD_TYPE = 63
_MAX_RECORD_SIZE = 1 << 28
_MAX_NAME_SIZE = 1 << 16
_CHUNK_SIZE = 1 << 20
_MAX_REORDERING_NS = 60 * 10**9
_MAX_CACHED_DUMPS = 128
_MAX_UNINDEXED_LOADS = 8192
# V8 fills the header's padding with this, and adds the size of an ELF header to each debug entry.
_V8_PADDING, _V8_LINE_BIAS = 0xDEADBEEF, 64
MAX_TIME = 2**62

LOAD_FIELDS = np.dtype(
    [(name, "i8") for name in ("time", "size", "offset", "position", "debug", "unwinding")]
    + [("start", "u8"), ("index", "u8")]
)
"""A JIT_CODE_LOAD or JIT_CODE_MOVE. `offset` is the position of the code in the dump, which
distinguishes loads at one address. `position`, `debug` and `unwinding` locate its records.
A move repeats the `offset` of its load, whose row has the name, lines and unwinding data."""


class UnwindingInfo(Record):
    """An `.eh_frame` section, and its distance from the start of the code that it describes."""

    eh_frame: bytes
    address: int


class _AddressIndex(NamedTuple):
    """The first rows of a dump's loads, sorted by address, with the highest end up to each."""

    rows: Ints
    starts: Addresses
    max_ends: Addresses


def _build_address_index(loads: np.ndarray) -> _AddressIndex:
    rows = loads["start"].argsort(kind="stable")
    starts = loads["start"][rows]
    ends = starts + loads["size"][rows].view(np.uint64)
    return _AddressIndex(rows, starts, np.maximum.accumulate(ends))


class Jitdump:
    """An incremental index of a dump to which the runtime may still be appending.

    Names, lines and unwinding data stay in the file until they are requested. The index owns
    `descriptor`. It may be queried on any thread.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._header = b""
        self.order = ""
        self.created = 0
        """The header's timestamp, in a unit that depends on the runtime. 0 until it is flushed."""
        self.last_time = 0
        self.loads = self._buffer = np.zeros(0, LOAD_FIELDS)
        self._address_index = _build_address_index(self.loads)
        self._position = 0
        self._pid_bytes = b""
        self._metadata_positions = {_DEBUG_INFO: 0, _UNWINDING_INFO: 0}

    def __del__(self) -> None:
        # Address spaces, pending batches and the cache share a dump, so none of them can close it.
        os.close(self._descriptor)

    def is_same_file(self, other: Jitdump) -> bool:
        """Return whether `other` reads the same inode, and this index is still valid for it."""
        return os.path.sameopenfile(self._descriptor, other._descriptor) and self.is_intact()

    def is_intact(self) -> bool:
        """Return whether the file still has its header: a runtime truncates an existing dump."""
        return self._read(0, len(self._header)) == self._header

    def read_new_records(self) -> None:
        """Extend `loads` with the complete records that were appended since the last call."""
        with self._lock:
            if not self._header:
                self._read_header()
            size = os.fstat(self._descriptor).st_size if self.order and self.is_intact() else 0
            while self._position + _PREFIX_SIZE <= size and self._read_chunk(size):
                pass

    def has_unflushed_records(self) -> bool:
        """Read new records, and return whether the file ends inside the records of a load.

        A runtime flushes its buffer when it is full, which is rarely at the end of a load.
        """
        size = os.fstat(self._descriptor).st_size
        self.read_new_records()  # After the stat, so that a record that is appended now is no tail.
        if not len(self.loads):
            return False
        position, offset, code_size = self.loads[["position", "offset", "size"]][-1].item()
        end: int = max(offset + code_size, position + _MOVE_RECORD_SIZE * (offset < position))
        return size > end and size != end + _CLOSE_RECORD_SIZE

    def find_rows(self, offsets: Ints) -> Ints:
        """Return the row in `loads` of the code at each offset in the dump, or -1."""
        if not len(loads := self.loads):
            return np.full(len(offsets), -1)
        positions = loads["position"]
        rows: Ints = (positions.searchsorted(offsets, "right") - 1).clip(0)
        distances = offsets - loads["offset"][rows]
        rows[(distances < 0) | (distances >= loads["size"][rows])] = -1
        return rows

    def select_loads(self, sorted_addresses: Addresses) -> np.ndarray:
        """Return the loads that contain any of `sorted_addresses`, in the dump's order."""
        with self._lock:
            loads = self.loads
            if len(loads) - len(self._address_index.rows) > _MAX_UNINDEXED_LOADS:
                self._address_index = _build_address_index(loads)
            rows, starts, max_ends = self._address_index
        # Both bounds ascend, so raising each first row to the previous end removes the overlaps.
        ends = starts.searchsorted(sorted_addresses, "right")
        firsts = max_ends.searchsorted(sorted_addresses, "right")
        firsts[1:] = np.maximum(firsts[1:], ends[:-1])
        candidates = np.sort(rows[expand_ranges(firsts, (ends - firsts).clip(0))])
        loads = np.concatenate([loads[candidates], loads[len(rows) :]])
        indexes = sorted_addresses.searchsorted(loads["start"])
        distances = sorted_addresses.take(indexes, mode="clip") - loads["start"]
        selected: np.ndarray = loads[distances < loads["size"].view(np.uint64)]
        return selected

    def read_name(self, row: int) -> str:
        """Return the demangled name of `loads[row]`."""
        load = self.loads[row]
        start = int(load["position"]) + _NAME_OFFSET
        name = self._read(start, min(int(load["offset"]) - start, _MAX_NAME_SIZE))
        return demangle_name(name.partition(b"\0")[0].decode(errors="surrogateescape"))

    def read_lines(self, row: int) -> list[tuple[int, str, int]]:
        """Return the offset in the code, file and line of each debug entry of `loads[row]`."""
        load = self.loads[row]
        body = self._read_body(int(load["debug"]))
        if len(body) < 16:
            return []
        address, count = struct.unpack_from(f"{self.order}QQ", body)
        if body[:8] != self._read(int(load["position"]) + 32, 8):
            return []  # The record describes other code.
        if self._header[16:20] == struct.pack(f"{self.order}I", _V8_PADDING):
            address += _V8_LINE_BIAS
        entries: list[tuple[int, str, int]] = []
        position, file = 16, ""
        while len(entries) < count and (end := body.find(b"\0", position + 16)) >= 0:
            entry_address, line = struct.unpack_from(f"{self.order}Qi", body, position)
            if (name := body[position + 16 : end]) != b"\xff":  # That repeats the previous file.
                file = name.decode(errors="surrogateescape")
            entries.append((entry_address - address, file, max(line, 0)))
            position = end + 1
        return entries

    def read_unwinding_info(self, row: int) -> UnwindingInfo | None:
        """Return the unwinding data of `loads[row]`, or None if it has none."""
        load = self.loads[row]
        body = self._read_body(int(load["unwinding"]))
        if len(body) < 24:
            return None
        size, header_size = struct.unpack_from(f"{self.order}QQ", body)
        eh_frame = body[24 : 24 + max(size - header_size, 0)]
        return UnwindingInfo(eh_frame, (int(load["size"]) + 7) & -8) if eh_frame else None

    def _read(self, position: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, position)

    def _read_body(self, position: int) -> bytes:
        if not position or len(prefix := self._read(position, 8)) < 8:
            return b""
        length = min(struct.unpack(f"{self.order}4xI", prefix)[0], _MAX_RECORD_SIZE)
        return self._read(position + _PREFIX_SIZE, max(length - _PREFIX_SIZE, 0))

    def _read_header(self) -> None:
        if len(header := self._read(0, _HEADER_SIZE)) == _HEADER_SIZE:
            self._header, self.order = header, _BYTE_ORDERS.get(header[:4], "")
            if self.order:
                self._position, self.created = struct.unpack_from(f"{self.order}8xI12xQ", header)

    def _read_chunk(self, file_size: int) -> bool:
        """Index the records that start in the next chunk. Return whether the position advanced."""
        base, start = self._position, 0
        data = self._read(base, _CHUNK_SIZE + _MAX_NAME_SIZE)
        unpack_prefix = struct.Struct(f"{self.order}IIQ").unpack_from
        rows: list[tuple[int, ...]] = []
        while start < _CHUNK_SIZE and start + _PREFIX_SIZE <= len(data):
            kind, length, time = unpack_prefix(data, start)
            is_valid = (
                kind <= _MAX_RECORD_TYPE
                and _PREFIX_SIZE <= length < _MAX_RECORD_SIZE
                and self.last_time - _MAX_REORDERING_NS <= time < MAX_TIME
            )
            if is_valid and base + start + length > file_size:
                break
            if is_valid and kind == _CODE_LOAD:
                is_valid = self._add_load(rows, data, base, start, length, time)
            elif (
                is_valid and kind == _CODE_MOVE and _MOVE_RECORD_SIZE <= length <= len(data) - start
            ):
                self._append_rows(rows)
                address, index = struct.unpack_from(f"{self.order}40xQ8xQ", data, start)
                self._add_move(base + start, time, address, index)
            elif is_valid and kind in self._metadata_positions:
                self._metadata_positions[kind] = base + start
            start = start + length if is_valid else self._find_next_load(data, start + 1)
        self._append_rows(rows)
        self._position = base + start
        return start > 0

    def _add_load(
        self, rows: list[tuple[int, ...]], data: bytes, base: int, start: int, size: int, time: int
    ) -> bool:
        """Append the load at `start` of `data` to `rows`. Return whether it is well formed."""
        if (name_end := data.find(b"\0", start + _NAME_OFFSET, start + size)) < 0:
            return False
        address, code_size, index = struct.unpack_from(f"{self.order}32xQQQ", data, start)
        if not 0 < start + size - code_size - name_end <= 8:
            return False
        self._pid_bytes = data[start + 16 : start + 20]
        positions = self._metadata_positions
        if code_size:
            offset = base + start + size - code_size
            rows.append(
                (time, code_size, offset, base + start, *positions.values(), address, index)
            )
            self.last_time = max(self.last_time, time)
        positions[_DEBUG_INFO] = positions[_UNWINDING_INFO] = 0
        return True

    def _add_move(self, position: int, time: int, address: int, index: int) -> None:
        if len(matches := np.flatnonzero(self.loads["index"] == index)):
            size, offset = self.loads[["size", "offset"]][matches[0]].item()
            self._append_rows([(time, size, offset, position, 0, 0, address, index)])
            self.last_time = max(self.last_time, time)

    def _find_next_load(self, data: bytes, start: int) -> int:
        """Return the next index in `data` at which a load record may start.

        A forked child flushes its copy of the parent's buffer, which the parent then writes again.
        The second copy starts in the middle of a record.
        """
        self._metadata_positions = dict.fromkeys(self._metadata_positions, 0)
        pattern = re.compile(rb"\x00{4}.{12}" + re.escape(self._pid_bytes), re.DOTALL)
        match = pattern.search(data, start)
        return match.start() if match else max(start, len(data) - _PREFIX_SIZE - 3)

    def _append_rows(self, rows: list[tuple[int, ...]]) -> None:
        """Move `rows` to `loads`. Views that other threads hold stay valid."""
        count, new_count = len(self.loads), len(self.loads) + len(rows)
        if new_count > len(self._buffer):
            self._buffer = np.empty(2 * new_count, LOAD_FIELDS)
            self._buffer[:count] = self.loads
        self._buffer[count:new_count] = np.array(rows, LOAD_FIELDS)
        self.loads = self._buffer[:new_count]
        rows.clear()


class JitdumpCache:
    """The open dumps of one recording, by image key. An open dump outlives its path."""

    def __init__(self) -> None:
        self._dumps: dict[str, Jitdump] = {}
        self._lock = threading.Lock()

    def add_dump(self, key: str, dump: Jitdump) -> None:
        """Make `dump` the most recently used entry."""
        with self._lock:
            self._dumps.pop(key, None)
            self._dumps[key] = dump
            if len(self._dumps) > _MAX_CACHED_DUMPS:
                del self._dumps[next(iter(self._dumps))]

    def get_dump(self, key: str) -> Jitdump | None:
        """Return the dump of `key`, or None if it is not open or was overwritten."""
        dump = self._dumps.get(key)
        return dump if dump and dump.is_intact() else None


_CACHE_BY_HOST: WeakKeyDictionary[RecordingHost, JitdumpCache] = WeakKeyDictionary()


def get_jitdump_cache(host: RecordingHost) -> JitdumpCache:
    """Return the cache that the converter, unwinder and symbolizer of `host`'s recording share."""
    return _CACHE_BY_HOST.setdefault(host, JitdumpCache())
