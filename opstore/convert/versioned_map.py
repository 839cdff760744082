"""Values that change over time, looked up for many samples at once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from opstore.profile.arrays import (
    Ints,
    Mask,
    append_value,
    compute_run_starts,
    expand_ranges,
    group_repeated_rows,
    mark_run_starts,
)

type Objects = NDArray[np.object_]


class AsOfIndex:
    """Finds a group's latest entry at a time. Entries are sorted by group, then time."""

    def __init__(self, groups: Ints, times: Ints, group_count: int) -> None:
        # Index -1 selects a sentinel entry, which has no group and precedes every time.
        self._groups, self._times = append_value(groups, -1), append_value(times, -1)
        self._last_entry_by_group = np.full(group_count, -1, np.int64)
        self._last_entry_by_group[groups] = np.arange(len(groups))

    def lookup_at_time(self, groups: Ints, times: Ints) -> Ints:
        """Return the entry index for each (group, time), or -1 if the group had none by then."""
        entries = self._last_entry_by_group.take(groups)
        earlier_rows = np.flatnonzero(self._times.take(entries) > times)
        if len(earlier_rows):
            distinct_times, ranks = np.unique(self._times[:-1], return_inverse=True)
            keys = self._groups[:-1].astype(np.int64) * len(distinct_times) + ranks
            query_keys = groups[earlier_rows].astype(np.int64) * len(distinct_times)
            query_keys += np.searchsorted(distinct_times, times[earlier_rows], "right")
            candidates = np.searchsorted(keys, query_keys) - 1
            entries[earlier_rows] = np.where(
                self._groups[candidates] == groups[earlier_rows], candidates, -1
            )
        return entries


class VersionedMap[Value]:
    """Maps 32-bit keys to values by time. An unset key has `create_default(key)`.

    The versions are three arrays, sorted by key and then time. They refer to values by id, since
    moving objects is slow. A new key gets a version at time -1 for its default, whose value id is
    -1 until it is first read.
    """

    def __init__(self, create_default: Callable[[int], Value]) -> None:
        self._create_default = create_default
        self._keys: Ints = np.zeros(0, np.int64)
        self._times: Ints = np.zeros(0, np.int64)
        self._value_ids: Ints = np.zeros(0, np.int64)
        self._values: Objects = np.zeros(0, object)
        self._value_count = 0

    def __len__(self) -> int:
        return len(self._keys)

    def list_keys(self) -> list[int]:
        """Return the keys that were set or read, in ascending order. Any thread may call it."""
        keys = self._keys
        return list(keys[mark_run_starts(keys)].tolist())

    def list_versions(self) -> list[tuple[int, int, Value]]:
        """Return the key, time and value of each version that was set or read, in time order."""
        versions = np.flatnonzero(self._value_ids >= 0)
        versions = versions.take(self._times.take(versions).argsort(kind="stable"))
        columns = self._keys[versions], self._times[versions], self._read_versions(versions)
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def get_latest_values(self, keys: Ints) -> Objects:
        """Return the most recent value of each of `keys`."""
        return self._read_versions(self._find_latest_versions(keys))

    def get_latest_times(self, keys: Ints) -> Ints:
        """Return the time of the most recent change of each of `keys`, or -1 if it has none."""
        versions = self._find_latest_versions(keys)
        return self._times.take(versions)

    def set_values(self, keys: Ints, times: Ints, values: Objects) -> None:
        """Set each key from its time, or from its previous change if that is later.

        `times` must be in ascending order.
        """
        order = keys.argsort(kind="stable")
        keys = keys.take(order)
        versions = self._find_latest_versions(keys)
        times = np.maximum(times.take(order), self._times.take(versions))
        self._insert_versions(versions + 1, keys, times, self._store_values(values).take(order))

    def lookup_at_time(self, keys: Ints, times: Ints) -> tuple[list[Value], Ints]:
        """Return a list of values, and the index in it for each pair of `keys` and `times`."""
        first_rows, key_ids = group_repeated_rows(keys)
        distinct_keys = keys[first_rows].astype(np.int64)
        last_versions = self._find_latest_versions(distinct_keys)
        if self._times.take(last_versions).max() <= times.min():
            return self._read_versions(last_versions).tolist(), key_ids
        first_versions = self._keys.searchsorted(distinct_keys)
        counts = last_versions + 1 - first_versions
        versions = expand_ranges(first_versions, counts)
        entry_times = self._times.take(versions)
        entry_times[compute_run_starts(counts)] = -1
        as_of_index = AsOfIndex(np.arange(len(counts)).repeat(counts), entry_times, len(counts))
        entries = as_of_index.lookup_at_time(key_ids, times)
        is_used = np.zeros(len(versions), bool)
        is_used[entries] = True
        value_ids = is_used.cumsum(dtype=np.int32) - 1
        return self._read_versions(versions[is_used]).tolist(), value_ids.take(entries)

    def discard_before(self, time: int, removed_keys: Ints) -> None:
        """Drop the versions that were superseded by `time`, and all those of `removed_keys`."""
        is_needed = ~is_member(self._keys, removed_keys)
        is_needed[:-1] &= (self._keys[1:] != self._keys[:-1]) | (self._times[1:] > time)
        self._keys, self._times = self._keys[is_needed], self._times[is_needed]
        self._value_ids = value_ids = self._value_ids[is_needed]
        has_value = value_ids >= 0
        self._values = self._values.take(value_ids[has_value])
        self._value_count = len(self._values)
        value_ids[has_value] = np.arange(self._value_count)

    def _find_latest_versions(self, keys: Ints) -> Ints:
        """Return the index of each key's last version, adding a default for each new key."""
        ends = self._keys.searchsorted(keys, "right")
        new_keys = keys[self._keys.take(ends - 1) != keys] if len(self._keys) else keys.copy()
        if len(new_keys):
            new_keys.sort()
            new_keys = new_keys[mark_run_starts(new_keys)]
            self._insert_versions(self._keys.searchsorted(new_keys), new_keys, -1, -1)
            ends += new_keys.searchsorted(keys, "right")
        return ends - 1

    def _insert_versions(
        self, positions: Ints, keys: Ints, times: Ints | int, value_ids: Ints | int
    ) -> None:
        """Insert versions before the ascending `positions`."""
        new_rows = positions + np.arange(len(positions))
        is_old = np.ones(len(self._keys) + len(keys), bool)
        is_old[new_rows] = False

        def merge_column(old_column: Ints, new_column: Ints | int) -> Ints:
            column = np.empty(len(is_old), np.int64)
            column[is_old], column[new_rows] = old_column, new_column
            return column

        self._keys, self._times = merge_column(self._keys, keys), merge_column(self._times, times)
        self._value_ids = merge_column(self._value_ids, value_ids)

    def _store_values(self, values: Objects) -> Ints:
        """Append `values` to `_values`, whose capacity doubles as needed, and return their ids."""
        start, end = self._value_count, self._value_count + len(values)
        if end > len(self._values):
            self._values = np.concatenate([self._values[:start], np.empty(end, object)])
        self._values[start:end], self._value_count = values, end
        return np.arange(start, end)

    def _read_versions(self, versions: Ints) -> Objects:
        if unread_versions := list(set(versions[self._value_ids.take(versions) < 0].tolist())):
            defaults = map(self._create_default, self._keys[unread_versions].tolist())
            self._value_ids[unread_versions] = self._store_values(np.fromiter(defaults, object))
        return self._values.take(self._value_ids.take(versions))


def find_previous_changes(change_keys: Ints, change_rows: Ints, keys: Ints, rows: Ints) -> Ints:
    """Return, for each (key, row), the index of its key's last change in an earlier row, or -1."""
    changes = append_value(change_keys << 31 | change_rows, -1)
    order = changes.argsort()
    indexes = order.take(changes.take(order).searchsorted(keys << 31 | rows) - 1)
    return np.where(changes.take(indexes) >> 31 == keys, indexes, -1)


def is_member(keys: Ints, members: Ints) -> Mask:
    """Return whether each of `keys` is in `members`. `np.isin` is slow for sparse keys."""
    if not len(members):
        return np.zeros(len(keys), bool)
    members = np.sort(members)
    is_present: Mask = members.take(members.searchsorted(keys), mode="clip") == keys
    return is_present
