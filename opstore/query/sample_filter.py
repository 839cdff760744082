"""The sample filters of a query: resolved against the sessions' names, and applied to blocks."""

lazy from collections.abc import Sequence
lazy from dataclasses import replace

lazy import numpy as np

from opstore.encoding.schema import dump_json, load_json
from opstore.errors import NoMatchError
from opstore.model.metadata import OFF_CPU_EVENT, WALL_CLOCK_EVENT, EventTotal
from opstore.model.record import Record
lazy from opstore.encoding.segment import Segment
lazy from opstore.encoding.time_summary import OMITTED
lazy from opstore.model.context import CONTEXT_FIELDS, NO_ID, Context, format_label_values
lazy from opstore.profile.arrays import intern_items
lazy from opstore.profile.block import Block, SampleRows
lazy from opstore.query.patterns import is_event_alias, is_image_alias, match_patterns
lazy from opstore.query.request import Query
lazy from opstore.query.selector import Selection
lazy from opstore.query.time_filter import TimeFilter
lazy from opstore.query.wall_clock import list_recorded_events, select_wall_clock_events
lazy from opstore.store.session import Session

RECORD_COMMAND_BY_FIELD = frozendict(cpu="opstore record --sample-cpu", cgroup="opstore record -a")
"""How to record each context field that is absent by default."""

_SUMMARY_FILTERS = (
    "events",
    "images",
    "context_values",
    "label_sets",
    "no_idle",
    "wall_clock_events",
    "time_filter",
)
_MAX_WAIT_SAMPLE_PERIOD_NS = 1_000_000
_STATE_LABEL, _RUNNING = "state", "running"


def parse_sample_labels(text: str) -> dict[str, str]:
    """Decode the `labels` field of a context, with each value as text."""
    labels = load_json(text.encode()) if text else {}
    return {key: format_label_values(values) for key, values in labels.items()}


def get_default_label(session: Session, key: str) -> str:
    """Return the value of the sample label `key` for the samples of `session` that lack it."""
    is_state = key == _STATE_LABEL and OFF_CPU_EVENT.name in list_recorded_events(session)
    return _RUNNING if is_state else ""


type OptionalTimeFilter = TimeFilter | None
"""The alias defers the import of `TimeFilter`."""


class SampleFilter(Record):
    """The values that selected samples have. Each field's default selects every sample."""

    events: frozenset[str] | None = None
    images: frozenset[str] | None = None
    context_values: tuple[tuple[int, frozenset[object]], ...] = ()
    """The index of a context field, and its selected values."""
    label_sets: tuple[tuple[str, frozenset[str]], ...] = ()
    """A sample label's key, and the encoded label sets in which it has a selected value."""
    no_idle: bool = False
    wall_clock_events: frozenset[str] = frozenset()
    """The recorded events that are reported as one, `wall-clock`. `events` has both names."""
    time_filter: OptionalTimeFilter = None

    @property
    def filters_contexts(self) -> bool:
        """Whether `match_contexts` can reject a context."""
        return bool(self.context_values or self.label_sets or self.no_idle)

    def list_context_fields(self) -> list[str]:
        """Return the fields of a context that `match_contexts` depends on."""
        fields = [CONTEXT_FIELDS[index] for index, _ in self.context_values]
        return fields + ["labels"] * bool(self.label_sets) + ["pid"] * self.no_idle

    @property
    def requires_blocks(self) -> bool:
        """Whether a filter is set that stored summaries cannot apply, as any new field is."""
        return any(
            getattr(self, name) != default
            for name, default in self._field_defaults.items()
            if name not in _SUMMARY_FILTERS
        )

    def get_reported_name(self, event_name: str) -> str:
        """Return the name under which the recorded event `event_name` is reported."""
        return WALL_CLOCK_EVENT.name if event_name in self.wall_clock_events else event_name

    def sum_event_totals(self, sessions: Sequence[Session]) -> dict[str, EventTotal]:
        """Return the total of each selected event of `sessions`, in the time range, by name."""
        totals: dict[str, EventTotal] = {}
        for session in sessions:
            time_filter = self.time_filter
            events = (
                time_filter.list_event_totals(session) if time_filter else session.metadata.events
            )
            for event in map(_limit_wait_variance, events):
                if total := totals.get(name := self.get_reported_name(event.name)):
                    totals[name] = total.add_counts(event)
                elif self.events is None or name in self.events:
                    totals[name] = event._replace(name=name)
        return dict(sorted(totals.items()))

    def match_contexts(self, session: Session, contexts: Sequence[Context]) -> list[bool]:
        """Return whether each of the `contexts` of `session` is selected."""
        mask = [not self.no_idle or context.pid != 0 for context in contexts]
        # A session without the sample label was selected, whole, by its session label.
        label_values = [
            (CONTEXT_FIELDS.index("labels"), label_sets)
            for key, label_sets in self.label_sets
            if key in session.metadata.sample_labels
        ]
        for field_index, values in (*self.context_values, *label_values):
            mask = [
                is_selected and context[field_index] in values
                for is_selected, context in zip(mask, contexts, strict=True)
            ]
        return mask

    def read_block(self, session: Session, segment: Segment, keeps_times: bool) -> Block:
        """Return the selected rows of `segment`, with their timeline if `keeps_times`."""
        needs_times = keeps_times or self.time_filter
        block = segment.read_block(session.metadata.time_axis if needs_times else None)
        if self.time_filter:
            is_selected = np.array(self.time_filter.assign_bins(session)) != OMITTED
            rows = block.rows.filter_intervals(is_selected)
            block = replace(block, rows=rows if keeps_times else replace(rows, timeline=None))
        return self._filter_block(session, block)

    def _filter_block(self, session: Session, block: Block) -> Block:
        """Return `block` with only the selected rows. Images are filtered later, by the scan."""

        def filter_rows(rows: SampleRows) -> SampleRows:
            mask = np.ones(len(rows), bool)
            if self.events is not None:
                event_mask = [event.name in self.events for event in block.events]
                mask &= np.array(event_mask, bool)[rows.event]
            if self.filters_contexts:
                mask &= np.array(self.match_contexts(session, block.contexts), bool)[rows.context]
            return rows if mask.all() else rows.filter_rows(mask)

        block = replace(block, rows=filter_rows(block.rows), arcs=filter_rows(block.arcs))
        return self._sum_wall_clock(session, block) if self.wall_clock_events else block

    def _sum_wall_clock(self, session: Session, block: Block) -> Block:
        events, event_ids = intern_items(
            event._replace(name=self.get_reported_name(event.name)) for event in block.events
        )
        # The event no longer tells which samples were running.
        has_states = get_default_label(session, _STATE_LABEL)
        contexts, context_ids = intern_items(
            map(_add_running_state, block.contexts) if has_states else block.contexts
        )
        rows = block.rows.renumber_ids(events=event_ids, contexts=context_ids)
        return replace(
            block,
            events=events,
            sum_squared_periods=np.bincount(event_ids, block.sum_squared_periods).tolist(),
            contexts=contexts,
            rows=rows.merge_duplicate_rows(),
        )


def _limit_wait_variance(event: EventTotal) -> EventTotal:
    """Return `event` with no more sampling error for waits than a clock of 1,000 Hz would have.

    A wait is measured, so treating one of a second as a single sample would hide any change.
    """
    if event.name != OFF_CPU_EVENT.name:
        return event
    limit = event.period * _MAX_WAIT_SAMPLE_PERIOD_NS
    return event._replace(sum_squared_periods=min(event.sum_squared_periods, limit))


def _add_running_state(context: Context) -> Context:
    labels = load_json(context.labels.encode()) if context.labels else {}
    if _STATE_LABEL in labels:
        return context
    return context._replace(labels=dump_json(labels | {_STATE_LABEL: _RUNNING}).decode())


def resolve_sample_filter(query: Query, sessions: Sequence[Session]) -> SampleFilter:
    """Match the patterns of `query` in `sessions`. Raise `NoMatchError` if one matches nothing."""
    selection = query.selection
    events, wall_clock_events = _match_events(selection, sessions)
    images = _match_images(selection, sessions)
    sample_keys = {key for session in sessions for key in session.metadata.sample_labels}
    labels = [(key, pattern) for key, pattern in selection.list_labels() if key in sample_keys]
    contexts: set[Context] = set()
    if labels or any(name in selection.tags for name in CONTEXT_FIELDS):
        for session in sessions:
            for segment in session.open_segments():
                contexts.update(segment.read_contexts())
    return SampleFilter(
        events,
        images,
        context_values=tuple(
            (index, _match_context_field(name, selection.tags[name], contexts))
            for index, name in enumerate(CONTEXT_FIELDS)
            if name in selection.tags
        ),
        label_sets=tuple(
            (key, _match_label_sets(key, pattern, sessions, contexts)) for key, pattern in labels
        ),
        no_idle=query.no_idle
        and any(session.metadata.counters.get("idle") for session in sessions),
        wall_clock_events=wall_clock_events,
        time_filter=query.time_range and TimeFilter(sessions, query.time_range),
    )


def read_image_names(sessions: Sequence[Session]) -> frozenset[str]:
    """Return the name of every image in a sample or a stack of `sessions`."""
    names = {name for session in sessions for name in session.read_totals().image}
    for session in sessions:
        if session.metadata.calls:  # An image that only has callers is not in the totals.
            names |= {image.name for segment in session.open_segments() for image in segment.images}
    return frozenset(names)


def _match_events(
    selection: Selection, sessions: Sequence[Session]
) -> tuple[frozenset[str] | None, frozenset[str]]:
    """Return the values of `SampleFilter.events` and `wall_clock_events`."""
    if not (patterns := selection.tags.get("event")):
        return None, frozenset()
    names = {event.name for session in sessions for event in session.metadata.events}
    parts = [part for pattern in patterns for part in pattern.split(",")]
    if WALL_CLOCK_EVENT.name not in parts:  # A glob does not match it: its parts would count twice.
        return frozenset(match_patterns("event", patterns, names, is_event_alias)), frozenset()
    events = match_patterns("event", patterns, names | {WALL_CLOCK_EVENT.name}, is_event_alias)
    wall_clock_events = select_wall_clock_events(sessions, events)
    return wall_clock_events | events, wall_clock_events


def _match_images(selection: Selection, sessions: Sequence[Session]) -> frozenset[str] | None:
    tags = selection.tags
    if "image" not in tags and "image-exclude" not in tags:
        return None
    names = read_image_names(sessions)
    for pattern in selection.bare_images:
        if not match_patterns("", [pattern], names, is_image_alias, required=False):
            candidates = [*names, *selection.store.list_names()]
            raise NoMatchError.from_candidates("file, session or image", pattern, candidates)
    included = (
        match_patterns("image", tags["image"], names, is_image_alias) if "image" in tags else names
    )
    excluded = match_patterns(
        "image", tags.get("image-exclude", ()), names, is_image_alias, required=False
    )
    return frozenset(included - excluded)


def _match_context_field(
    name: str, patterns: Sequence[str], contexts: set[Context]
) -> frozenset[object]:
    values = {getattr(context, name) for context in contexts} - {"", NO_ID}
    if not values and name in RECORD_COMMAND_BY_FIELD:
        raise NoMatchError(f"no {name} was recorded. Use `{RECORD_COMMAND_BY_FIELD[name]}`.")
    value_by_text = {str(value): value for value in values}
    return frozenset(value_by_text[text] for text in match_patterns(name, patterns, value_by_text))


def _match_label_sets(
    key: str, pattern: str, sessions: Sequence[Session], contexts: set[Context]
) -> frozenset[str]:
    label_sets = {context.labels for context in contexts}
    default = max(get_default_label(session, key) for session in sessions) or None
    values = {text: parse_sample_labels(text).get(key, default) for text in label_sets}
    # `pattern` may match only a session label, which is no error.
    session_values = [
        session.metadata.labels.get(key)
        for session in sessions
        if key not in session.metadata.sample_labels
    ]
    candidates = {value for value in (*values.values(), *session_values) if value is not None}
    selected = match_patterns(f"value of label {key}", [pattern], candidates)
    return frozenset(text for text, value in values.items() if value in selected)
