"""`Profile`: a query resolved against its sessions. It is immutable, so reports can share it."""

import os
from zlib import crc32
lazy from collections.abc import Sequence

from opstore.errors import OpstoreError
from opstore.model.metadata import EventTotal
from opstore.model.record import Record
from opstore.query.request import Query
from opstore.query.sample_filter import SampleFilter, read_image_names, resolve_sample_filter
from opstore.query.selector import SAMPLE_TAGS, Selection
from opstore.query.stack_filter import StackFilter
lazy from opstore.query.session_groups import drop_overlapping_sessions
lazy from opstore.query.time_filter import TimeFilter
lazy from opstore.query.wall_clock import list_wall_clock_warnings
lazy from opstore.store.directory import FROZEN_SUFFIX, LIVE_SUFFIX, Store
lazy from opstore.store.session import Session, SessionChangedError
lazy from opstore.store.snapshot import Snapshot


class Profile(Record):
    """The sessions that `query` selects, and its filters in terms of their names."""

    query: Query
    sessions: tuple[Session, ...]
    sample_filter: SampleFilter
    image_names: frozenset[str]
    """The images that the stack filter's patterns can match. Empty if it has no patterns."""
    warnings: tuple[str, ...]
    """The warnings about the selection itself, which apply to every report."""

    @property
    def selection(self) -> Selection:
        """The query's selection."""
        return self.query.selection

    @property
    def stack_filter(self) -> StackFilter:
        """The query's stack filter."""
        return self.query.stack_filter

    def refresh_sessions(self) -> Profile:
        """Return this profile, or a new one if a session's state is no longer in its file."""
        sessions = tuple(map(_refresh_session, self.sessions))
        if sessions == self.sessions:
            return self
        return resolve_query(self.query, sessions)._replace(warnings=self.warnings)

    def list_session_names(self) -> list[str]:
        """Return the names of the sessions, in order."""
        return [session.name for session in self.sessions]

    def sum_event_totals(self) -> dict[str, EventTotal]:
        """Return the total of each selected event over all samples in the time range."""
        return self.sample_filter.sum_event_totals(self.sessions)

    def get_selected_period(self, session: Session) -> tuple[float, float]:
        """Return the Unix time at which the selected part of `session` starts, and its seconds."""
        if time_filter := self.sample_filter.time_filter:
            return time_filter.get_selected_period(session)
        return session.metadata.started, session.metadata.duration

    def get_used_time_range(self) -> tuple[float, float] | None:
        """Return the seconds that `--time` was rounded to, or None if it was not given."""
        time_filter = self.sample_filter.time_filter
        return (time_filter.start / 1e9, time_filter.end / 1e9) if time_filter else None

    def get_time_filter(self) -> TimeFilter:
        """Return the filter of `--time`, or one that selects the whole time axis of each session."""
        return self.sample_filter.time_filter or TimeFilter(self.sessions)

    def compute_fingerprint(self) -> object:
        """Return a value whose `repr` differs whenever the selected samples or their names do."""
        tags = [(tag, self.selection.tags.get(tag)) for tag in (*SAMPLE_TAGS, "label")]
        sessions = [(s.name, s.metadata.id, len(s.header), crc32(s.header)) for s in self.sessions]
        # The part of an epoch that --time selects depends on the other epochs of the selection.
        time_filter = self.sample_filter.time_filter
        spans = list(map(time_filter.get_selected_span, self.sessions)) if time_filter else []
        return self.query._asdict() | {"selection": (sessions, tags, spans)}


def resolve_query(query: Query, sessions: Sequence[Session] | None = None) -> Profile:
    """Resolve `query` against `sessions`, by default those that its selection opens."""
    sessions, warnings = sessions or query.selection.open_sessions(), list[str]()
    if not query.allow_duplicates:
        sessions, warnings = drop_overlapping_sessions(sessions)
    sample_filter = resolve_sample_filter(query, sessions)
    if sample_filter.wall_clock_events:
        warnings += list_wall_clock_warnings(sessions, sample_filter.wall_clock_events)
    if sample_filter.time_filter:
        warnings += sample_filter.time_filter.list_notes(sessions)
    image_names = frozenset[str]()
    if query.stack_filter.is_active:
        if any(session.metadata.calls == "arcs" for session in sessions):
            raise OpstoreError(
                "--focus, --ignore and --hide need whole stacks, and OProfile keeps none"
            )
        if query.stack_filter.hide_native and not all(s.metadata.calls for s in sessions):
            raise OpstoreError("--hide-native needs stacks. Record with --runtime-symbols or -g.")
        image_names = read_image_names(sessions)
    return Profile(query, tuple(sessions), sample_filter, image_names, tuple(warnings))


def _refresh_session(session: Session) -> Session:
    try:
        session.check_readable()
    except SessionChangedError:
        directory, file_name = os.path.split(os.path.abspath(session.path))
        name, suffix = os.path.splitext(file_name)
        if suffix in (LIVE_SUFFIX, FROZEN_SUFFIX):
            current = Store(directory).open_session(name)
        else:
            current = Snapshot(session.name, session.path)
        if current.metadata.id != session.metadata.id:
            raise
        return current
    return session
