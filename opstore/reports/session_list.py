"""Tables about sessions rather than samples: `ls` and `info`."""

lazy from collections.abc import Sequence

from opstore.model.frame import UNKNOWN
from opstore.model.image import Image
from opstore.model.metadata import SessionMetadata
from opstore.reports.diagnostics import sum_counter
from opstore.store.time_range import get_start_time
from opstore.table import Table
from opstore.units import format_cost, format_count, format_interval, format_size, format_time
lazy from opstore.store.session import Session

_RUN_FIELDS = ("elapsed", "user", "system", "exit_status")
_COUNTERS = (
    "lost",
    "throttled",
    "idle",
    "idle_left_out",
    "unmapped",
    "unnamed",
    "cut",
    "broken",
    "unknown_records",
    "unpaired_switches",
)


def _format_labels(metadata: SessionMetadata) -> str:
    return " ".join([f"{key}={value}" for key, value in metadata.labels.items()])


def report_sessions(sessions: Sequence[Session]) -> Table:
    """Return a row for each session, oldest first."""
    names = (
        "name",
        "state",
        "samples",
        "size",
        "started",
        "duration",
        "program",
        "host",
        "events",
        "labels",
    )
    return Table.from_rows(
        names,
        [
            (
                session.name,
                session.state,
                sum([event.samples for event in metadata.events]),
                session.size,
                format_time(get_start_time(session)),
                metadata.duration,
                metadata.program,
                metadata.host,
                " ".join([event.name for event in metadata.events]),
                _format_labels(metadata),
            )
            for session in sorted(sessions, key=get_start_time)
            if (metadata := session.metadata)
        ],
    )


def report_session_info(session: Session) -> Table:
    """Return the metadata of `session` as `field` and `value` rows."""
    metadata = session.metadata
    rows: list[tuple[str, object]] = [
        ("name", session.name),
        ("state", session.state),
        ("path", session.path),
        ("size", format_size(session.size)),
        ("id", metadata.id),
        *(
            (field, getattr(metadata, field))
            for field in ("program", "host", "kernel", "arch", "cpu")
        ),
        ("started", format_time(metadata.started)),
        ("ended", format_time(metadata.ended)),
        ("duration", metadata.duration),
        *(zip(_RUN_FIELDS, metadata.run, strict=True) if metadata.run else ()),
        ("labels", _format_labels(metadata)),
        ("samples", sum(event.samples for event in metadata.events)),
        *(
            (
                "event",
                f"{e.name}: {format_count(e.samples, 'sample')}, {format_cost(e.period, e.unit)}",
            )
            for e in metadata.events
        ),
        ("calls", metadata.calls or "none"),
        (
            "time_resolution",
            format_interval(axis.resolution) if (axis := metadata.time_axis) else "none",
        ),
        *((counter, sum_counter([session], counter)) for counter in _COUNTERS),
        ("incomplete", metadata.incomplete),
    ]
    return Table.from_rows(("field", "value"), rows)


def report_session_images(session: Session) -> Table:
    """Return each image's sample count and symbol source, or its symbolization error."""
    images: dict[tuple[str, str], Image] = {}
    for segment in session.open_segments():
        for image in segment.images:
            key = (image.name, image.build)
            if key not in images or image.source.origin:
                images[key] = image
    samples = dict.fromkeys(images, 0)
    totals = session.read_totals()
    for name, build, count in zip(totals.image, totals.build, totals.samples, strict=True):
        samples[name, build] = samples.get((name, build), 0) + count
    fields = ("build_id", "names_from", "problem")
    rows = [
        (samples[key], key[0], image.build_id, image.source.origin, image.source.error, key[1])
        for key, image in sorted(images.items(), key=lambda item: -samples[item[0]])
        # Broken stacks end in unmapped addresses, which no remedy would name.
        if samples[key] or key[0] != UNKNOWN
    ]
    return Table.from_rows(("samples", "image", *fields, "build"), rows)
