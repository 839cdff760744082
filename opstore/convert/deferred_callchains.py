"""Joins samples with the user callchains that the kernel writes on return to user space.

With `--call-graph fp,defer`, a sample's callchain ends in a cookie. All samples of one kernel entry
share it, and a later CALLCHAIN_DEFERRED record with that cookie has their user frames. The record
may be in another CPU's ring, and any time later if the thread blocks.

The records of each input chunk form a table sorted by cookie. A batch of samples is searched in the
tables, oldest first. Samples with no match are copied out of their chunk and retried after each
later chunk, so a blocked thread delays no other sample. A sample expires, with no user frames, once
its thread has a later deferred or exit record and every older record has been read.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO
lazy import tempfile

import numpy as np

from opstore.errors import FormatError
from opstore.perf.abi import Record
from opstore.perf.attr_table import EventAttrTable
from opstore.perf.buffers import read_at
from opstore.perf.callchains import read_cookies
from opstore.perf.framing import Records
from opstore.perf.samples import Samples
from opstore.profile.arrays import Addresses, Ints, Mask, compute_run_starts, expand_ranges

MAX_TABLE_BYTES = 16 << 20
"""Further tables are spilled to a temporary file."""
MAX_UNMATCHED_BYTES = 64 << 20
"""Beyond this, the oldest unmatched samples expire."""
_RETENTION_NS = 100_000_000
"""A cookie stays valid between its record and the actual return to user space."""
_NO_DEADLINE = 2**63 - 1


@dataclass
class _Table:
    """The deferred and exit records of one chunk, and the round count on its arrival.

    `words` has the sorted cookies, their chains' positions, the sorted tids, their latest times,
    and the chains, each preceded by its length. It is None if they are at `spill_offset`.
    """

    words: Addresses | None
    size: int
    cookie_count: int
    tid_count: int
    min_time: int
    max_time: int
    rounds: int
    spill_offset: int = 0


class DeferredCallchains:
    """The deferred records that are still needed, and the samples whose record has not arrived."""

    def __init__(self, attr_table: EventAttrTable) -> None:
        self._attr_table = attr_table
        self._tables: list[_Table] = []
        self._unmatched: list[Samples] = []
        self._spill_file: IO[bytes] | None = None
        self._is_used = False

    def feed_records(self, records: Records, first_row: int, rounds: int) -> None:
        """Index the deferred records in `records`, whose first has the index `first_row`."""
        rows = np.flatnonzero(records.types == Record.CALLCHAIN_DEFERRED.value)
        self._is_used |= bool(len(rows))
        if not self._is_used:
            return
        exit_rows = np.flatnonzero(records.types == Record.EXIT.value)
        if not len(all_rows := np.concatenate([rows, exit_rows])):
            return
        cookies, chain_positions, chains = _decode_chains(records, rows)
        times: Ints = all_rows + first_row
        tids: Ints = np.zeros(0, np.int64)
        if self._attr_table.has_times:
            times = self._attr_table.read_trailer_times(records, all_rows)
            tids = self._attr_table.read_trailer_tids(records, all_rows)
        latest_first = np.argsort(times[: len(tids)])[::-1]
        tids, latest_rows = np.unique(tids[latest_first], return_index=True)
        columns = (cookies, chain_positions, tids, times[latest_first[latest_rows]], chains)
        words = np.concatenate(columns, dtype=np.uint64, casting="unsafe")
        time_range = int(times.min()), int(times.max())
        self._add_table(_Table(words, words.nbytes, len(rows), len(tids), *time_range, rounds))

    def join_samples(self, samples: Samples, rounds: int, finished: bool) -> Iterator[Samples]:
        """Yield the samples that are matched, expired or not deferred, and retain the others."""
        if samples.callchain_at is None or not (cookies := read_cookies(samples)).any():
            yield samples
            return
        joined, is_unmatched = self._search_tables(samples, cookies, rounds, finished)
        if finished or not is_unmatched.any():
            yield joined
        elif is_unmatched.all():
            self._unmatched.append(samples.copy_records())
        else:
            self._unmatched.append(samples.filter_rows(is_unmatched).copy_records())
            yield joined.filter_rows(~is_unmatched)

    def retry_unmatched(self, rounds: int, finished: bool) -> Iterator[Samples]:
        """Yield the retained samples that are now matched or expired (all, if `finished`)."""
        batches, self._unmatched = self._unmatched, []
        remaining_size = sum(len(samples.records.data) for samples in batches)
        for samples in batches:
            is_final = finished or remaining_size > MAX_UNMATCHED_BYTES
            remaining_size -= len(samples.records.data)
            yield from self.join_samples(samples, rounds, is_final)

    def list_unmatched_times(self) -> list[int]:
        """Return the minimum time of each retained batch."""
        return [int(samples.time.min()) for samples in self._unmatched]

    def discard_before(self, time: int, rounds: int) -> None:
        """Drop the tables that no sample from `time` on needs. Call `retry_unmatched` first."""
        self._tables = [
            table
            for table in self._tables
            if table.max_time >= time - _RETENTION_NS or rounds - table.rounds < 2
        ]

    def close(self) -> None:
        """Close the spill file, if any."""
        if self._spill_file:
            self._spill_file.close()

    def _add_table(self, table: _Table) -> None:
        self._tables.append(table)
        self._tables.sort(key=lambda table: table.min_time)
        if sum(other.size for other in self._tables if other.words is not None) > MAX_TABLE_BYTES:
            self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115
            table.spill_offset = self._spill_file.tell()
            self._spill_file.write(self._load_words(table).data)
            self._spill_file.flush()
            table.words = None

    def _load_words(self, table: _Table) -> Addresses:
        if table.words is not None:
            return table.words
        assert self._spill_file
        return np.frombuffer(read_at(self._spill_file, table.spill_offset, table.size), np.uint64)

    def _search_tables(
        self, samples: Samples, cookies: Addresses, rounds: int, finished: bool
    ) -> tuple[Samples, Mask]:
        """Return `samples` with their chains, and a mask of those whose record may yet arrive."""
        deferred_at = np.zeros(len(samples), np.int64)
        deadlines = np.full(len(samples), _NO_DEADLINE)
        parts, word_count = [np.zeros(1, np.uint64)], 1  # Position 0 is the empty chain.
        rows, min_time = np.flatnonzero(cookies), int(samples.time.min()) - _RETENTION_NS
        for table in self._tables:
            rows = rows[(deferred_at[rows] == 0) & (deadlines[rows] >= table.min_time)]
            if not len(rows):
                break
            if table.max_time < min_time:
                continue
            sizes = np.repeat([table.cookie_count, table.tid_count], 2)
            known_cookies, positions, tids, latest_times, chains = np.split(
                self._load_words(table), np.cumsum(sizes)
            )
            matches, indexes = _find_keys(known_cookies, cookies[rows])
            starts, chain_ids = np.unique(positions[indexes].astype(np.int64), return_inverse=True)
            lengths = chains[starts].astype(np.int64) + 1
            deferred_at[rows[matches]] = word_count + compute_run_starts(lengths)[chain_ids]
            parts.append(chains[expand_ranges(starts, lengths)])
            word_count += len(parts[-1])
            if finished or rounds - table.rounds >= 2:
                matches, indexes = _find_keys(tids, samples.tid[rows].astype(np.uint64))
                thread_rows, times = rows[matches], latest_times[indexes].astype(np.int64)
                np.minimum.at(
                    deadlines,
                    thread_rows,
                    np.where(times > samples.time[thread_rows], times, _NO_DEADLINE),
                )
        joined = replace(samples, deferred_at=deferred_at, deferred=np.concatenate(parts).data)
        return joined, (cookies != 0) & (deferred_at == 0) & (deadlines == _NO_DEADLINE)


def _find_keys(sorted_keys: Addresses, keys: Addresses) -> tuple[Ints, Ints]:
    """Return the indexes of the `keys` that are in `sorted_keys`, and their indexes there."""
    indexes = np.searchsorted(sorted_keys, keys)
    matches = np.flatnonzero(indexes < len(sorted_keys))
    matches = matches[sorted_keys[indexes[matches]] == keys[matches]]
    return matches, indexes[matches]


def _decode_chains(records: Records, rows: Ints) -> tuple[Addresses, Ints, Addresses]:
    """Return the sorted cookies, their chains' positions, and the length-prefixed chains."""
    # A record is its header, the cookie, the address count, the addresses and the sample id.
    starts, capacities = records.starts[rows], records.sizes[rows].astype(np.int64) - 3
    counts = records.words.take(starts + 2, mode="clip")
    if len(invalid_rows := np.flatnonzero((capacities < 0) | (counts > capacities))):
        row = invalid_rows[0]
        raise FormatError(
            f"a deferred callchain of {counts[row]} addresses "
            f"exceeds its record of {8 * (capacities[row] + 3)} bytes"
        )
    cookies, lengths = records.words[starts + 1], counts.astype(np.int64) + 1
    order = np.argsort(cookies)
    chains = records.words[expand_ranges(starts + 2, lengths)]
    return cookies[order], compute_run_starts(lengths)[order], chains
