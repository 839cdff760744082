"""The interface that every profile reader implements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opstore.model.host import RecordingHost
from opstore.model.metadata import SessionMetadata, generate_id
from opstore.model.record import Record
from opstore.model.time_axis import TimeAxis, TimeRange, create_time_axis
from opstore.profile.block import Block
from opstore.readers.input import Input
from opstore.symbolize.search_paths import SymbolSearchPaths


@dataclass
class ReadOptions:
    """The import options that affect how an input is read."""

    search_paths: SymbolSearchPaths = field(default_factory=SymbolSearchPaths)
    time_range: TimeRange | None = None
    """Seconds on the recording's clock; or relative to its start, if both precede its first sample."""
    epoch_seconds: float | None = None
    time_resolution: float | None = None
    """The length of an interval in seconds. None is the default, and 0 keeps no times."""
    unused_details: frozenset[str] = frozenset()
    """What the result may omit.

    `stacks`: every frame but the sampled one. `sources`: DWARF and source files. `contexts`: each
    sample's thread, CPU and cgroup, apart from whether it was idle. `times`: the time axis.
    """

    def create_time_axis(self) -> TimeAxis | None:
        """Return the empty axis for a session of this input, or None if it keeps no times."""
        if "times" in self.unused_details:
            return None
        return create_time_axis(self.time_resolution, self.epoch_seconds)


class Probe(Record):
    """The argument of each reader module's `detect_reader`, which must not consume `source`."""

    source: Input
    options: ReadOptions
    line: str
    """For text, one of the first non-comment lines, stripped. Otherwise empty."""
    lines: Sequence[str] = ()
    """For text, all such lines in `source.prefix`. The last may be truncated."""


class Reader:
    """Converts one input to blocks, and fills in `host` and `metadata` while reading."""

    supports_time_options = False
    """Whether the reader applies `time_range` and `epoch_seconds`."""

    def __init__(self) -> None:
        self.host = RecordingHost()
        self.metadata = SessionMetadata(generate_id())

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield each epoch index with an unsymbolized block. Raise `FormatError` if invalid."""
        raise NotImplementedError

    def get_time_span(self, epoch: int) -> tuple[int, int] | None:
        """Return the timestamps of the first and last sample of `epoch`, or None if unknown."""
        return None

    def get_clock_offset(self) -> int | None:
        """Return wall-clock time less the samples' clock in ns, or None if it is unknown."""
        return None

    def build_metadata(self, epoch: int) -> SessionMetadata:
        """Return the metadata of `epoch`. Valid only after `read_blocks` is exhausted."""
        return self.metadata
