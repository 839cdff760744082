"""The sum of many sessions as one session in memory, so that several reports decode them once."""

from collections.abc import Sequence
from dataclasses import replace

from opstore.encoding.segment import Segment
from opstore.model.context import Context
from opstore.model.symbols import SymbolColumns
from opstore.model.time_axis import TimeAxis
from opstore.profile.block import Block
from opstore.profile.summaries import summarize_block
from opstore.query.profile import Profile
from opstore.query.sample_filter import SampleFilter
from opstore.store.session import Session
from opstore.table import Columns


class _BlockSegment(Segment):
    """A decoded block in the place of a stored one. Its only summary is that by symbol."""

    def __init__(self, path: str, block: Block) -> None:
        self.path, self.parts, self.events, self.images = path, (), block.events, block.images
        self._block = block
        self._symbol_summary: Columns = {}

    def read_contexts(self) -> list[Context]:
        return self._block.contexts

    def read_symbols(self) -> SymbolColumns:
        return self._block.symbols.columns

    def read_summary(self, kind: str, images: Sequence[bool]) -> Columns | None:
        if kind != "symbols":
            return None
        self._symbol_summary = self._symbol_summary or {
            name: column.tolist() for name, column in summarize_block(self._block, kind).items()
        }
        return dict(self._symbol_summary)

    def read_block(self, time_axis: TimeAxis | None = None) -> Block:
        block = self._block
        return block if time_axis else replace(block, rows=replace(block.rows, timeline=None))


class SummedSession(Session):
    """`block`, which is the sum of the samples that `profile` selects in `sessions`.

    `sessions` are a group of `group_sessions`, so the first has the blobs and the kernel of all.
    """

    def __init__(self, profile: Profile, sessions: Sequence[Session], block: Block) -> None:
        first, timeline = sessions[0], block.rows.timeline
        self.name, self.path, self.find_blob = first.name, first.path, first.find_blob
        self.metadata = first.metadata._replace(
            events=tuple(profile.sample_filter.sum_event_totals(sessions).values()),
            time_axis=None if timeline is None else timeline.axis,
        )
        # The result cache identifies a session's samples by its header.
        self.header = repr(profile.compute_fingerprint()).encode()
        self._segment = _BlockSegment(self.path, block)

    def read_index(self) -> list[dict[str, object]]:
        return [{"parts": ()}]

    def open_segments(self) -> list[Segment]:
        return [self._segment]


def replace_sessions(profile: Profile, sessions: Sequence[SummedSession]) -> Profile:
    """Return `profile` on its sums, without the sample filters that they have already applied."""
    sample_filter = SampleFilter(profile.sample_filter.events, profile.sample_filter.images)
    return profile._replace(sessions=tuple(sessions), sample_filter=sample_filter)
