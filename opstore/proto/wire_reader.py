"""Decodes the protobuf wire format for many small messages at once.

The protobuf library creates a Python object for each number, which is too slow for samples.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from opstore.errors import FormatError
from opstore.profile.arrays import Ints, compute_run_starts, sum_by_id
from opstore.profile.tree import MAX_DEPTH

type Bytes = NDArray[np.uint8]
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_VARINT_BYTES = 10
_MALFORMED = "one of its samples is malformed"


def _decode_varints(data: Bytes, starts: Ints) -> tuple[Ints, Ints]:
    """Return the signed varint at each of `starts`, and the end position of each."""
    current_bytes = data[starts]
    values, ends = (current_bytes & 0x7F).astype(np.int64), starts + 1
    active_rows = np.flatnonzero(current_bytes >= 0x80)
    for shift in range(7, 7 * _MAX_VARINT_BYTES, 7):
        if not len(active_rows):
            break
        current_bytes = data[ends[active_rows]]
        values[active_rows] |= (current_bytes & 0x7F).astype(np.int64) << shift
        ends[active_rows] += 1
        active_rows = active_rows[current_bytes >= 0x80]
    if len(active_rows):
        raise FormatError(f"{_MALFORMED}: a varint is longer than {_MAX_VARINT_BYTES} bytes")
    return values, ends


class Messages:
    """A batch of messages, scanned in parallel: every first field, every second, and so on."""

    def __init__(self, data: Bytes, starts: Ints, ends: Ints) -> None:
        self._data, self._message_count = data, len(starts)
        message_ids = np.flatnonzero(starts < ends)
        positions = starts[message_ids]
        self._fields_by_ordinal: list[tuple[Ints, Ints, Ints, Ints]] = [(positions[:0],) * 4]
        """Each field's number, message, first byte and size."""
        while len(message_ids):
            tag, value_starts = _decode_varints(data, positions)
            wire_type = tag & 7
            size = np.select([wire_type == _FIXED64, wire_type == _FIXED32], [8, 4], -1)
            rows = np.flatnonzero((wire_type == _VARINT) | (wire_type == _DELIMITED))
            value, varint_ends = _decode_varints(data, value_starts[rows])
            is_delimited = wire_type[rows] == _DELIMITED
            size[rows] = np.where(is_delimited, value, varint_ends - value_starts[rows])
            value_starts[rows[is_delimited]] = varint_ends[is_delimited]
            remaining_size = ends[message_ids] - value_starts
            if len(invalid_rows := np.flatnonzero((size < 0) | (size > remaining_size))):
                row = invalid_rows[0]
                raise FormatError(
                    f"{_MALFORMED}: field {tag[row] >> 3} has wire type {wire_type[row]} and size "
                    f"{size[row]}, with {remaining_size[row]} bytes remaining"
                )
            if len(self._fields_by_ordinal) > 2 * MAX_DEPTH:
                raise FormatError(f"{_MALFORMED}: it has more than {2 * MAX_DEPTH} fields")
            self._fields_by_ordinal.append((tag >> 3, message_ids, value_starts, size))
            message_ids, positions = (
                message_ids[size < remaining_size],
                (value_starts + size)[size < remaining_size],
            )

    @classmethod
    def from_encoded(cls, encoded: Sequence[bytes]) -> Messages:
        """Index the serialized messages in `encoded`. Raise `FormatError` if malformed."""
        sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
        # The padding terminates a varint that overruns the last message.
        data = np.frombuffer(b"".join([*encoded, bytes(2)]), np.uint8)
        return cls(data, compute_run_starts(sizes), np.cumsum(sizes))

    def _find_field_spans(self, field_number: int) -> tuple[Ints, Ints, Ints]:
        """Return the message index, start and size of each `field_number` field, in data order."""
        matches = []
        for field_numbers, *columns in self._fields_by_ordinal:
            rows = np.flatnonzero(field_numbers == field_number)
            matches.append([column[rows] for column in columns])
        message_ids, value_starts, size = map(np.concatenate, zip(*matches, strict=True))
        order = np.argsort(value_starts, kind="stable")
        return message_ids[order], value_starts[order], size[order]

    def _join_spans(self, starts: Ints, sizes: Ints) -> Bytes:
        run_lengths = np.diff(np.column_stack([starts, starts + sizes]).ravel(), prepend=0)
        is_inside = np.repeat(np.tile([False, True], len(starts)), run_lengths)
        return self._data[: len(is_inside)][is_inside]

    def decode_repeated_fixed64(self, field_number: int) -> tuple[Ints, Ints]:
        """Return a repeated fixed64 field's concatenated values, and each message's count."""
        message_ids, value_starts, size = self._find_field_spans(field_number)
        if (size % 8).any():
            raise FormatError(f"{_MALFORMED}: field {field_number} ends inside a fixed64")
        values = self._join_spans(value_starts, size).view("<i8")
        return values, sum_by_id(message_ids, size // 8, self._message_count)

    def decode_repeated_numbers(self, field_number: int) -> tuple[Ints, Ints]:
        """Return a repeated field's concatenated values, and each message's count."""
        message_ids, value_starts, size = self._find_field_spans(field_number)
        if (self._data[(value_starts + size - 1)[size > 0]] >= 0x80).any():
            raise FormatError(f"{_MALFORMED}: field {field_number} ends inside a varint")
        data = self._join_spans(value_starts, size)
        ends = np.flatnonzero(data < 0x80) + 1
        counts = np.diff(np.searchsorted(ends, np.cumsum(size), "right"), prepend=0)
        starts = np.concatenate([[0], ends])[:-1]
        return _decode_varints(data, starts)[0], sum_by_id(message_ids, counts, self._message_count)

    def decode_number(self, field_number: int) -> Ints:
        """Return a scalar varint field's value in each message, or 0 where it is absent."""
        message_ids, value_starts, _ = self._find_field_spans(field_number)
        values = np.zeros(self._message_count, np.int64)
        values[message_ids] = _decode_varints(self._data, value_starts)[0]
        return values

    def decode_messages(self, field_number: int) -> tuple[Messages, Ints]:
        """Return a repeated field's messages, and how many each message has."""
        message_ids, value_starts, size = self._find_field_spans(field_number)
        return Messages(self._data, value_starts, value_starts + size), np.bincount(
            message_ids, minlength=self._message_count
        )
