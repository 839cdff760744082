"""The reader registry, and format detection by content.

To add a format, write a module that defines `detect_reader(probe: Probe) -> Reader | None` and list
it in `READERS`. A module is imported only when detection reaches it with an input of its kind.
"""

from enum import Flag, auto
from importlib import import_module

from opstore.errors import FormatError, OpstoreError
from opstore.readers.base import Probe, Reader, ReadOptions
from opstore.readers.input import Input
from opstore.readers.text import get_first_lines

_MAX_PROBED_LINES = 20


class InputKind(Flag):
    """The kinds of input that a reader module is asked about."""

    BINARY = auto()
    TEXT = auto()
    DIRECTORY = auto()
    ANY = BINARY | TEXT | DIRECTORY


READERS = (
    ("opstore.readers.perfdata", InputKind.ANY),
    ("opstore.readers.oprofile", InputKind.DIRECTORY),
    ("opstore.readers.unsupported", InputKind.BINARY | InputKind.TEXT),
    ("opstore.readers.json_formats", InputKind.TEXT),
    ("opstore.readers.bpftrace", InputKind.TEXT),
    ("opstore.readers.perfscript", InputKind.TEXT),
    ("opstore.readers.folded", InputKind.TEXT),
    ("opstore.readers.gperftools", InputKind.BINARY),
    ("opstore.readers.otlp_input", InputKind.BINARY),
    ("opstore.readers.pprof", InputKind.BINARY),
)
"""In priority order. pprof has no magic number, so other binary formats precede it."""


def create_reader(source: Input, options: ReadOptions) -> Reader:
    """Return the first registered reader that recognises `source`, or raise `FormatError`."""
    if not source.prefix and not source.directory:
        raise FormatError("it is empty")
    if not (reader := _find_reader(source, options)):
        raise FormatError("it is not a profile that opstore knows")
    if (options.time_range or options.epoch_seconds) and not reader.supports_time_options:
        raise OpstoreError(
            f"--time and --epoch-every need a perf.data, and {source.name} is not one"
        )
    return reader


def _find_reader(source: Input, options: ReadOptions) -> Reader | None:
    if source.directory:
        kind, lines = InputKind.DIRECTORY, None
    else:
        lines = get_first_lines(source.prefix)
        kind = InputKind.BINARY if lines is None else InputKind.TEXT
    module_names = [name for name, kinds in READERS if kind in kinds]
    # The first line in any known format decides, so that its reader can report invalid lines.
    for line in (lines or [""])[:_MAX_PROBED_LINES]:
        for module_name in module_names:
            probe = Probe(source, options, line, lines or ())
            reader: Reader | None = import_module(module_name).detect_reader(probe)
            if reader is not None:
                return reader
    return None
