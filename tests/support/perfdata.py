"""Builds perf.data files, following perf_event_open(2) and perf.data-file-format.txt."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import zstandard

from tests.support.elf import TEXT_OFFSET, Binary

SECOND = 1_000_000_000
START = 5000 * SECOND
HOST = "builder"
KERNEL_TEXT = 0xFFFFFFFF81000000
CONTEXT_KERNEL, CONTEXT_USER = 2**64 - 128, 2**64 - 512

IP, TID, TIME, CALLCHAIN, CPU, PERIOD, RAW, IDENTIFIER = (
    1 << index for index in (0, 1, 2, 5, 7, 8, 10, 16)
)
MMAP, LOST, COMM, EXIT, THROTTLE, FORK, SAMPLE, MMAP2 = 1, 2, 3, 4, 5, 7, 9, 10
HEADER_ATTR, HEADER_BUILD_ID, FINISHED_ROUND, AUXTRACE, HEADER_FEATURE = 64, 67, 68, 71, 80
COMPRESSED, COMPRESSED2 = 81, 83
KERNEL_MODE, USER_MODE = 1, 2
_MISC_EXEC = 1 << 13
_MISC_BUILD_ID_SIZE = 1 << 15
_SAMPLE_ID_ALL_BIT = 18
_BUILD_ID, _HOSTNAME, _OSRELEASE, _ARCH, _EVENT_DESC, _COMPRESSION = 2, 3, 4, 6, 12, 27
_FIRST_ID = 700


@dataclass(frozen=True)
class Event:
    """The name and `perf_event_attr` fields of a recorded event."""

    name: str = "cpu-clock"
    type: int = 1
    config: int = 0
    fields: int = PERIOD
    """Sample fields other than the identifier, address, thread, time and CPU, which all have."""
    period: int = 1000
    attr_size: int = 128


class Recording:
    """Builds records in call order. The default timestamp is just after the latest one."""

    def __init__(
        self,
        events: Sequence[Event] = (Event(),),
        order: str = "<",
        bits: int = 64,
        host: str = HOST,
    ) -> None:
        self.events, self.order, self.bits, self.host = events, order, bits, host
        self.records: list[bytes] = []
        self.build_ids: dict[str, bytes] = {}
        self.now = START
        self._is_compressed = False

    def pack(self, layout: str, *values: int) -> bytes:
        """Pack `values` by the struct format `layout`, in the recording's byte order."""
        return struct.pack(self.order + layout, *values)

    def encode(self, record_type: int, body: bytes, misc: int = 0) -> bytes:
        """Return `body` with a record header."""
        return self.pack("IHH", record_type, misc, 8 + len(body)) + body

    def add_record(self, record_type: int, body: bytes = b"", misc: int = 0) -> None:
        """Append a record of any type."""
        self.records.append(self.encode(record_type, body, misc))

    def add_sample(
        self,
        pid: int,
        address: int,
        *,
        count: int = 1,
        tid: int | None = None,
        cpu: int = 0,
        time: int | None = None,
        period: int = 1000,
        event: int = 0,
        callers: Sequence[int] = (),
        raw: bytes = bytes(4),
    ) -> None:
        """Append `count` samples at `address`. `callers` are innermost first."""
        fields, is_kernel = self.events[event].fields, address >= KERNEL_TEXT
        optional_fields = self.pack("Q", period) if fields & PERIOD else b""
        if fields & CALLCHAIN:
            chain = [CONTEXT_KERNEL if is_kernel else CONTEXT_USER, address, *callers]
            optional_fields += self.pack(f"{len(chain) + 1}Q", len(chain), *chain)
        if fields & RAW:
            optional_fields += self.pack("I", len(raw)) + raw
        for _ in range(count):
            sample_id = (pid, tid or pid, self._advance_clock(time), cpu, 0)
            body = self.pack("QQIIQII", _FIRST_ID + event, address, *sample_id) + optional_fields
            self.add_record(SAMPLE, body, KERNEL_MODE if is_kernel else USER_MODE)

    def add_mmap(
        self,
        pid: int,
        start: int,
        size: int,
        path: str | Path,
        offset: int = 0,
        time: int | None = None,
    ) -> None:
        """Append an MMAP2 record for an executable mapping."""
        body = self.pack("IIQQQ24xII", pid, pid, start, size, offset, 5, 2) + _encode_padded(path)
        self._add_sideband(MMAP2, body, pid, time, USER_MODE)

    def map_binary(self, pid: int, binary: Binary, start: int) -> None:
        """Map the text of `binary` at `start`, and register its build-id."""
        self.build_ids[str(binary.path)] = binary.build_id
        self.add_mmap(pid, start, binary.text_size, binary.path, TEXT_OFFSET)

    def map_kernel(self) -> None:
        """Append the mapping of the kernel's text at `KERNEL_TEXT`."""
        body = self.pack("iIQQQ", -1, 0, KERNEL_TEXT, 1 << 24, KERNEL_TEXT)
        self._add_sideband(MMAP, body + _encode_padded("[kernel.kallsyms]_text"), 0, 0, KERNEL_MODE)

    def add_comm(
        self, pid: int, name: str, tid: int | None = None, time: int | None = None
    ) -> None:
        """Append a COMM record that renames a thread."""
        self._add_sideband(COMM, self.pack("II", pid, tid or pid) + _encode_padded(name), pid, time)

    def add_exec(self, pid: int, name: str, time: int | None = None) -> None:
        """Append a COMM record with the exec flag."""
        self._add_sideband(
            COMM, self.pack("II", pid, pid) + _encode_padded(name), pid, time, _MISC_EXEC
        )

    def add_fork(
        self, parent: int, pid: int, tid: int | None = None, synthesised: bool = False
    ) -> None:
        """Append a FORK record for a process or, with `tid`, a thread."""
        time = self._advance_clock(None)
        body = self.pack("IIIIQ", pid, parent, tid or pid, parent, time)
        self._add_sideband(FORK, body, parent, time, _MISC_EXEC * synthesised)

    def add_exit(self, pid: int, tid: int | None = None) -> None:
        """Append an EXIT record for thread `tid` of `pid`, by default the main one."""
        time = self._advance_clock(None)
        self._add_sideband(EXIT, self.pack("IIIIQ", pid, 1, tid or pid, 1, time), pid, time)

    def add_lost(self, count: int) -> None:
        """Append a LOST record for `count` samples."""
        self._add_sideband(LOST, self.pack("QQ", _FIRST_ID, count), 0, None)

    def add_throttle(self) -> None:
        """Append a THROTTLE record."""
        self._add_sideband(THROTTLE, self.pack("QQQ", self.now, _FIRST_ID, _FIRST_ID), 0, None)

    def add_aux_data(self, payload: bytes) -> None:
        """Append an AUXTRACE record, then `payload`, which the record's size excludes."""
        self.add_record(AUXTRACE, self.pack("QQQ4I", len(payload), 0, 0, 0, 0, 0, 0))
        self.records[-1] += payload

    def end_round(self) -> None:
        """Append a FINISHED_ROUND record."""
        self.add_record(FINISHED_ROUND)

    def compress(self, record_type: int, chunk_size: int) -> None:
        """Compress as `perf record -z` does: one zstd stream, flushed every `chunk_size` bytes."""
        data, stream = b"".join(self.records), zstandard.ZstdCompressor().compressobj()
        self.records, self._is_compressed = [], True
        for start in range(0, len(data), chunk_size):
            chunk = stream.compress(data[start : start + chunk_size])
            chunk += stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            if record_type == COMPRESSED2:
                chunk = self.pack("Q", len(chunk)) + chunk + bytes(-len(chunk) % 8)
            self.add_record(record_type, chunk)

    def encode_file(self, killed: bool = False) -> bytes:
        """Return the file format. With `killed`, omit the data size and the features."""
        ids = b"".join(self.pack("Q", _FIRST_ID + index) for index in range(len(self.events)))
        attrs = b"".join(
            self._encode_attr(event) + self.pack("QQ", 104 + 8 * index, 8)
            for index, event in enumerate(self.events)
        )
        data, data_offset = b"".join(self.records), 104 + len(ids) + len(attrs)
        features = self._encode_features()
        header = self._get_magic() + self.pack("QQ", 104, len(attrs) // len(self.events))
        header += self.pack(
            "4Q16x", 104 + len(ids), len(attrs), data_offset, 0 if killed else len(data)
        )
        bitmap = self.pack("Q" if self.bits == 64 else "I", sum(1 << bit for bit in features))
        prefix = header + bitmap.ljust(32, b"\0") + ids + attrs + data
        if killed:
            return prefix
        table, position = b"", len(prefix) + 16 * len(features)
        for section in features.values():
            table += self.pack("QQ", position, len(section))
            position += len(section)
        return prefix + table + b"".join(features.values())

    def encode_pipe(self) -> bytes:
        """Return the pipe format."""
        parts = [self._get_magic(), self.pack("Q", 16)]
        for index, event in enumerate(self.events):
            parts.append(
                self.encode(
                    HEADER_ATTR, self._encode_attr(event) + self.pack("Q", _FIRST_ID + index)
                )
            )
        for feature, data in self._encode_features().items():
            if feature != _BUILD_ID:
                body = self.pack("Q", feature) + data + bytes(-len(data) % 8)
                parts.append(self.encode(HEADER_FEATURE, body))
        return b"".join([*parts, self._encode_build_id_table(HEADER_BUILD_ID), *self.records])

    def write(self, path: str | Path = "perf.data", pipe: bool = False) -> Path:
        """Write the recording to `path`, and return that path."""
        Path(path).write_bytes(self.encode_pipe() if pipe else self.encode_file())
        return Path(path)

    def _advance_clock(self, time: int | None) -> int:
        time = self.now + 1000 if time is None else time
        self.now = max(self.now, time)
        return time

    def _add_sideband(
        self, record_type: int, body: bytes, pid: int, time: int | None, misc: int = 0
    ) -> None:
        self.add_record(
            record_type,
            body + self.pack("IIQIIQ", pid, pid, self._advance_clock(time), 0, 0, _FIRST_ID),
            misc,
        )

    def _get_magic(self) -> bytes:
        return b"PERFILE2" if self.order == "<" else b"2ELIFREP"

    def _encode_attr(self, event: Event) -> bytes:
        # Big-endian ABIs allocate bit-fields from the high bit.
        flags = 1 << (_SAMPLE_ID_ALL_BIT if self.order == "<" else 63 - _SAMPLE_ID_ALL_BIT)
        fields = IDENTIFIER | IP | TID | TIME | CPU | event.fields
        prefix = self.pack("IIQQ", event.type, event.attr_size, event.config, event.period)
        return (prefix + self.pack("QQQ", fields, 0, flags)).ljust(event.attr_size, b"\0")

    def _encode_string(self, text: str) -> bytes:
        return self.pack("I", len(_encode_padded(text))) + _encode_padded(text)

    def _encode_build_id_table(self, record_type: int) -> bytes:
        return b"".join(
            self.encode(
                record_type,
                self.pack("i", -1)
                + build_id
                + bytes([20, 0, 0, 0])
                + _encode_padded(path)
                + bytes(4),
                USER_MODE | _MISC_BUILD_ID_SIZE,
            )
            for path, build_id in self.build_ids.items()
        )

    def _encode_features(self) -> dict[int, bytes]:
        descriptions = self.pack("II", len(self.events), self.events[0].attr_size)
        for index, event in enumerate(self.events):
            descriptions += (
                self._encode_attr(event) + self.pack("I", 1) + self._encode_string(event.name)
            )
            descriptions += self.pack("Q", _FIRST_ID + index)
        features = {
            _BUILD_ID: self._encode_build_id_table(0),
            _HOSTNAME: self._encode_string(self.host),
            _OSRELEASE: self._encode_string("6.1.0"),
            _ARCH: self._encode_string("x86_64" if self.order == "<" else "s390x"),
            _EVENT_DESC: descriptions,
            _COMPRESSION: self.pack("5I", 0, 1, 1, 1, 1 << 20) * self._is_compressed,
        }
        return {feature: data for feature, data in features.items() if data}


def build_process_recording(count: int, path: str = "/opt/app", **options: object) -> Recording:
    """Return a recording of pid 10, with `count` samples in a mapping at 0x10000."""
    recording = Recording(**options)
    recording.add_exec(10, "app")
    recording.add_mmap(10, 0x10000, 0x10000, path)
    recording.add_sample(10, 0x10010, count=count)
    return recording


def build_binary_recording(
    binary: Binary, counts: dict[str, int], start: int = 0x7000_0000
) -> Recording:
    """Return a recording of pid 10, with `counts[name]` samples in each function."""
    recording = Recording(order=binary.order, bits=binary.bits)
    recording.add_exec(10, "app")
    recording.map_binary(10, binary, start)
    for function, count in counts.items():
        recording.add_sample(10, start + binary.get_function_offset(function) + 4, count=count)
    return recording


def _encode_padded(text: str | Path) -> bytes:
    data = os.fsencode(text)
    return data + bytes(8 - len(data) % 8)
