"""The metadata and encoded segments of a session that is about to be written."""

from collections import Counter
from dataclasses import dataclass, field
lazy from collections.abc import Iterable, Sequence

from opstore.errors import OpstoreError
from opstore.model.metadata import EventTotal, ImageTotals, RunTotals, SessionMetadata
from opstore.model.time_axis import merge_time_axes
from opstore.table import aggregate_rows
lazy from opstore.encoding.encode import EncodedSegment

_DERIVED_COUNTERS = ("idle", "unmapped", "unnamed", "unnamed_runtime", "cut", "broken")


def strip_counts(metadata: SessionMetadata) -> SessionMetadata:
    """Return `metadata` without the counts that are derived from segments."""
    counters = {
        key: count for key, count in metadata.counters.items() if key not in _DERIVED_COUNTERS
    }
    return metadata._replace(events=(), counters=frozendict(counters), sample_labels=())


def merge_metadata(metadata_list: Sequence[SessionMetadata]) -> SessionMetadata:
    """Return the metadata of a sum of sessions, with the first id and the common labels."""

    def merge_field(name: str) -> str:
        values = sorted({getattr(metadata, name) for metadata in metadata_list} - {""})
        return "(several)" if len(values) > 1 else "".join(values)

    calls = {metadata.calls for metadata in metadata_list}
    if {"arcs", "stacks"} <= calls:
        raise OpstoreError("cannot add OProfile's call arcs to whole stacks")
    counters: Counter[str] = Counter()
    inputs: Counter[str] = Counter()
    for metadata in metadata_list:
        counters.update(metadata.counters)
        inputs.update(metadata.inputs)
    ended = max(metadata.ended for metadata in metadata_list)
    # Metadata with no inputs holds only the counts of a segment.
    parts = [metadata for metadata in metadata_list if metadata.inputs]
    return SessionMetadata(
        id=metadata_list[0].id,
        labels=frozendict(
            (key, value)
            for key, value in metadata_list[0].labels.items()
            if all(metadata.labels.get(key) == value for metadata in metadata_list)
        ),
        host=merge_field("host"),
        kernel=merge_field("kernel"),
        arch=merge_field("arch"),
        cpu=merge_field("cpu"),
        program=merge_field("program"),
        default_event=merge_field("default_event"),
        started=min(
            (metadata.started for metadata in metadata_list if metadata.started), default=0
        ),
        ended=ended,
        duration=round(sum(metadata.duration for metadata in metadata_list), 6),
        incomplete=max(metadata.incomplete for metadata in metadata_list),
        calls=max(calls),
        events=_merge_event_totals(
            [event for metadata in metadata_list for event in metadata.events]
        ),
        counters=frozendict((key, count) for key, count in sorted(counters.items()) if count),
        sample_labels=tuple(
            sorted({key for metadata in metadata_list for key in metadata.sample_labels})
        ),
        inputs=frozendict(sorted(inputs.items())),
        time_axis=merge_time_axes(metadata.time_axis for metadata in metadata_list),
        run=_sum_run_totals([part.run for part in parts]),
        partly_dated=bool(ended) and any(not part.ended or part.partly_dated for part in parts),
        files_kept=bool(parts) and all(part.files_kept for part in parts),
    )


def _sum_run_totals(optional_runs: list[RunTotals | None]) -> RunTotals | None:
    """Return the sum of the runs, if all have totals and ended alike."""
    runs = [run for run in optional_runs if run]
    if len(runs) < len(optional_runs) or len({run.status for run in runs}) != 1:
        return None
    elapsed, user, system, _ = (round(sum(values), 6) for values in zip(*runs, strict=True))
    return RunTotals(elapsed, user, system, runs[0].status)


def _merge_event_totals(events: list[EventTotal]) -> tuple[EventTotal, ...]:
    totals: dict[str, EventTotal] = {}
    for event in events:
        total = totals.get(event.name) or EventTotal(event.name, event.unit)
        if total.unit != event.unit:
            raise OpstoreError(
                f"event {event.name} is counted in both {total.unit} and {event.unit}"
            )
        totals[event.name] = total.add_counts(event)
    return tuple(totals[name] for name in sorted(totals))


def merge_totals(parts: Iterable[ImageTotals]) -> ImageTotals:
    """Return the sum of `parts`, with rows in order of first appearance."""
    return ImageTotals(**aggregate_rows([part._asdict() for part in (ImageTotals(), *parts)]))


@dataclass
class SessionData:
    """Base metadata and encoded segments."""

    base_metadata: SessionMetadata
    """The metadata without the counts that are derived from `segments`."""
    segments: list[EncodedSegment] = field(default_factory=list)

    def build_metadata(self) -> SessionMetadata:
        """Return `base_metadata` plus the counts of all segments."""
        segment_metadata = [
            SessionMetadata(
                "",
                self.base_metadata.labels,
                events=tuple(segment.events),
                counters=frozendict(segment.counters),
                sample_labels=tuple(segment.sample_labels),
                time_axis=segment.time_axis,
            )
            for segment in self.segments
        ]
        return merge_metadata([self.base_metadata, *segment_metadata])

    def sum_totals(self) -> ImageTotals:
        """Return the image totals of all segments."""
        return merge_totals(segment.totals for segment in self.segments)

    def add_to_header(
        self, metadata: SessionMetadata, totals: ImageTotals
    ) -> tuple[SessionMetadata, ImageTotals]:
        """Return the `metadata` and `totals` of a session after this data is appended to it."""
        added = self.build_metadata()
        return (
            merge_metadata([metadata, added])._replace(labels=metadata.labels | added.labels),
            merge_totals([totals, self.sum_totals()]),
        )

    def count_samples(self) -> int:
        """Return the number of samples, over all events."""
        return sum(event.samples for segment in self.segments for event in segment.events)

    def find_top_command(self) -> str:
        """Return the command with the highest sample count in any one segment."""
        return max(segment.top_command for segment in self.segments)[1]
