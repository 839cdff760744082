"""The export formats. Each format's module is imported on first use."""

from importlib import import_module

from opstore.errors import OpstoreError, UsageError
from opstore.reports.diagnostics import list_session_warnings
lazy from opstore.query.execution import QueryExecution

FORMATS = (
    "pprof",
    "folded",
    "callgrind",
    "gmon",
    "parquet",
    "svg",
    "go-pgo",
    "llvm-sample",
    "speedscope",
    "otlp",
)
"""Each, with `_` for `-`, names a module here that has `write_profile(execution, path, force)`."""
_REQUIREMENTS = {"google": "protobuf", "pyarrow": "pyarrow", "opentelemetry": "opentelemetry-proto"}


def export_profile(
    execution: QueryExecution, format_name: str, path: str, force: bool = False
) -> list[str]:
    """Write the selection to `path` and return the warnings. `force` permits overwriting."""
    if format_name not in FORMATS:
        raise UsageError(f"the format is one of {', '.join(FORMATS)}; not {format_name!r}")
    try:
        module = import_module(f"opstore.export.{format_name.replace('-', '_')}")
    except ModuleNotFoundError as error:
        if not (package := _REQUIREMENTS.get((error.name or "").partition(".")[0])):
            raise
        raise OpstoreError(
            f"writing {format_name} needs {error.name}, which is missing. Run: pip install {package}"
        ) from None
    module.write_profile(execution, path, force)
    return [*execution.list_warnings(), *list_session_warnings(execution.profile.sessions, True)]
