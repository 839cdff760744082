"""The cache of rows computed from DWARF. An entry may be deleted or corrupt at any time."""

import os
from zlib import crc32
lazy from collections.abc import Callable, Iterator

from opstore.encoding.columns import Part, encode_part
from opstore.errors import FormatError
from opstore.importer.conversion_cache import (
    are_paths_unchanged,
    iter_debug_directories,
    list_change_times,
)
from opstore.version import __version__
lazy from opstore.query.execution import QueryExecution
lazy from opstore.table import Columns

_MAX_ENTRIES = 64
_ENTRY_PREFIX = "memo-"


def get_or_compute(
    execution: QueryExecution, cache_key: object, compute: Callable[[], Columns]
) -> Columns:
    """Return the rows cached for the profile and `cache_key`, or call `compute` and cache them.

    An entry also restores its warnings. Rows computed without a needed file are not cached.
    """
    directory = os.path.join(execution.profile.selection.store.path, "cache")
    if execution.profile.selection.search or not os.path.isdir(directory):
        return compute()
    key = repr(
        (
            __version__,
            execution.profile.compute_fingerprint(),
            cache_key,
            os.getenv("DEBUGINFOD_URLS"),
        )
    )
    path = os.path.join(directory, f"{_ENTRY_PREFIX}{crc32(key.encode()):08x}")
    try:
        with open(path, "rb") as file:
            data = file.read()
        is_intact = crc32(data[4:]).to_bytes(4, "little") == data[:4]
        if (
            is_intact
            and (part := Part(data[4:])).decode_json("key") == key
            and are_paths_unchanged(part.decode_json("watched"))
        ):
            rows: Columns = {
                name: part.decode_texts(name) if is_text else part.decode_numbers(name).tolist()
                for name, is_text in part.decode_json("columns")
            }
            execution.diagnostics.warnings += part.decode_json("notes")
            return rows
    except OSError, FormatError:
        pass
    warning_count = len(execution.diagnostics.warnings)
    watched = list_change_times(_iter_debug_directories(execution))
    rows = compute()
    if not execution.diagnostics.lacks_files and all(rows.values()):
        _write_entry(
            path,
            rows,
            {
                "key": key,
                "notes": execution.diagnostics.warnings[warning_count:],
                "watched": watched,
            },
        )
    return rows


def _iter_debug_directories(execution: QueryExecution) -> Iterator[str]:
    """Yield the directories where a debug file that was missing at import may be installed."""
    for segment in (
        segment for session in execution.profile.sessions for segment in session.open_segments()
    ):
        for image in segment.images:
            if not (image.source.debug_hashes or image.source.source_hashes):
                yield from iter_debug_directories(image)


def _write_entry(path: str, rows: Columns, metadata: dict[str, object]) -> None:
    texts = {name: cells for name, cells in rows.items() if isinstance(cells[0], str)}
    numbers = {name: list(cells) for name, cells in rows.items() if name not in texts}
    layout = [(name, name in texts) for name in rows]
    try:
        data = encode_part(numbers, texts, {**metadata, "columns": layout})
        with os.scandir(os.path.dirname(path)) as entries:
            entries_by_age = sorted(
                (entry.stat().st_mtime, entry.path)
                for entry in entries
                if entry.name.startswith(_ENTRY_PREFIX)
            )
        for stale_path in {
            path,
            *(entry_path for _, entry_path in entries_by_age[: 1 - _MAX_ENTRIES]),
        } & {entry_path for _, entry_path in entries_by_age}:
            os.unlink(stale_path)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(crc32(data).to_bytes(4, "little") + data)
    except OSError, OverflowError:  # A read-only store, or a column with a missing pid.
        pass
