"""Finding the files in which a process described its JIT code."""

import os
from collections.abc import Iterator

from opstore.binary.candidates import log_rejection
from opstore.symbolize.search_paths import SymbolSearchPaths

_REMEDY = (
    "use `opstore record --runtime-symbols`, or start the runtime with "
    "`node --perf-basic-prof --interpreted-frames-native-stack`, `python -X perf` or "
    "`java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit -XX:+PreserveFramePointer`"
)


def iter_jit_files(
    role: str, recorded_path: str, search_paths: SymbolSearchPaths
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and status of each regular file that may be the one at `recorded_path`."""
    name = os.path.basename(recorded_path)
    paths = [os.path.join(directory, name) for directory in search_paths.debug_dirs]
    for path in paths + search_paths.list_rooted_paths(recorded_path):
        if os.path.isfile(path):
            yield path, os.stat(path)
        else:
            log_rejection(role, path, "it is missing or not a regular file")


def describe_missing_file(recorded_path: str, mismatch: str = "") -> str:
    """Return the symbol error of an image whose file at `recorded_path` was not found.

    `mismatch` is why a file of that name was rejected.
    """
    reason = f" (one was rejected: {mismatch}; --debug-dir /tmp accepts it)" if mismatch else ""
    return f"there is no {os.path.basename(recorded_path)} from this process{reason}; {_REMEDY}"
