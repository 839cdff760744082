"""Ranges of addresses with names, and the lookup of many addresses at once."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from opstore.binary.address_arrays import FileOffsets
from opstore.model.frame import UNKNOWN
from opstore.profile.arrays import Addresses, Ints

type Symbol = tuple[int, int, str]
"""Address, size and name."""
NO_SYMBOL: Symbol = (0, 0, UNKNOWN)


class SymbolTable:
    """Address ranges, which may nest, with lazily decoded names."""

    def __init__(
        self, starts: Addresses, ends: Addresses, names: Callable[[Ints], list[str]]
    ) -> None:
        """`starts` is ascending. `names` decodes the names of rows, and gets only sampled ones."""
        self.starts = starts
        self.ends = ends
        self.names = names
        self._name_cache: dict[int, str] = {}

    def get_cached_names(self, rows: Ints) -> list[str]:
        """Return the names of `rows`, cached because the recorder looks up similar rows every second."""
        row_list, name_cache = rows.tolist(), self._name_cache
        if uncached_rows := [row for row in row_list if row not in name_cache]:
            name_cache.update(zip(uncached_rows, self.names(np.array(uncached_rows)), strict=True))
        return [name_cache[row] for row in row_list]

    @cached_property
    def _enclosing_rows(self) -> Ints:
        """For each row, the row up to it with the highest end: the symbol that may enclose it."""
        has_max_end = self.ends == np.maximum.accumulate(self.ends)
        rows = np.arange(len(self.ends), dtype=np.int32)
        return np.maximum.accumulate(np.where(has_max_end, rows, 0))

    def find_rows(self, addresses: Addresses) -> Ints:
        """Return the row that contains each address, or -1."""
        if not len(self.starts):
            return np.full(len(addresses), -1)
        rows = self.starts.searchsorted(addresses, "right") - 1
        if (is_inside := addresses < self.ends[rows]).all():
            return rows
        candidate_rows = np.where(is_inside, rows, self._enclosing_rows[rows])
        return np.where((rows >= 0) & (addresses < self.ends[candidate_rows]), candidate_rows, -1)


def build_symbol_table(symbols: Iterable[Symbol]) -> SymbolTable:
    """Return a table of `symbols`, which may be in any order."""
    rows = sorted(symbols)
    starts = np.array([row[0] for row in rows], np.uint64)
    sizes = np.array([row[1] for row in rows], np.uint64)
    return SymbolTable(
        starts, starts + sizes, lambda table_rows: [rows[row][2] for row in table_rows]
    )


def lookup_symbols(
    tables: Iterable[SymbolTable], addresses: Addresses
) -> tuple[list[Symbol], Ints]:
    """Return symbols in address order, and the index among them of each of `addresses`.

    The first table that contains an address resolves it. Later tables are built only if needed.
    """
    symbols: list[Symbol] = []
    symbol_ids = np.full(len(addresses), -1, np.int64)
    unresolved = np.arange(len(addresses))
    for table in tables:
        rows = table.find_rows(addresses[unresolved])
        is_named = rows >= 0
        matched_rows = rows[is_named]
        is_used = np.zeros(len(table.starts), bool)
        is_used[matched_rows] = True
        (used_rows,) = is_used.nonzero()
        symbol_ids[unresolved[is_named]] = used_rows.searchsorted(matched_rows) + len(symbols)
        starts = table.starts[used_rows]
        sizes = table.ends[used_rows] - starts
        symbols += zip(
            starts.tolist(), sizes.tolist(), table.get_cached_names(used_rows), strict=True
        )
        if not len(unresolved := unresolved[~is_named]):
            break
    if len(unresolved):
        symbol_ids[unresolved] = len(symbols)
        symbols.append(NO_SYMBOL)
    # In address order, the ids of sorted locations rise by small steps, and so compress well.
    order = np.array([symbol[0] for symbol in symbols], np.uint64).argsort(kind="stable")
    return [symbols[index] for index in order.tolist()], order.argsort()[symbol_ids]


def select_preferred_alias(aliases: list[tuple[int, str]]) -> str:
    """Choose among (binding rank, name) as perf does: strongest, fewest underscores, longest."""
    return min(
        aliases,
        key=lambda alias: (alias[0], len(alias[1]) - len(alias[1].lstrip("_")), -len(alias[1])),
    )[1]


type Lookup = Callable[[FileOffsets], tuple[list[Symbol], Ints]]
"""Names ascending offsets: returns some symbols, and each offset's index among them."""
