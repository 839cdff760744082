"""A live session together with the samples of its journal, which are only in memory."""

from opstore.encoding.segment import Segment
from opstore.store.live import LiveSession
from opstore.store.live_writer import build_index_entry
from opstore.store.session import Session, encode_header
from opstore.store.session_data import SessionData


class ReplayedSession(Session):
    """The state that `committed` would have after `LiveWriter.append_data(replayed_data)`."""

    state = LiveSession.state
    index_entry = LiveSession.index_entry

    def __init__(self, committed: LiveSession, replayed_data: SessionData) -> None:
        self._committed, self._replayed_data = committed, replayed_data
        self.size = committed.size
        metadata, totals = replayed_data.add_to_header(committed.metadata, committed.read_totals())
        index = committed.read_index()
        index += [build_index_entry(0, segment) for segment in replayed_data.segments]
        super().__init__(committed.name, committed.path, encode_header(metadata, totals, index))

    def check_readable(self) -> None:
        self._committed.check_readable()

    def open_segments(self) -> list[Segment]:
        return self._committed.open_segments() + [
            Segment(self.path, segment.parts, segment.parts.__getitem__)
            for segment in self._replayed_data.segments
        ]
