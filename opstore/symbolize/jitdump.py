"""Naming JIT code from its jitdump."""

import os
from bisect import bisect_right
from operator import itemgetter
lazy from urllib.parse import unquote

import numpy as np

from opstore.binary.address_arrays import FileOffsets
from opstore.binary.candidates import log_acceptance, log_rejection
from opstore.binary.elf import open_regular
from opstore.binary.jitdump import MAX_TIME, Jitdump, get_jitdump_cache
from opstore.binary.symbol_table import Symbol
from opstore.model.frame import UNKNOWN
from opstore.model.host import RecordingHost
from opstore.model.image import Image, JitdumpReference
from opstore.profile.arrays import Ints, expand_ranges, intern_items
from opstore.symbolize.image_files import ImageFiles
from opstore.symbolize.jit_files import describe_missing_file, iter_jit_files
from opstore.symbolize.search_paths import SymbolSearchPaths
lazy from opstore.binary.symbol_table import Lookup
lazy from opstore.store.blobs import BlobWriter
lazy from opstore.symbolize.perf_map import create_perf_map_lookup
lazy from opstore.symbolize.presymbolized import retain_record_sources

_UNFLUSHED_ERROR = (
    "its jitdump ends before some samples, or has two records for one address; a runtime buffers "
    "the dump, so run `opstore symbolize` after the process exits normally, or use "
    "`opstore record --runtime-symbols`"
)
_PYTHON_PREFIX = "py::"
"""CPython frees no trampoline, so it reuses no address."""


class JitdumpImage:
    """The lookup of an image of kind `jit`. A call updates `image`."""

    def __init__(
        self,
        image: Image,
        dumps: list[tuple[JitdumpReference, Jitdump]],
        map_lookup: Lookup | None = None,
        may_lack_loads: bool = False,
    ) -> None:
        """`map_lookup` names the runtime addresses that the dumps do not, from a perf map.

        With `may_lack_loads`, an unflushed record may have replaced any load during the window.
        """
        self._may_lack_loads = may_lack_loads
        self.image = image
        self._map_lookup = map_lookup
        self._dumps = dumps

    def __call__(self, offsets: FileOffsets) -> tuple[list[Symbol], Ints]:
        if window := self.image.mapping.window:
            dump_ids, dump_offsets = self._resolve_deferred(offsets, *window)
        else:
            dump_ids, dump_offsets = np.zeros(len(offsets), np.int64), offsets
        names = np.full(len(offsets), UNKNOWN, object)
        lines: dict[int, tuple[str, int]] = {}
        for dump_id, (_, dump) in enumerate(self._dumps):
            locations = np.flatnonzero(dump_ids == dump_id)
            location_rows = dump.find_rows(dump_offsets[locations])
            lines |= _lookup_lines(dump, location_rows, dump_offsets[locations], offsets[locations])
            rows, row_ids = np.unique(location_rows, return_inverse=True)
            row_names = [dump.read_name(row) if row >= 0 else "" for row in rows.tolist()]
            names[locations] = np.array([name or UNKNOWN for name in row_names], object)[row_ids]
        needs_map = dump_ids < 0
        if self._may_lack_loads:
            needs_map |= ~np.strings.startswith(
                names.astype(f"U{len(_PYTHON_PREFIX)}"), _PYTHON_PREFIX
            )
        names[needs_map] = UNKNOWN
        if self._map_lookup and needs_map.any():
            # A runtime that is killed never flushes its dump, but V8 writes its map line by line.
            symbols, symbol_ids = self._map_lookup(offsets[needs_map])
            names[needs_map] = np.array([symbol[2] for symbol in symbols], object)[symbol_ids]
        unnamed_offsets = offsets[needs_map & (names == UNKNOWN)].tolist()
        for offset in unnamed_offsets:
            lines.pop(offset, None)
        self.image = self.image._replace(lines=frozendict(lines))
        if window and unnamed_offsets:
            self.image = self.image.with_source(error=_UNFLUSHED_ERROR)
        # A function that was compiled again is still one function.
        distinct_names, ids = intern_items(names.tolist())
        return [(0, 0, name) for name in distinct_names], ids

    def _resolve_deferred(self, addresses: Ints, start: int, end: int) -> tuple[Ints, Ints]:
        """Return the dump and offset of ascending `addresses` sampled from `start` to `end`.

        The dump is -1 unless exactly one load held the address in that window.
        """
        dump_ids, offsets = np.full((2, len(addresses)), -1)
        sorted_addresses = addresses.astype(np.uint64)
        matches = []
        for dump_id, (reference, dump) in enumerate(self._dumps):
            loads = dump.select_loads(sorted_addresses)
            loads["time"] += reference.clock_offset
            loads = loads[loads["time"] <= min(end, reference.end_time)]
            first = sorted_addresses.searchsorted(loads["start"])
            last = sorted_addresses.searchsorted(loads["start"] + loads["size"].view(np.uint64))
            counts = np.maximum(last - first, 0)
            locations, loads = expand_ranges(first, counts), loads.repeat(counts)
            dump_offsets = addresses[locations] - loads["start"].view(np.int64) + loads["offset"]
            identities = loads["index"].view(np.int64) * len(self._dumps) + dump_id
            dump_column = np.full(len(loads), dump_id)
            matches.append([locations, loads["time"], identities, dump_column, dump_offsets])
        table = np.concatenate(matches, axis=1)
        table = table[:, np.lexsort((table[1], table[0]))]
        locations, times, identities = table[:3]
        is_last = np.diff(locations, append=-1) != 0
        dump_ids[locations[is_last]], offsets[locations[is_last]] = table[3:, is_last]
        # A dump can repeat a record, which is no reuse of the address.
        is_reuse = ~is_last[:-1] & (times[1:] > start)
        is_reuse &= (identities[1:] != identities[:-1]) | (times[1:] != times[:-1])
        dump_ids[locations[1:][is_reuse]] = -1
        return dump_ids, offsets


def _lookup_lines(
    dump: Jitdump, rows: Ints, dump_offsets: Ints, image_offsets: Ints
) -> dict[int, tuple[str, int]]:
    """Return the file and line by image offset, for the locations whose load has debug entries."""
    lines, loads = {}, dump.loads
    has_entries = rows >= 0
    has_entries[has_entries] = loads["debug"][rows[has_entries]] != 0
    rows, image_offsets = rows[has_entries], image_offsets[has_entries]
    code_offsets = dump_offsets[has_entries] - loads["offset"][rows]
    entries_by_row = {
        row: sorted(dump.read_lines(row), key=itemgetter(0)) for row in set(rows.tolist())
    }
    for row, code_offset, image_offset in zip(
        rows.tolist(), code_offsets.tolist(), image_offsets.tolist(), strict=True
    ):
        if entries := entries_by_row[row]:
            # The prologue precedes the first entry.
            index = max(bisect_right(entries, code_offset, key=itemgetter(0)) - 1, 0)
            _, file, line = entries[index]
            # V8 names an ES module by its URL.
            lines[image_offset] = unquote(file[7:]) if file.startswith("file:///") else file, line
    return lines


class JitSources:
    """Keeps the source files that the lines of JIT images name. Each is read once for a dump."""

    def __init__(self, files: ImageFiles, blob_writer: BlobWriter | None) -> None:
        self._files, self._blob_writer = files, blob_writer
        self._sources_by_dump: dict[tuple[str, int], frozendict[str, tuple[str, bool]]] = {}

    def retain_sources(self, image: Image) -> Image:
        """Return `image` with the hashes of its sources. One newer than the dump is unverified."""
        key = image.mapping.path, image.mapping.mapped_at
        known_sources = self._sources_by_dump.get(key, frozendict()) | image.source.source_hashes
        frames = [("", file, line) for file, line in set(image.lines.values())]
        request = image.with_source(source_hashes=known_sources)._replace(records=[(0, frames)])
        result = retain_record_sources(request, self._files, self._blob_writer, key[1])
        sources = self._sources_by_dump[key] = result.source.source_hashes
        return image.with_source(
            source_hashes=frozendict(
                {file: sources[file] for _, file, _ in frames if file in sources}
            )
        )


def create_jitdump_lookup(
    image: Image, host: RecordingHost, search_paths: SymbolSearchPaths
) -> tuple[Image, Lookup | None]:
    """Return `image` with its symbol source, and a lookup if its jitdumps exist."""
    references = image.mapping.jitdumps or [(image.key, image.mapping.path, 0, 0, MAX_TIME)]
    dumps, may_lack_loads = [], False
    for reference in map(JitdumpReference._make, references):
        if not (dump := _open_dump(reference, host, search_paths)):
            return image.with_source(error=describe_missing_file(reference.path)), None
        if dump.has_unflushed_records() and (window := image.mapping.window):
            last_time = dump.last_time + reference.clock_offset
            may_lack_loads |= last_time < min(window[1], reference.end_time)
        dumps.append((reference._replace(created=dump.created % MAX_TIME), dump))
    if image.mapping.jitdumps:  # Their headers may have been flushed since.
        image = image.with_mapping(jitdumps=tuple(reference for reference, _ in dumps))
    image = image.with_source(origin=os.path.basename(image.mapping.path), error="")
    has_addresses = image.mapping.window and image.mapping.pid
    map_lookup = create_perf_map_lookup(image, host, search_paths)[1] if has_addresses else None
    return image, JitdumpImage(image, dumps, map_lookup, may_lack_loads)


def _open_dump(
    reference: JitdumpReference, host: RecordingHost, search_paths: SymbolSearchPaths
) -> Jitdump | None:
    cache = get_jitdump_cache(host)
    if dump := cache.get_dump(reference.key):
        return dump
    for path, _ in iter_jit_files("jitdump", reference.path, search_paths):
        if (descriptor := open_regular(path)) is None:
            continue
        dump = Jitdump(descriptor)
        dump.read_new_records()
        if reference.created in (0, dump.created % MAX_TIME):
            log_acceptance("jitdump", path, "its file name matches the recorded process")
            cache.add_dump(reference.key, dump)
            return dump
        log_rejection("jitdump", path, f"its header's timestamp is not {reference.created}")
    return None
