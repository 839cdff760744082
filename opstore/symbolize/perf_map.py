"""Naming JIT code from the perf maps of its process, and of those that it was forked from."""

import os
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from opstore.binary.address_arrays import FileOffsets
from opstore.binary.candidates import log_acceptance, log_rejection
from opstore.binary.elf import open_regular
from opstore.binary.perf_map import NOT_LISTED, PerfMap
from opstore.binary.symbol_table import NO_SYMBOL, Symbol
from opstore.model.host import MAX_CLOCK_SKEW_NS, RecordingHost
from opstore.model.image import Image, Mapping
from opstore.model.process import ProcessInfo
from opstore.profile.arrays import Ints, intern_items
from opstore.store.directory import get_invoking_user
from opstore.symbolize.jit_files import describe_missing_file, iter_jit_files
from opstore.symbolize.process_info import TICK_NS, get_boot_time, read_process_info
from opstore.symbolize.recording_clock import estimate_mapping_time
from opstore.symbolize.search_paths import SymbolSearchPaths
lazy from opstore.binary.symbol_table import Lookup

_MAX_CACHED_MAPS, _MAX_CACHED_LINES = 1024, 2_000_000
# A file that was last written this long ago has no line in progress.
_MAX_WRITE_DELAY_NS = 10**9
_map_by_path: dict[str, PerfMap] = {}
"""In order of last use. An index checks the file each time, so an entry is never out of date."""


def create_perf_map_lookup(
    image: Image, host: RecordingHost, search_paths: SymbolSearchPaths
) -> tuple[Image, Lookup | None]:
    """Return `image` with its symbol source, and a lookup if the runtime left a perf map."""
    paths, mismatches = [], list[str]()
    for index, mapping in enumerate(_iter_process_mappings(image.mapping)):
        info = _find_process_info(mapping, host)
        if info and info.started_at:
            mapping = mapping._replace(started_at=info.started_at, uid=info.uid)
            if not index and not image.mapping.started_at:
                image = image._replace(mapping=mapping)  # `opstore symbolize` will need them.
        if path := _find_perf_map(
            image._replace(mapping=mapping), info, host, search_paths, mismatches
        ):
            paths.append(path)
    if not paths:
        error = describe_missing_file(f"/tmp/perf-{image.mapping.pid}.map", *mismatches[:1])
        return image.with_source(error=error), None
    image = image.with_source(origin=os.path.basename(paths[0]), error="")
    is_live = host.find_process_info(image.mapping.pid or 0, image.mapping.mapped_at) is not None
    return image, partial(_lookup_offsets, paths, is_live)


def iter_perf_map_paths(image: Image) -> Iterator[str]:
    """Yield the paths at which `create_perf_map_lookup` looks without a search option."""
    for mapping in _iter_process_mappings(image.mapping):
        yield f"/tmp/perf-{mapping.pid}.map"
        if info := read_process_info(mapping.pid or 0):
            yield info.perf_map_path


def _iter_process_mappings(mapping: Mapping) -> Iterator[Mapping]:
    """Yield `mapping`, and its equivalent for each process whose code it inherited."""
    yield mapping
    for pid, mapped_at in mapping.ancestors:
        yield Mapping(mapped_at or mapping.mapped_at, pid=pid, predates_recording=not mapped_at)


def _find_process_info(mapping: Mapping, host: RecordingHost) -> ProcessInfo | None:
    """Return what the recorder saw of the process, or else its state if it is still running."""
    if not (mapping.pid and host.is_this_host()):
        return None
    if info := host.find_process_info(mapping.pid, mapping.mapped_at):
        return info
    info = read_process_info(mapping.pid)
    is_same = info and get_boot_time() < mapping.mapped_at and not _is_later_process(info, mapping)
    return info if is_same else None


def _is_later_process(info: ProcessInfo, mapping: Mapping) -> bool:
    return info.started_at > (mapping.started_at or mapping.mapped_at) + MAX_CLOCK_SKEW_NS


def _find_perf_map(
    image: Image,
    info: ProcessInfo | None,
    host: RecordingHost,
    search_paths: SymbolSearchPaths,
    mismatches: list[str],
) -> str | None:
    """Return the path of the map of one process. Append to `mismatches` why others were rejected."""
    default_path = f"/tmp/perf-{image.mapping.pid}.map"
    for recorded_path in dict.fromkeys(
        [info.perf_map_path if info else default_path, default_path]
    ):
        # The user vouches for a file in a search directory, which may be /tmp.
        vouched_paths = [
            os.path.join(directory, os.path.basename(recorded_path))
            for directory in search_paths.debug_dirs
        ] + search_paths.list_rooted_paths(recorded_path)[:-1]
        for path, status in iter_jit_files("perf map", recorded_path, search_paths):
            if path not in vouched_paths and (
                mismatch := _explain_mismatch(path, status, image, host)
            ):
                log_rejection("perf map", path, mismatch)
                mismatches.append(mismatch)
                continue
            log_acceptance("perf map", path, "its file name matches the recorded process")
            return path
    return None


def _explain_mismatch(path: str, status: os.stat_result, image: Image, host: RecordingHost) -> str:
    """Return why the process of `image` cannot have written the file, or ""."""
    mapping = image.mapping
    if not host.is_this_host():
        return f"the profile was recorded on host {host.hostname!r}"
    if not os.access(path, os.R_OK):
        return "it is not readable"
    current_info = read_process_info(mapping.pid or 0)
    is_reused = current_info is not None and _is_later_process(current_info, mapping)
    if mapping.uid is not None:
        # The process may have dropped its privileges since it was inspected, or before.
        owners = {0, mapping.uid, current_info.uid if current_info and not is_reused else 0}
    else:
        owners = {0, get_invoking_user()[0], status.st_uid if os.geteuid() == 0 else 0}
    if status.st_uid not in owners:
        return f"it belongs to another user, uid {status.st_uid}"
    if _predates_process(status.st_mtime_ns, image, host):
        return "it was last written before the process started"
    if (
        mapping.mapped_at
        and mapping.mapped_at + MAX_CLOCK_SKEW_NS < get_boot_time() < status.st_mtime_ns
    ):
        return "it was written after a reboot"
    if current_info and is_reused and status.st_mtime_ns >= current_info.started_at:
        return f"it was written after another process took pid {mapping.pid}"
    return ""


def _predates_process(mtime: int, image: Image, host: RecordingHost) -> bool:
    mapping = image.mapping
    if mapping.started_at:
        return mtime + 2 * TICK_NS < mapping.started_at  # File times are of the last clock tick.
    if mapping.predates_recording:
        return mtime + MAX_CLOCK_SKEW_NS < get_boot_time() < mapping.mapped_at
    if mtime + MAX_CLOCK_SKEW_NS >= mapping.mapped_at:
        return False
    # `mapped_at` is too late after a suspend, or if perf's clock has drifted.
    clock_time = host.last_time - (host.get_wall_time(host.last_time) - mapping.mapped_at)
    earliest = estimate_mapping_time(
        image.with_mapping(clock_time=clock_time), host, mtime
    ).earliest
    return not earliest or mtime + MAX_CLOCK_SKEW_NS < earliest


def _lookup_offsets(
    paths: list[str], is_live: bool, offsets: FileOffsets
) -> tuple[list[Symbol], Ints]:
    """Name each address from the first of `paths` that lists it."""
    names: list[str] = []
    name_ids = np.full(len(offsets), NOT_LISTED, np.int64)
    for path in paths:
        rows = np.flatnonzero(name_ids == NOT_LISTED)
        if not len(rows) or (descriptor := open_regular(path)) is None:
            continue
        try:
            perf_map = _get_cached_map(path)
            age = time.time_ns() - os.fstat(descriptor).st_mtime_ns
            perf_map.read_new_lines(descriptor, is_growing=is_live and age < _MAX_WRITE_DELAY_NS)
            new_names, ids = perf_map.lookup_addresses(descriptor, offsets[rows].astype(np.uint64))
        finally:
            os.close(descriptor)
        name_ids[rows] = np.where(ids < 0, ids, ids + len(names))
        names += new_names
    names.append(NO_SYMBOL[2])
    used_names, symbol_ids = intern_items(names)
    symbol_ids = symbol_ids[np.maximum(name_ids, -1)]
    used_ids, symbol_ids = np.unique(symbol_ids, return_inverse=True)
    return [(0, 0, used_names[index]) for index in used_ids.tolist()], symbol_ids


def _get_cached_map(path: str) -> PerfMap:
    perf_map = _map_by_path.pop(path) if path in _map_by_path else PerfMap()
    line_count = sum(map(len, _map_by_path.values()))
    while len(_map_by_path) >= _MAX_CACHED_MAPS or line_count > _MAX_CACHED_LINES:
        line_count -= len(_map_by_path.pop(next(iter(_map_by_path))))
    _map_by_path[path] = perf_map
    return perf_map
