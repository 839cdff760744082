"""Encodes the protobuf wire format for many messages at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opstore.profile.arrays import Ints, compute_run_starts, expand_ranges

_VARINT, _DELIMITED = 0, 2


class ByteRows(NamedTuple):
    """Byte strings concatenated in `data`, with the length of each in `sizes`."""

    data: NDArray[np.uint8]
    sizes: Ints

    @classmethod
    def from_strings(cls, strings: Sequence[bytes]) -> ByteRows:
        """Return one row for each of `strings`."""
        sizes = np.array([len(string) for string in strings], np.int64)
        return cls(np.frombuffer(b"".join(strings), np.uint8), sizes)

    def take_rows(self, rows: Ints) -> ByteRows:
        """Return the rows at the indexes `rows`, in that order."""
        sizes = self.sizes[rows]
        return ByteRows(
            self.data[expand_ranges(compute_run_starts(self.sizes)[rows], sizes)], sizes
        )

    def join_runs(self, counts: Ints) -> ByteRows:
        """Concatenate consecutive rows in groups of `counts`, each of which must be positive."""
        return ByteRows(
            self.data, np.add.reduceat(self.sizes, compute_run_starts(counts), dtype=np.int64)
        )


def encode_varints(values: Ints) -> ByteRows:
    """Return one row for each of `values`, encoded as a varint."""
    remainder: Ints = values.astype(np.uint32 if values.dtype == np.int32 else np.uint64)
    max_size = max(1, -(-int(remainder.max(initial=0)).bit_length() // 7))
    encoded, is_used = (
        np.empty((len(remainder), max_size), np.uint8),
        np.ones((len(remainder), max_size), bool),
    )
    sizes = np.ones(len(remainder), np.uint8)
    for byte_index in range(max_size - 1):
        is_used[:, byte_index + 1] = has_next_byte = remainder > 0x7F
        encoded[:, byte_index] = remainder.astype(np.uint8) | (has_next_byte.view(np.uint8) << 7)
        sizes += has_next_byte
        remainder >>= 7
    encoded[:, -1] = remainder
    return ByteRows(encoded.ravel().compress(is_used.ravel()), sizes)


def join_columns(*columns: ByteRows) -> ByteRows:
    """Join the n-th rows of all the columns, for each n."""
    sizes = np.column_stack([column.sizes for column in columns]).astype(np.int64)
    column_ids = np.repeat(
        np.tile(np.arange(len(columns), dtype=np.uint8), len(sizes)), sizes.ravel()
    )
    data = np.empty(len(column_ids), np.uint8)
    for index, column in enumerate(columns):
        data[column_ids == index] = column.data
    return ByteRows(data, sizes.sum(axis=1))


def _encode_tags(field_number: int, wire_type: int, count: int) -> ByteRows:
    return encode_varints(np.full(count, field_number << 3 | wire_type, np.int32))


def encode_number_field(field_number: int, values: Ints) -> ByteRows:
    """Return one tagged varint field for each of `values`."""
    return join_columns(_encode_tags(field_number, _VARINT, len(values)), encode_varints(values))


def encode_delimited_field(field_number: int, *payloads: ByteRows) -> ByteRows:
    """Return one length-delimited field for each row of the joined `payloads`."""
    sizes = np.stack([rows.sizes for rows in payloads]).sum(axis=0, dtype=np.int64)
    return join_columns(
        _encode_tags(field_number, _DELIMITED, len(sizes)), encode_varints(sizes), *payloads
    )
