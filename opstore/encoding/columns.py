"""Parts: named columns, each in its own zstd frames. LMDB values and snapshots hold the same.

Reading needs no numpy. docs/format.md specifies the bytes.
"""

import sys
from functools import cache
lazy import threading
lazy from collections.abc import Iterable, Mapping, Sequence
lazy from typing import Any

lazy import numpy as np
lazy import zstandard

from opstore.encoding.schema import check_row_count, dump_json, load_json, validate_json
from opstore.errors import FormatError

MAX_ROWS = 1 << 25
MAX_TEXT_BYTES = 1 << 30
FAST_LEVEL = 1
SNAPSHOT_LEVEL = 16
_TEXT_LEVEL = 19
_LARGE_PLANE_BYTES, _LARGE_PLANE_LEVEL = 2 << 20, 6
_MAX_UNBACKED_ROWS = 1 << 16
# A zstd block of 4 bytes holds at most 128 KiB, so a larger declared size is invalid.
_MAX_COMPRESSION_RATIO = 1 << 15
_ITEM_FORMATS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}
_DIRECTORY_SCHEMA = [(str, str, range(1 << 64), [range(1 << 32)])]


class Part:
    """Decodes the columns of one part on demand. Invalid data raises `FormatError`."""

    def __init__(self, data: bytes) -> None:
        position = 4 + int.from_bytes(data[:4], "little")
        self._columns: dict[str, tuple[str, int, list[bytes]]] = {}
        self._max_row_count = _MAX_UNBACKED_ROWS
        directory = validate_json(load_json(data[4:position]), _DIRECTORY_SCHEMA, "part directory")
        for name, kind, row_count, sizes in directory:
            _check_row_limit(name, row_count, MAX_ROWS)
            if len(sizes) > 8:
                raise FormatError(f"column {name!r} has {len(sizes)} frames, but the limit is 8")
            frames = []
            for size in sizes:
                frames.append(data[position : position + size])
                position += size
            if frames:
                _check_row_limit(name, row_count, _MAX_COMPRESSION_RATIO * min(map(len, frames)))
                self._max_row_count = max(self._max_row_count, row_count)
            self._columns[name] = (kind, row_count, frames)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def decode_numbers(self, name: str, max_zero_rows: int = 0) -> memoryview:
        """Return the unsigned integers of column `name`.

        A column of zeros has no frames to bound its length, so it may not have more rows than both
        the part's longest stored column and `max_zero_rows`.
        """
        row_count, frames = self._get_column(name, "numbers")
        _check_row_limit(name, row_count, max(self._max_row_count, max_zero_rows))
        width = 1 << max(len(frames) - 1, 0).bit_length()
        planes = [_decompress_frame(name, frame, row_count, row_count) for frame in frames]
        if len(planes) == 1:
            return memoryview(planes[0])
        values = bytearray(row_count * width)
        for index, plane in enumerate(planes):
            values[index if sys.byteorder == "little" else width - 1 - index :: width] = plane
        return memoryview(values).cast(_ITEM_FORMATS[width])

    def decode_texts(self, name: str) -> list[str]:
        """Return the strings of column `name`."""
        texts = self.decode_bytes(name, "texts").decode(errors="surrogateescape").split("\0")[:-1]
        check_row_count(name, len(texts), self.get_row_count(name))
        return texts

    def get_row_count(self, name: str) -> int:
        """Return the declared number of rows in column `name`."""
        return self._get_column(name)[0]

    def decode_json(self, name: str) -> Any:
        """Return the JSON value of column `name`."""
        return load_json(self.decode_bytes(name, "json"))

    def _get_column(self, name: str, expected_kind: str = "") -> tuple[int, list[bytes]]:
        if name not in self._columns:
            raise FormatError(f"column `{name}` is missing")
        kind, row_count, frames = self._columns[name]
        if expected_kind not in ("", kind):
            raise FormatError(f"column `{name}` has kind {kind!r}, not {expected_kind!r}")
        return row_count, frames

    def decode_bytes(self, name: str, kind: str) -> bytes:
        """Return the decompressed bytes of column `name`, which has texts or JSON."""
        frames = self._get_column(name, kind)[1]
        if len(frames) != 1:
            raise FormatError(f"column `{name}` has {len(frames)} frames, but 1 is expected")
        return _decompress_frame(name, frames[0], 0, MAX_TEXT_BYTES)

    def recompress_frames(self, level: int = SNAPSHOT_LEVEL) -> bytes:
        """Return the bytes of the same part, compressed at the zstd `level`."""
        return _assemble_part(
            (
                (
                    name,
                    kind,
                    row_count,
                    [_decompress_frame(name, frame, 0, MAX_TEXT_BYTES) for frame in frames],
                )
                for name, (kind, row_count, frames) in self._columns.items()
            ),
            level,
        )


def _check_row_limit(name: str, row_count: int, limit: int) -> None:
    if row_count > limit:
        raise FormatError(f"column {name!r} has {row_count} rows, past the limit of {limit} rows")


def encode_part(
    numbers: Mapping[str, Any] = {},
    texts: Mapping[str, Sequence[str]] = {},
    values: Mapping[str, object] = {},
) -> bytes:
    """Encode arrays of unsigned numbers, lists of strings, and values that JSON can hold."""
    columns = [
        (name, "numbers", len(column), _split_byte_planes(column))
        for name, column in numbers.items()
    ]
    for name, lines in texts.items():
        text = "\0".join([*lines, ""])
        if text.count("\0") != len(lines):  # A NUL within a string would split it in two.
            text = "".join(line.replace("\0", "\ufffd") + "\0" for line in lines)
        encoded_text = text.encode(errors="surrogateescape")
        columns.append((name, "texts", len(lines), [encoded_text]))
    columns += [(name, "json", 1, [dump_json(value)]) for name, value in values.items()]
    return _assemble_part(columns, FAST_LEVEL)


def _split_byte_planes(column: Any) -> list[bytes]:
    """Split numbers into their low bytes, their second bytes, and so on, up to the last in use."""
    numbers = np.asarray(column, np.uint64 if isinstance(column, list | tuple) else None)
    width = (int(numbers.max(initial=0)).bit_length() + 7) // 8
    shifted = (numbers >> 8 * index if index else numbers for index in range(width))
    return [plane.astype(np.uint8).tobytes() for plane in shifted]


def _assemble_part(columns: Iterable[tuple[str, str, int, list[bytes]]], level: int) -> bytes:
    directory = []
    frames: list[bytes] = []
    for name, kind, row_count, planes in columns:
        _check_row_limit(name, row_count, MAX_ROWS)
        compressor = _get_compressor(
            _select_compression_level(level, kind, max(map(len, planes), default=0))
        )
        compressed_frames = [compressor.compress(plane) for plane in planes]
        directory.append((name, kind, row_count, [len(frame) for frame in compressed_frames]))
        frames += compressed_frames
    directory_json = dump_json(directory)
    return b"".join([len(directory_json).to_bytes(4, "little"), directory_json, *frames])


def _select_compression_level(level: int, kind: str, size: int) -> int:
    """Return the zstd level: highest for text, but lower where `size` would make it slow."""
    if level == FAST_LEVEL or size > _LARGE_PLANE_BYTES:
        return min(level, _LARGE_PLANE_LEVEL)
    return level if kind == "numbers" else _TEXT_LEVEL


@cache
def _get_thread_state() -> threading.local:
    return threading.local()


def _get_compressor(level: int) -> zstandard.ZstdCompressor:
    """Return a compressor. Only that of `FAST_LEVEL` is cached, as the others use much memory."""
    state = _get_thread_state()
    compressor = getattr(state, "compressor", None) if level == FAST_LEVEL else None
    compressor = compressor or zstandard.ZstdCompressor(level, write_checksum=True)
    if level == FAST_LEVEL:
        state.compressor = compressor
    return compressor


def _decompress_frame(name: str, frame: bytes, min_size: int, max_size: int) -> bytes:
    max_size = min(max_size, len(frame) * _MAX_COMPRESSION_RATIO)
    try:
        if not min_size <= (size := zstandard.frame_content_size(frame)) <= max_size:
            raise FormatError(
                f"a frame of column {name!r} has size {size}, outside {min_size} to {max_size}"
            )
        state = _get_thread_state()
        if not hasattr(state, "decompressor"):
            state.decompressor = zstandard.ZstdDecompressor()
        data: bytes = state.decompressor.decompress(frame)
    except zstandard.ZstdError as error:
        raise FormatError(f"column {name!r}: {error}") from error
    return data
