"""Sideband records as columns, so that the frequent types need no object for each record."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from opstore.errors import FormatError
from opstore.perf import abi
from opstore.perf.abi import Record
from opstore.perf.framing import Records
from opstore.perf.sideband import (
    KERNEL_PID,
    CommRecord,
    MmapRecord,
    Sideband,
    decode_c_string,
    decode_sideband,
)
from opstore.profile.arrays import Addresses, Ints, Mask

OBJECT, MAPPING, FORK, COMM, EXIT, IGNORED = range(6)
"""The kinds of row. The payload of an `OBJECT` row is a `Sideband` record."""
TIME, KIND, PID, TID, PARENT_PID, PARENT_TID, FLAG = range(7)
"""The columns. `FLAG` marks the comm of an exec, and a fork that perf synthesized."""
START, SIZE, OFFSET, TEMPLATE = range(TID, FLAG + 1)
"""The last columns of a `MAPPING` row. The first three hold the bits of unsigned values."""

# By record type: the kind of row, and the number of words that precede any string.
_LAYOUTS = {
    Record.MMAP: (MAPPING, 5),
    Record.MMAP2: (MAPPING, 9),
    Record.FORK: (FORK, 3),
    Record.COMM: (COMM, 2),
    Record.EXIT: (EXIT, 3),
    **dict.fromkeys(
        (Record.CGROUP, Record.KSYMBOL, Record.LOST, Record.LOST_SAMPLES, Record.THROTTLE),
        (OBJECT, 0),
    ),
}
_KIND_BY_TYPE, _FIXED_SIZE_BY_TYPE = np.array(
    [_LAYOUTS.get(record_type, (IGNORED, 0)) for record_type in range(max(_LAYOUTS) + 2)]  # type: ignore[call-overload]
).T
_IDENTITY_WORD = 4
"""The word of an mmap record that precedes its inode or build-id, and its path."""


class SidebandTable:
    """One row of int64 `fields`, and one of `payloads`, for each record.

    The payload of a `COMM` row is the name. That of a `MAPPING` row is its template: an
    `MmapRecord` with the same path, inode and build-id, which the `TEMPLATE` column numbers.
    """

    __slots__ = ("fields", "payloads")

    def __init__(self, fields: NDArray[np.int64], payloads: NDArray[np.object_]) -> None:
        self.fields = fields
        self.payloads = payloads

    def __len__(self) -> int:
        return len(self.fields)

    def filter_rows(self, rows: Ints | Mask | slice) -> SidebandTable:
        """Return the rows that `rows` selects."""
        return SidebandTable(self.fields[rows], self.payloads[rows])


def allocate_table(row_count: int) -> SidebandTable:
    """Return `row_count` rows of zeros, without payloads."""
    return SidebandTable(np.zeros((row_count, FLAG + 1), np.int64), np.empty(row_count, object))


def merge_tables(tables: Sequence[SidebandTable]) -> SidebandTable:
    """Return the rows of `tables` in time order. Rows with equal times keep their order."""
    fields = np.concatenate([table.fields for table in tables])
    payloads = np.concatenate([table.payloads for table in tables])
    order = fields[:, TIME].argsort(kind="stable")
    return SidebandTable(fields.take(order, axis=0), payloads.take(order))


def is_sideband(record_types: Ints) -> Mask:
    """Return whether `SidebandDecoder` decodes each of `record_types`."""
    is_decoded: Mask = _KIND_BY_TYPE.take(record_types, mode="clip") != IGNORED
    return is_decoded


class SidebandDecoder:
    """Builds the tables of one recording.

    With `interns_mappings`, each distinct file of the user mappings is decoded once. Otherwise
    they are decoded to `OBJECT` rows, which the caller may change and pass to `set_row`.
    """

    def __init__(self, interns_mappings: bool) -> None:
        self._interns_mappings = interns_mappings
        self._template_by_identity: dict[object, tuple[int, Sideband | None]] = {}

    def decode_records(self, records: Records, rows: Ints, times: Ints) -> SidebandTable:
        """Return a row for each of `rows`, which `is_sideband` selected. Some are `IGNORED`."""
        types, misc, starts = records.types[rows], records.misc[rows], records.starts[rows]
        kinds = _KIND_BY_TYPE.take(types)
        is_short = records.sizes[rows] < _FIXED_SIZE_BY_TYPE.take(types)
        pids, second_ids = records.read_u32_pairs(starts + 1)
        is_user = (misc & abi.MODE_MASK == abi.MODE_USER) & (pids != KERNEL_PID)
        kinds[(kinds == MAPPING) & ~(is_user & ~is_short & self._interns_mappings)] = OBJECT
        # The unwinder must not mistake a data address for a return address.
        kinds[(kinds == MAPPING) & (misc & abi.MISC_MMAP_DATA != 0)] = IGNORED
        if (is_short := is_short & (kinds != OBJECT)).any():
            raise _build_size_error(records, int(rows[is_short][0]))

        table = allocate_table(len(rows))
        fields, payloads = table.fields, table.payloads
        tids, fields[:, PARENT_TID] = records.read_u32_pairs(starts + 2)
        fields[:, TIME], fields[:, KIND], fields[:, PID] = times, kinds, pids
        fields[:, TID] = np.where(kinds == COMM, second_ids, tids)
        fields[:, PARENT_PID], fields[:, FLAG] = second_ids, misc & abi.MISC_EXEC
        for indexes, words in _iter_string_records(records, rows, kinds == COMM):
            names = _list_row_bytes(words[:, _LAYOUTS[Record.COMM][1] :])
            decoded_names = {name: decode_c_string(name, 0) for name in set(names)}
            payloads[indexes] = np.fromiter(map(decoded_names.get, names), object, len(names))
        for indexes, words in _iter_string_records(records, rows, kinds == MAPPING):
            fields[indexes, START:TEMPLATE] = words[:, 2 : _IDENTITY_WORD + 1]
            words[:, _IDENTITY_WORD] = words[:, 0]  # The header says what the other words mean.
            fields[indexes, TEMPLATE], payloads[indexes] = self._intern_templates(
                records, rows[indexes], _list_row_bytes(words[:, _IDENTITY_WORD:])
            )
        for index in np.flatnonzero(kinds == OBJECT).tolist():
            payloads[index] = _decode_row(records, int(rows[index]), int(times[index]))
        return table

    def build_table(self, timed_records: Sequence[tuple[int, Sideband]]) -> SidebandTable:
        """Return a row for each pair of a time and a record."""
        table = allocate_table(len(timed_records))
        for row, (time, record) in enumerate(timed_records):
            table.fields[row, TIME] = time
            self.set_row(table, row, record)
        return table

    def set_row(self, table: SidebandTable, row: int, record: Sideband | None) -> None:
        """Store `record` in `row` of `table`, keeping its time. None makes the row `IGNORED`."""
        fields, payload = table.fields.view(np.uint64)[row], record
        if isinstance(record, CommRecord):
            fields[KIND:] = COMM, record.pid, record.tid, 0, 0, record.is_exec
            table.payloads[row] = record.name
            return
        if not isinstance(record, MmapRecord) or record.pid == KERNEL_PID:
            fields[KIND] = IGNORED if record is None else OBJECT
        elif record.executable:
            templates = self._template_by_identity
            template_id, payload = templates.setdefault(
                (record.path, record.inode, record.build_id), (len(templates), record)
            )
            fields[KIND:] = (
                MAPPING,
                record.pid,
                record.start,
                record.size,
                record.offset,
                template_id,
            )
        else:
            fields[KIND] = IGNORED
        table.payloads[row] = payload

    def _intern_templates(
        self, records: Records, rows: Ints, identities: list[bytes]
    ) -> tuple[Ints, NDArray[np.object_]]:
        """Return the template id and the template of each mmap record in `rows`."""
        first_index_by_identity: dict[bytes, int] = {}
        first_indexes = np.fromiter(
            map(first_index_by_identity.setdefault, identities, range(len(rows)), strict=True),
            np.int64,
        )
        ids, templates = np.empty(len(rows), np.int64), np.empty(len(rows), object)
        known_templates = self._template_by_identity
        for identity, index in first_index_by_identity.items():
            if identity not in known_templates:
                template = _decode_row(records, int(rows[index]), 0)
                known_templates[identity] = len(known_templates), template
            ids[index], templates[index] = known_templates[identity]
        return ids.take(first_indexes), templates.take(first_indexes)


def _iter_string_records(
    records: Records, rows: Ints, is_selected: Mask
) -> Iterator[tuple[Ints, Addresses]]:
    """Yield the selected `rows` of each type and size: their indexes, and a matrix of their words.

    The words after the end of a record's string, which hold its sample id, are zeroed.
    """
    indexes = np.flatnonzero(is_selected)
    layouts = records.types[rows[indexes]] << 16 | records.sizes[rows[indexes]]
    for layout in set(layouts.tolist()):
        layout_indexes = indexes[layouts == layout]
        fixed_size, size = _FIXED_SIZE_BY_TYPE[layout >> 16], layout & 0xFFFF
        words = records.words.take(records.starts[rows[layout_indexes], None] + np.arange(size))
        if size > fixed_size:
            is_zero = words.view(np.uint8)[:, 8 * fixed_size :] == 0
            is_zero[:, -1] = True
            last_words = fixed_size + is_zero.argmax(axis=1) // 8
            np.putmask(words, np.arange(size) > last_words[:, None], 0)
        yield layout_indexes, words


def _list_row_bytes(words: Addresses) -> list[bytes]:
    """Return each row of the matrix `words` as bytes, without trailing zeros."""
    if not words.size:
        return [b""] * len(words)
    return list(words.view(f"S{8 * words.shape[1]}")[:, 0].tolist())


def _decode_row(records: Records, row: int, time: int) -> Sideband | None:
    record_type, misc = int(records.types[row]), int(records.misc[row])
    try:
        return decode_sideband(
            record_type, misc, records.get_record_bytes(row), records.order, time
        )
    except struct.error:
        raise _build_size_error(records, row) from None


def _build_size_error(records: Records, row: int) -> FormatError:
    return FormatError(
        f"a record of type {records.types[row]} and size {8 * int(records.sizes[row])} "
        "is shorter than its fields"
    )
