"""Finds what raw records need beyond the last commit, without decoding them.

Each 64-bit word of the records is taken for an address. No frame is missed that way, and a false
match costs only an early commit or an unused symbol.
"""

from collections.abc import Callable

import numpy as np

from opstore.binary.symbol_table import Symbol
from opstore.convert.address_space import MappingIndex
from opstore.convert.journal_frames import (
    CommittedImages,
    FileVersions,
    KernelSymbol,
    apply_file_version,
)
from opstore.convert.mapped_images import MappedImages
from opstore.convert.task_checkpoint import concatenate_mappings
from opstore.convert.tasks import Tasks
from opstore.model.image import Image
from opstore.perf.sideband import MmapRecord
from opstore.profile.arrays import Addresses, Ints

_SELF_DESCRIBED_KINDS = ("unknown", "trampoline")
_MAX_ADDRESS = 2**64 - 1
# PERF_CONTEXT_MAX: the markers in a callchain are above this.
_MIN_CONTEXT_MARKER = 2**64 - 4095


class UncommittedRanges:
    """The address ranges, in any process, of code that a replay of the journal could not name.

    That is anonymous memory, and each image that the live session does not have yet.
    """

    def __init__(self, tasks: Tasks, images: CommittedImages, file_versions: FileVersions) -> None:
        self._committed_images, self._file_versions = images, file_versions
        self._mapped_images = MappedImages(tasks.host)
        mappings, all_images = concatenate_mappings(tasks), tasks.mapped_images.images
        image_ids = np.unique(mappings["image"]).tolist()
        image_ids = [index for index in image_ids if self._needs_commit(all_images[index])]
        mappings = mappings[np.isin(mappings["image"], image_ids)]
        self._starts = self._ends = np.zeros(1, np.uint64)
        self._add_ranges(mappings["start"], mappings["end"])

    def _needs_commit(self, image: Image) -> bool:
        is_committed = (image.name, image.key) in self._committed_images
        return not is_committed and image.kind not in _SELF_DESCRIBED_KINDS

    def _add_ranges(self, starts: Addresses, ends: Addresses) -> None:
        """The first range is an empty sentinel. An end is inclusive, as a return address is."""
        limits = np.minimum(ends, _MAX_ADDRESS - 1) + np.uint64(1)
        starts, limits = (
            np.concatenate([self._starts, starts]),
            np.concatenate([self._ends, limits]),
        )
        order = starts.argsort(kind="stable")
        self._starts, self._ends = starts[order], np.maximum.accumulate(limits[order])

    def _count_matches(self, addresses: Addresses) -> int:
        addresses = addresses[addresses < self._ends[-1]]
        rows = self._starts[1:].searchsorted(addresses, "right")
        return int(np.count_nonzero(addresses < self._ends.take(rows)))

    def scan_records(self, words: Addresses, mappings: list[MmapRecord]) -> bool:
        """Add the ranges of `mappings`, which are in `words`. Return whether any range is sampled."""
        ranges = []
        for mapping in mappings:
            versioned_mapping = apply_file_version(mapping, self._file_versions)
            image_id, _ = self._mapped_images.register_user_mapping(versioned_mapping, 0)
            if self._needs_commit(self._mapped_images.images[image_id]):
                ranges.append((mapping.start, min(mapping.start + mapping.size, _MAX_ADDRESS)))
        if ranges:
            self._add_ranges(*np.array(ranges, np.uint64).T)
        if not (match_count := self._count_matches(words)):
            return False
        # An mmap record has its own start address, which is not a sample.
        starts = np.array([mapping.start for mapping in mappings], np.uint64)
        return match_count > self._count_matches(starts)


class KernelSymbolCollector:
    """Lists each symbol of the committed kernel and modules when records first refer to it."""

    def __init__(
        self,
        tasks: Tasks,
        images: CommittedImages,
        lookup_symbols: Callable[[Image, Ints], list[Symbol]],
    ) -> None:
        self._lookup_symbols = lookup_symbols
        self._mapping_index = MappingIndex([tasks.kernel])
        self._images: dict[int, Image] = {}
        self._min_address = _MAX_ADDRESS
        for start, image_id in tasks.kernel.copy_mappings()[["start", "image"]].tolist():
            image = tasks.mapped_images.images[image_id]
            if images.get((image.name, image.key), image).source.origin:
                self._images[image_id] = image
                self._min_address = min(self._min_address, start)
        self._seen_addresses: set[int] = set()
        self._seen_symbols: set[KernelSymbol] = set()

    def collect_new_symbols(self, words: Addresses, clock_time: int) -> list[KernelSymbol]:
        """Return the symbols for `words` that no earlier call returned."""
        words = words[(words >= self._min_address) & (words < _MIN_CONTEXT_MARKER)]
        if not (new_addresses := set(words.tolist()) - self._seen_addresses):
            return []
        self._seen_addresses |= new_addresses
        addresses = np.fromiter(new_addresses, np.uint64)
        # A caller's location is the byte before its return address.
        addresses = np.sort(np.concatenate([addresses, addresses - np.uint64(1)]))
        space_ids = np.zeros(len(addresses), np.int64)
        image_ids, offsets = self._mapping_index.resolve_addresses(
            space_ids, addresses, space_ids + clock_time
        )
        symbols: set[KernelSymbol] = set()
        for image_id in self._images.keys() & image_ids.tolist():
            image = self._images[image_id]
            image_symbols = self._lookup_symbols(image, offsets[image_ids == image_id])
            symbols.update((image.kind, image.name, *symbol) for symbol in image_symbols)
        symbols -= self._seen_symbols
        self._seen_symbols |= symbols
        return list(symbols)
