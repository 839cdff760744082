"""Conversions of files that were read in place, cached so that a second report skips the file.

A conversion depends on more than its input: on the binaries, debug files, sources and JIT maps that
were there, or were missing. An entry lists those paths, and serves only while none has changed.
"""

import os
import time
from itertools import combinations
lazy from collections.abc import Iterable, Iterator, Sequence

from opstore.encoding.schema import dump_json, load_json
from opstore.user_cache import get_file_identity, is_recent_change, read_entry, write_entry
lazy from opstore.model.image import Image
lazy from opstore.symbolize.perf_map import iter_perf_map_paths
lazy from opstore.symbolize.search_paths import SYSTEM_DEBUG_DIR, SymbolSearchPaths

# A debuginfod server may gain a file. Its clients remember a miss for this long.
_DEBUGINFOD_SECONDS = 600


def build_cache_key(path: str) -> tuple[object, ...] | None:
    """Return the key of the regular file at `path` as it is now, or None if it is being written."""
    if not os.path.isfile(path) or not (identity := get_file_identity(os.stat(path))):
        return None
    servers = os.getenv("DEBUGINFOD_URLS")
    period = servers and time.time() // _DEBUGINFOD_SECONDS
    search = os.getcwd(), os.getenv("HOME"), os.getenv("PERF_BUILDID_DIR"), servers, period
    return "conversion", identity, search


def read_conversion(key: tuple[object, ...], unused_details: frozenset[str]) -> bytes | None:
    """Return the cached snapshot for `key`, if the files that it depends on are unchanged."""
    details = sorted(unused_details)
    subsets = (subset for size in range(len(details) + 1) for subset in combinations(details, size))
    for omitted_details in subsets:
        if entry := read_entry((*key, omitted_details)):
            dependencies, _, snapshot = bytes(entry).partition(b"\n")
            if are_paths_unchanged(load_json(dependencies)):
                return snapshot
    return None


def write_conversion(
    key: tuple[object, ...],
    omitted_details: frozenset[str],
    snapshot: bytes,
    images: Sequence[Image],
    examined_sources: set[str],
    started_at: int,
) -> None:
    """Cache `snapshot`, whose conversion began at `started_at` ns, unless it may be out of date."""
    if any(image.kind in ("kernel", "module") and image.source.error for image in images):
        return  # What decides whether kallsyms can be read is not in files.
    paths = examined_sources | {path for image in images for path in _iter_dependencies(image)}
    dependencies = list_change_times(paths)
    if not any(is_recent_change(change_time, started_at) for _, change_time in dependencies):
        write_entry(
            (*key, tuple(sorted(omitted_details))), dump_json(dependencies) + b"\n" + snapshot
        )


def _iter_dependencies(image: Image) -> Iterator[str]:
    if image.kind == "file":
        yield image.file_path
    if image.kind in ("file", "vdso"):
        yield from iter_debug_directories(image)
    elif image.kind == "jit":
        yield image.mapping.path
    elif image.kind == "anon":
        yield from iter_perf_map_paths(image)


def iter_debug_directories(image: Image) -> Iterator[str]:
    """Yield the directories that change when a debug file for `image` is installed or removed."""
    if build_id := image.build_id:
        yield f"{SYSTEM_DEBUG_DIR}/.build-id/{build_id[:2]}"
        yield SymbolSearchPaths().get_perf_cache_path(build_id, "")
    if image.segments and (directory := os.path.dirname(image.name)):
        yield from (directory, f"{directory}/.debug", SYSTEM_DEBUG_DIR + directory)


def list_change_times(paths: Iterable[str]) -> list[tuple[str, int]]:
    """Return each distinct path with its current ctime, for `are_paths_unchanged`."""
    return [(path, _get_change_time(path)) for path in sorted(set(paths))]


def are_paths_unchanged(change_times: Iterable[tuple[str, int]]) -> bool:
    """Return whether each path still has the ctime that `list_change_times` gave it."""
    return all(_get_change_time(path) == change_time for path, change_time in change_times)


def _get_change_time(path: str) -> int:
    """Return the ctime of `path` in ns, or 0 if there is no such file."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError, ValueError:
        return 0
