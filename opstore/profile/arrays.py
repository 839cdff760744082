"""Sorting and summing rows by integer keys."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Ints = NDArray[np.integer[Any]]
type Addresses = NDArray[np.uint64]
type Mask = NDArray[np.bool_]

# Ranges of this mean length are copied faster as slices than through an index for each row.
_MIN_SLICE_LENGTH = 96


class GroupBy:
    """The distinct rows of some non-negative columns, in ascending order."""

    def __init__(self, *columns: Ints) -> None:
        row_count = len(columns[0])
        keys, key_bits = pack_keys(columns)
        index_bits = row_count.bit_length()
        self.order: Ints
        if key_bits + index_bits <= 64:
            # Sorting keys with the row number beneath them is several times faster than argsort.
            keys <<= np.uint64(index_bits)
            keys |= np.arange(row_count, dtype=np.uint32)
            keys.sort()
            self.order = keys.astype(np.uint32).view(np.int32)
            self.order &= (1 << index_bits) - 1
            keys >>= np.uint64(index_bits)
        else:
            self.order = np.argsort(keys, kind="stable")
            keys = keys[self.order]
        self.is_start = mark_run_starts(keys)
        del keys
        self.starts: Ints = self.is_start.nonzero()[0].astype(np.int32)
        self.first_rows = self.order.take(self.starts)

    def __len__(self) -> int:
        return len(self.starts)

    def get_sorted_ids(self) -> Ints:
        """Return the group of each row, with the rows taken in `order`."""
        ids = self.is_start.cumsum(dtype=np.int32)
        ids -= 1
        return ids

    def get_group_ids(self) -> Ints:
        """Return the group of each row, in the original row order."""
        ids = np.empty(len(self.order), np.int32)
        ids[self.order] = self.get_sorted_ids()
        return ids

    def get_group_sizes(self) -> Ints:
        """Return the number of rows in each group."""
        return np.diff(self.starts, append=len(self.order))

    def sum_values(self, values: Ints, sorted_mask: Mask | None = None) -> Ints:
        """Return each group's sum of `values`. `sorted_mask` selects rows, taken in `order`."""
        running_sums = values.take(self.order).astype(np.int64, copy=False)
        if sorted_mask is not None:
            running_sums *= sorted_mask
        return _sum_runs_in_place(running_sums, self.starts)

    def sum_columns(
        self,
        keys: Mapping[str, Ints],
        counts: Mapping[str, Ints],
        drop_zero_rows: bool = False,
        sorted_mask: Mask | None = None,
    ) -> dict[str, Ints]:
        """Return one row for each group: its `keys`, and its sum of each column of `counts`."""
        sums = {name: self.sum_values(column, sorted_mask) for name, column in counts.items()}
        rows = self.first_rows
        if drop_zero_rows:
            nonzero, sums = _select_nonzero_rows(sums)
            rows = rows[nonzero]
        return {name: column.take(rows) for name, column in keys.items()} | sums


def sum_runs(values: Ints, starts: Ints) -> Ints:
    """Return the int64 sum of each of the consecutive runs of `values` that begin at `starts`."""
    return _sum_runs_in_place(values.astype(np.int64), starts)


def _sum_runs_in_place(running_sums: Ints, starts: Ints) -> Ints:
    np.cumsum(running_sums, out=running_sums)
    preceding_sums = running_sums.take(np.subtract(starts, 1, dtype=np.intp))
    preceding_sums[:1] = 0
    sums = running_sums[: len(preceding_sums)]
    sums[-1:] = running_sums[-1:] - preceding_sums[-1:]
    np.subtract(preceding_sums[1:], preceding_sums[:-1], out=sums[:-1])
    return sums if 2 * len(sums) > len(running_sums) else sums.copy()


def sum_by_key(keys: Mapping[str, Ints], counts: Mapping[str, Ints]) -> dict[str, Ints]:
    """Return the distinct rows of `keys` in ascending order, each with its sums of `counts`.

    Rows whose sums are all zero are dropped. Where the key space is small compared with the row
    count, the sums are accumulated in a dense array, which needs no sort.
    """
    shape = [int(column.max(initial=0)) + 1 for column in keys.values()]
    row_count, cell_count = len(next(iter(keys.values()))), math.prod(shape)
    if cell_count > 4 * row_count:
        return GroupBy(*keys.values()).sum_columns(keys, counts, drop_zero_rows=True)
    cell_ids = np.zeros(row_count, np.int64)
    for size, column in zip(shape, keys.values(), strict=True):
        if size > 1:
            cell_ids *= size
            cell_ids += column
    nonzero, sums = _select_nonzero_rows(
        {name: sum_by_id(cell_ids, column, cell_count) for name, column in counts.items()}
    )
    return dict(zip(keys, np.unravel_index(nonzero, shape), strict=True)) | sums


def _select_nonzero_rows(columns: dict[str, Ints]) -> tuple[Ints, dict[str, Ints]]:
    indexes = np.flatnonzero(reduce(np.bitwise_or, columns.values()))
    return indexes, {name: column[indexes] for name, column in columns.items()}


def narrow_dtype(column: Ints) -> Ints:
    """Return `column`, which is -1 or more, in the smallest signed dtype that holds its values."""
    max_value = column.max(initial=0)
    dtypes = (dtype for dtype in (np.int8, np.int16, np.int32) if max_value <= np.iinfo(dtype).max)
    return column.astype(next(dtypes, np.int64), copy=False)


def pack_keys(columns: Sequence[Ints]) -> tuple[Addresses, int]:
    """Fold columns into one key that sorts as they do. Return it with its width in bits."""
    keys = np.zeros(len(columns[0]), np.uint64)
    key_bits = 0
    for column in columns:
        width = _get_bit_width(column)
        if key_bits + width > 64:
            column = np.unique(column, return_inverse=True)[1]
            width = _get_bit_width(column)
        if key_bits + width > 64:
            keys = np.unique(keys, return_inverse=True)[1].astype(np.uint64)
            key_bits = _get_bit_width(keys)
        if width:
            if key_bits:
                keys <<= np.uint64(width)
            np.bitwise_or(keys, column, out=keys, dtype=np.uint64, casting="unsafe")
            key_bits += width
    return keys, key_bits


def _get_bit_width(column: Ints) -> int:
    return int(column.max(initial=0)).bit_length()


def mark_run_starts(*columns: Ints) -> Mask:
    """Mark the first row, and each row that differs from the one before it."""
    is_start = np.empty(len(columns[0]), bool)
    is_start[:1] = True
    np.not_equal(columns[0][1:], columns[0][:-1], out=is_start[1:])
    for column in columns[1:]:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def group_repeated_rows(*columns: Ints) -> tuple[Ints, Ints]:
    """Return a row of each group and the group of each row, quickly if rows repeat in runs."""
    starts = np.flatnonzero(mark_run_starts(*columns))
    groups = GroupBy(*(column[starts] for column in columns))
    return starts[groups.first_rows], np.repeat(
        groups.get_group_ids(), np.diff(starts, append=len(columns[0]))
    )


def compute_run_starts(lengths: Ints) -> Ints:
    """Return the start index of each run, for consecutive runs with these `lengths`."""
    starts: Ints = lengths.cumsum(dtype=np.int64) - lengths
    return starts


def expand_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return range(start, start + length) of each run, end to end."""
    positions = np.repeat(starts - compute_run_starts(lengths), lengths)
    positions += np.arange(len(positions))
    return positions


def take_ranges(columns: Sequence[NDArray[Any]], starts: Ints, lengths: Ints) -> list[NDArray[Any]]:
    """Return, for each of `columns`, a copy of its rows at `expand_ranges(starts, lengths)`."""
    if lengths.sum() <= _MIN_SLICE_LENGTH * len(lengths):
        positions = expand_ranges(starts, lengths)
        return [column.take(positions) for column in columns]
    slices = list(map(slice, starts.tolist(), (starts + lengths).tolist(), strict=True))
    return [np.concatenate(list(map(column.__getitem__, slices))) for column in columns]


def sum_by_id(ids: Ints, values: Ints, id_count: int) -> Ints:
    """Return, for each id in `range(id_count)`, the int64 sum of its `values`."""
    sums = np.zeros(id_count, np.int64)
    np.add.at(sums, ids, values)
    return sums


def intern_items[Item: Hashable](items: Iterable[Item]) -> tuple[list[Item], Ints]:
    """Return the distinct items in order of first appearance, and each item's index among them."""
    index_by_item: dict[Item, int] = {}
    ids = [index_by_item.setdefault(item, len(index_by_item)) for item in items]
    return list(index_by_item), np.array(ids, np.int32)


def append_value[Scalar: np.generic](values: NDArray[Scalar], value: int) -> NDArray[Scalar]:
    """Return `values` followed by `value`, in the dtype of `values`."""
    return np.concatenate((values, value), axis=None)
