"""The unwind rules of one section, decoded on demand and kept in the user's cache.

Decoding an address yields the row of the FDE that contains it: a range of addresses with one rule.
The decoded rows are sorted arrays, so any later address in them needs only a binary search. The
cache entry of a section holds those arrays, and grows with each run that decodes further rows.
"""

import marshal

import numpy as np

from opstore import user_cache
from opstore.binary.address_arrays import LinkAddresses
from opstore.binary.cfi import UNKNOWN_RULE, FrameRules, Interpreter, Rule
from opstore.binary.elf import MALFORMED, Elf
from opstore.binary.frame_index import Cie, FrameIndex
from opstore.model.addresses import LinkAddress
from opstore.profile.arrays import Ints

NO_FDE, _MALFORMED_FDE = 0, 1
_CACHE_FORMAT = 1


class SectionRules:
    """One section of unwind data. `rules` starts with None, for addresses that have no FDE."""

    def __init__(self, elf: Elf, name: str, pc_register: int) -> None:
        """Read the section at once, so that `elf` may be closed afterwards."""
        self._pc_register = pc_register
        self._interpreters: dict[Cie, Interpreter] = {}
        self._entries: dict[int, FrameRules | None] = {}
        self.rules: list[Rule | None] = [None, UNKNOWN_RULE]
        # The start, end and rule index of each row. An empty row precedes every address.
        self._rows = np.zeros((3, 1), np.uint64)
        self._cache_key: tuple[object, ...] | None = None
        self._decoded_row_count = self._saved_row_count = 0
        self._index: FrameIndex | None
        try:
            self._index = FrameIndex(elf, name)
        except MALFORMED:
            self._index = None
        if self._index and len(self._index.starts):
            self._load_rows(elf, name)
        self._index_by_rule = {rule: index for index, rule in enumerate(self.rules)}

    def find_rule_indexes(self, addresses: LinkAddresses) -> Ints:
        """Return each address's index in `rules`. Malformed data gives UNKNOWN_RULE."""
        index = self._index
        if not index or not len(index.starts):
            return np.full(len(addresses), NO_FDE if index else _MALFORMED_FDE)
        starts, ends, rule_indexes = self._rows
        rows = starts.searchsorted(addresses, "right") - 1
        indexes: Ints = rule_indexes[rows].astype(np.int64)
        if len(misses := (addresses >= ends[rows]).nonzero()[0]):
            indexes[misses] = NO_FDE
            entries = index.starts.searchsorted(addresses[misses], "right") - 1
            has_entry = (entries >= 0) & (addresses[misses] < index.ends[entries])
            if len(misses := misses[has_entry]):
                indexes[misses] = self._decode_rows(index, entries[has_entry], addresses[misses])
        return indexes

    def save_rows(self) -> None:
        """Write the cache entry, if the rows decoded by this object have grown by a sixteenth."""
        if self._cache_key and 16 * self._decoded_row_count > 17 * self._saved_row_count:
            self._saved_row_count = self._decoded_row_count
            rules = [tuple(rule) for rule in self.rules if rule]
            user_cache.write_entry(self._cache_key, marshal.dumps((self._rows.tobytes(), rules)))

    def _load_rows(self, elf: Elf, name: str) -> None:
        content_hash = elf.content_hash
        # A file that was overwritten since it was opened may no longer have that hash.
        if not elf.is_unmodified():
            return
        self._cache_key = ("unwind", _CACHE_FORMAT, marshal.version, content_hash, name)
        if data := user_cache.read_entry(self._cache_key):
            rows, rules = marshal.loads(data)
            self._rows = np.frombuffer(rows, np.uint64).reshape(3, -1)
            self.rules[1:] = map(Rule._make, rules)

    def _decode_rows(self, index: FrameIndex, entries: Ints, addresses: LinkAddresses) -> list[int]:
        """Add the rows that contain `addresses`, and return each address's rule index."""
        # Where entries overlap, the later one applies.
        next_starts = index.starts.take(entries + 1, mode="clip")
        limits = index.ends[entries]
        np.minimum(limits, next_starts, out=limits, where=entries + 1 < len(index.starts))
        new_rows, rule_indexes = [], []
        start = end = rule_index = 0
        for entry, address, entry_start, entry_end in zip(
            entries.tolist(),
            addresses.tolist(),
            index.starts[entries].tolist(),
            limits.tolist(),
            strict=True,
        ):
            if not start <= address < end:
                start, end, rule = self._decode_row(index, entry, address)
                start, end = max(start, entry_start), min(end, entry_end)
                rule_index = self._index_by_rule.setdefault(rule, len(self.rules))
                if rule_index == len(self.rules):
                    self.rules.append(rule)
                new_rows.append((start, end, rule_index))
            rule_indexes.append(rule_index)
        rows = np.concatenate([self._rows, np.array(new_rows, np.uint64).T], axis=1)
        self._rows = rows.take(rows[0].argsort(kind="stable"), axis=1)
        self._decoded_row_count += len(new_rows)
        return rule_indexes

    def _decode_row(
        self, index: FrameIndex, entry: int, address: LinkAddress
    ) -> tuple[int, int, Rule]:
        try:
            if entry not in self._entries:
                self._entries[entry] = None  # So that a damaged entry is decoded only once.
                fde = index.read_fde(entry)
                if fde.cie not in self._interpreters:
                    self._interpreters[fde.cie] = Interpreter(fde.cie, self._pc_register)
                self._entries[entry] = FrameRules(self._interpreters[fde.cie], fde)
            if frame_rules := self._entries[entry]:
                return frame_rules.find_row(address)
        except MALFORMED:
            pass
        return address, address + 1, UNKNOWN_RULE
