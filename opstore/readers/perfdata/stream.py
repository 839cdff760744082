"""Reads the data section of a perf.data as chunks of complete records."""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
lazy import zstandard

from opstore.errors import FormatError
from opstore.perf.abi import Record, Sample
from opstore.perf.buffers import ReadAt, ReadInto, allocate_buffer
from opstore.perf.framing import MAX_RECORD_TYPE, Records, split_records
from opstore.readers.perfdata.header import HEADER_RECORDS, MAX_SECTION_BYTES, PerfHeader

CHUNK_BYTES = 2 << 20
_MIN_WINDOW_BYTES = 1 << 17
_COMPRESSED = (Record.COMPRESSED, Record.COMPRESSED2)
# Small input chunks bound the output size of one zstd call.
_DECOMPRESS_INPUT_BYTES = 2048


class InvalidRecordError(FormatError):
    """An invalid header at byte `position`. `remainder` is the data from there."""

    def __init__(self, position: int, remainder: bytes) -> None:
        super().__init__(f"there is no valid record at byte {position} of its data")
        self.remainder = remainder


class RecordStream:
    """Iterates over chunks of records, and passes header records to `header`.

    Kernel records are split in bulk. Unaligned records and records with a trailing payload are read
    one at a time. After iteration, `ends_cleanly` is false if the last record was truncated.
    """

    def __init__(
        self,
        read_into: ReadInto,
        header: PerfHeader,
        count_rounds: Callable[[int], None],
        chunk_bytes: int = CHUNK_BYTES,
        read_at: ReadAt | None = None,
    ) -> None:
        self._read_at = read_at
        self._read_into = read_into
        self._is_at_eof = False
        self._header = header
        self._count_rounds = count_rounds
        self._base_chunk_bytes = chunk_bytes
        self._buffer = memoryview(b"")
        self._position = 0
        self._decompressor: Any = None
        self._decompressed = bytearray()
        self._deferred_round_count = 0
        self.unknown_records = 0
        self.ends_cleanly = True

    @property
    def _chunk_bytes(self) -> int:
        """The chunk size, scaled up for samples with stacks to keep batches large."""
        attrs = self._header.attr_table.attrs[:8]
        if any(attr.stack_user for attr in attrs):
            return 7 * self._base_chunk_bytes
        has_callchains = any(attr.sample_type & Sample.CALLCHAIN.value for attr in attrs)
        return self._base_chunk_bytes * (3 if has_callchains else 1)

    def __iter__(self) -> Iterator[Records]:
        window_size = self._chunk_bytes
        try:
            while self._fill_buffer(8):
                record_type, _, size = struct.unpack_from(f"{self._header.order}IHH", self._buffer)
                if (
                    not 0 < record_type <= MAX_RECORD_TYPE
                    or size < 8
                    or (record_type < 64 and size % 8)
                ):
                    self._fill_buffer(self._chunk_bytes)
                    raise InvalidRecordError(self._position, self._buffer.tobytes())
                if not self._fill_buffer(size):
                    break
                if record_type >= Record.HEADER_ATTR:
                    yield from self._read_single_record(record_type, size)
                    continue
                self._fill_buffer(max(window_size, size))
                records, consumed_size = split_records(
                    self._buffer[: max(window_size, size)], self._header.order
                )
                # After an early stop, a small window keeps many such stops from being quadratic.
                window_size = min(self._chunk_bytes, max(4 * consumed_size, _MIN_WINDOW_BYTES))
                if self._read_at:
                    records.reread = partial(self._read_at, self._position, consumed_size)
                self._skip_bytes(consumed_size)
                yield from self._process_user_records(records)
        except InvalidRecordError:
            yield from self._flush_decompressed()
            raise
        yield from self._flush_decompressed()
        self.ends_cleanly &= not self._buffer and not self._decompressed

    def _fill_buffer(self, size: int) -> bool:
        if (buffered_size := len(self._buffer)) < size and not self._is_at_eof:
            buffer = allocate_buffer(max(size, self._chunk_bytes))
            buffer[:buffered_size] = self._buffer
            self._buffer = buffer[: buffered_size + self._read_into(buffer[buffered_size:])]
            self._is_at_eof = len(self._buffer) < len(buffer)
        return len(self._buffer) >= size

    def _skip_bytes(self, size: int) -> None:
        self._position += size
        while size > len(self._buffer):
            size -= len(self._buffer)
            self._buffer = memoryview(b"")
            if not self._fill_buffer(1):
                self.ends_cleanly, size = False, 0
        self._buffer = self._buffer[size:]

    def _read_single_record(self, record_type: int, size: int) -> Iterator[Records]:
        record = self._buffer[:size].tobytes()
        payload_size = 0
        if record_type in (Record.AUXTRACE, Record.HEADER_TRACING_DATA):
            size_field = record[8:16] if record_type == Record.AUXTRACE else record[8:12]
            payload_size = int.from_bytes(
                size_field, "little" if self._header.order == "<" else "big"
            )
        if record_type == Record.HEADER_TRACING_DATA and payload_size <= MAX_SECTION_BYTES:
            self._fill_buffer(size + payload_size)
            self._header.read_tracing_data(self._buffer[size : size + payload_size].tobytes())
        self._skip_bytes(size + payload_size)
        self.unknown_records += record_type > Record.LAST_FROM_PERF
        yield from self._process_user_record(record_type, record)

    def _process_user_records(self, records: Records) -> Iterator[Records]:
        """Yield `records`, and process those that perf wrote (PERF_RECORD_USER_TYPE)."""
        user_rows = np.flatnonzero(records.types >= Record.HEADER_ATTR.value)
        is_round_end = records.types[user_rows] == Record.FINISHED_ROUND.value
        self._deferred_round_count += int(is_round_end.sum())
        compressed_rows = []
        for row in user_rows[~is_round_end].tolist():
            if records.types[row] in _COMPRESSED:
                compressed_rows.append(row)
            elif records.types[row] in HEADER_RECORDS:
                self._header.read_record(int(records.types[row]), records.get_record_bytes(row))
        round_count, self._deferred_round_count = self._deferred_round_count, 0
        if not compressed_rows and not self._decompressed:
            self._count_rounds(round_count)
            round_count = 0
        yield records
        for row in compressed_rows:
            yield from self._process_user_record(
                int(records.types[row]), records.get_record_bytes(row)
            )
        self._deferred_round_count += round_count

    def _process_user_record(self, record_type: int, record: bytes) -> Iterator[Records]:
        if record_type == Record.FINISHED_ROUND:
            self._deferred_round_count += 1
        elif record_type in HEADER_RECORDS:
            self._header.read_record(record_type, record)
        elif record_type in _COMPRESSED:
            data = record[8:]
            if record_type == Record.COMPRESSED2:
                size = struct.unpack(f"{self._header.order}Q", data[:8].ljust(8, b"\0"))[0]
                data = data[8 : 8 + size]
            if self._decompressor is None:
                self._decompressor = zstandard.ZstdDecompressor().decompressobj(
                    read_across_frames=True
                )
            for start in range(0, len(data), _DECOMPRESS_INPUT_BYTES):
                try:
                    self._decompressed += self._decompressor.decompress(
                        data[start : start + _DECOMPRESS_INPUT_BYTES]
                    )
                except zstandard.ZstdError as error:
                    raise FormatError(f"a compressed record is damaged: {error}") from error
                if len(self._decompressed) >= self._chunk_bytes:
                    yield from self._flush_decompressed()

    def _flush_decompressed(self) -> Iterator[Records]:
        if not self._decompressed:
            return
        records, consumed_size = split_records(
            memoryview(bytes(self._decompressed)), self._header.order
        )
        del self._decompressed[:consumed_size]
        if len(self._decompressed) > 0xFFFF:
            raise FormatError(
                f"its compressed data has an invalid record header: {self._decompressed[:8].hex()}"
            )
        self._count_rounds(self._deferred_round_count)
        self._deferred_round_count = 0
        yield records
