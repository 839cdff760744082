"""The arrays of symbol tables, as entries of the user's cache."""

import struct
from collections.abc import Sequence

import numpy as np

from opstore.user_cache import read_entry, write_entry

type TableData = tuple[Sequence[np.ndarray], bytes]
"""Columns of any lengths, and a string table."""

# Increment this when the content of any table changes.
_LAYOUT_VERSION = 2


def read_table_data(key: tuple[object, ...]) -> TableData | None:
    """Return the data cached under `key`, or None."""
    if not (entry := read_entry(("symbols", _LAYOUT_VERSION, *key))):
        return None
    (column_count,) = struct.unpack_from("Q", entry)
    columns, position = [], 8 + 8 * column_count
    for length in struct.unpack_from(f"{column_count}Q", entry, 8):
        columns.append(np.frombuffer(entry, np.uint64, length, position))
        position += 8 * length
    return columns, bytes(entry[position:])


def write_table_data(key: tuple[object, ...], data: TableData) -> None:
    """Cache `data` under `key`."""
    columns, strings = data
    header = np.array([len(columns), *map(len, columns)])
    words = np.concatenate([header, *columns], dtype=np.uint64, casting="unsafe")
    write_entry(("symbols", _LAYOUT_VERSION, *key), words.tobytes() + strings)
