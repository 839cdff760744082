"""Model records to and from the JSON objects of docs/format.md."""

lazy from typing import Any

from opstore.encoding.schema import COUNT, SQUARES, check_lengths, check_value_range, validate_json
from opstore.model.metadata import Event, EventTotal, ImageTotals, RunTotals, SessionMetadata
from opstore.model.time_axis import MAX_INTERVALS, TimeAxis
lazy from opstore.model.image import Image, JitdumpReference, Mapping, SymbolSource

WORD = range(1 << 64)
_CLOCK_TIME = range(-(1 << 63), 1 << 63)
_IMAGE_SCHEMA = {
    **dict.fromkeys(("name", "kind", "key", "build"), str),
    **dict.fromkeys(("build_id?", "text_symbol?", "path?", "binary?"), str),
    **dict.fromkeys(("names_from?", "problem?"), str),
    **dict.fromkeys(("started_at?", "uid?"), int),
    "ancestors?": [(int, int)],
    **dict.fromkeys(("mapped_at?", "mtime?", "built_at?", "pid?", "text_size?"), int),
    "clock_time?": int,
    "recorded_path?": str,
    "member_offset?": WORD,
    "extent?": (WORD, WORD),
    "window?": (_CLOCK_TIME, _CLOCK_TIME),
    "jitdumps?": [(str, str, WORD, _CLOCK_TIME, _CLOCK_TIME)],
    **dict.fromkeys(("predates_recording?", "is_32_bit?"), bool),
    "segments?": [(WORD, WORD, WORD)],
    "inode?": (int, int),
    "debug?": {str: str},
    "sources?": {str: (str, bool)},
}
_SOURCE_KEYS = ("names_from", "problem", "binary", "built_at", "debug", "sources")
"""The stored key of each field of `SymbolSource`."""
_SECONDS = slice(-6e10, 6e10)
_METADATA_SCHEMA = {
    **dict.fromkeys(("id", "host", "kernel", "arch", "cpu", "program", "incomplete", "calls"), str),
    "labels": {str: str},
    "started": _SECONDS,
    "ended": _SECONDS,
    "duration": slice(0, 1e20),
    "events": [{"name": str, "unit": str, "samples": COUNT, "period": COUNT, "squares": SQUARES}],
    "counters": {str: COUNT},
    "sample_labels": [str],
    "inputs": {str: int},
    "recorder?": str,
    "partly_dated?": bool,
    "files_kept?": bool,
    "time_axis?": dict,
    "run?": dict.fromkeys(("elapsed", "user", "system"), slice(0, 1e10)) | {"status": range(256)},
}
_TIME_AXIS_SCHEMA = {
    **dict.fromkeys(("length", "start", "clock_start"), range(1 << 63)),
    "resolution": range(1, 1 << 63),
    "max_intervals": range(1, MAX_INTERVALS + 1),
    "series": str,
}
_EVENT_TOTAL_KEYS = ("name", "unit", "samples", "period", "squares")
_TOTALS_SCHEMA = {
    **dict.fromkeys(("event", "image", "build"), [str]),  # noqa: RUF024
    **dict.fromkeys(("samples", "period"), [COUNT]),  # noqa: RUF024
}


def encode_image(image: Image) -> dict[str, Any]:
    """Return the catalog entry of `image`, without the fields that have their default values."""
    entry: dict[str, Any] = {key: getattr(image, key) for key in ("name", "kind", "key", "build")}
    optional = (
        (("build_id", "segments"), (image.build_id, image.segments), ("", ())),
        (Mapping._fields, image.mapping, Mapping()),
        (_SOURCE_KEYS, image.source, SymbolSource()),
    )
    for keys, values, defaults in optional:
        fields = zip(keys, values, defaults, strict=True)
        entry |= {key: value for key, value, default in fields if value != default}
    return entry


def decode_images(entries: object) -> list[Image]:
    """Return the images of a catalog, without their `records`. Raises `FormatError`."""
    return [_decode_image(entry) for entry in validate_json(entries, [_IMAGE_SCHEMA], "images")]


def _decode_image(entry: dict[str, Any]) -> Image:
    mapping = {key: entry[key] for key in Mapping._fields if key in entry}
    mapping |= {key: tuple(mapping[key]) for key in ("inode", "extent") if key in mapping}
    if "window" in mapping:
        mapping["window"] = tuple(mapping["window"])
    if "jitdumps" in mapping:
        mapping["jitdumps"] = tuple(map(JitdumpReference._make, mapping["jitdumps"]))
    if entry["kind"] == "anon":
        # Release 1.0 stored this only as the process's start time, at the end of the key.
        mapping.setdefault("predates_recording", entry["key"].endswith(" 0"))
        mapping["ancestors"] = tuple(map(tuple, entry.get("ancestors", ())))
    source = SymbolSource(
        entry.get("names_from", ""),
        entry.get("problem", ""),
        entry.get("binary", ""),
        entry.get("built_at", 0),
        frozendict(entry.get("debug", ())),
        frozendict({path: tuple(blob) for path, blob in entry.get("sources", {}).items()}),
    )
    return Image(
        entry["name"],
        entry["kind"],
        entry["key"],
        entry["build"],
        entry.get("build_id", ""),
        tuple(map(tuple, entry.get("segments", ()))),
        Mapping(**mapping),
        source,
    )


def decode_events(entries: object) -> list[Event]:
    """Return the events of a catalog. Raises `FormatError`."""
    events = validate_json(entries, [{"name": str, "unit": str}], "events")
    return [Event(event["name"], event["unit"]) for event in events]


def encode_event_total(event: EventTotal) -> dict[str, Any]:
    """Return an entry of the `events` in a header's description."""
    return dict(zip(_EVENT_TOTAL_KEYS, event, strict=True))


def encode_metadata(metadata: SessionMetadata) -> dict[str, Any]:
    """Return the description in a header. Optional keys are left out unless they are set."""
    description = metadata._asdict()
    description["events"] = list(map(encode_event_total, metadata.events))
    description["time_axis"] = metadata.time_axis and metadata.time_axis._asdict()
    description["run"] = metadata.run and metadata.run._asdict()
    return {key: value for key, value in description.items() if value or key in _METADATA_SCHEMA}


def decode_metadata(description: Any) -> SessionMetadata:
    """Return the metadata in a header's description. Raises `FormatError`."""
    validate_json(description, _METADATA_SCHEMA, "description")
    fields = {key: description[key] for key in SessionMetadata._fields if key in description}
    for key in ("labels", "counters", "inputs"):
        fields[key] = frozendict(fields[key])
    fields["sample_labels"] = tuple(fields["sample_labels"])
    fields["events"] = tuple(
        [EventTotal(*[event[key] for key in _EVENT_TOTAL_KEYS]) for event in fields["events"]]
    )
    if "run" in fields:
        fields["run"] = RunTotals(*[fields["run"][key] for key in RunTotals._fields])
    if "time_axis" in fields:
        fields["time_axis"] = decode_time_axis(fields["time_axis"])
    return SessionMetadata(**fields)


def decode_time_axis(description: Any) -> TimeAxis:
    """Return the time axis of a session or a segment. Raises `FormatError`."""
    validate_json(description, _TIME_AXIS_SCHEMA, "time_axis")
    axis = TimeAxis(*[description[key] for key in TimeAxis._fields])
    check_value_range("time_axis", 0, axis.interval_count, axis.max_intervals + 1)
    return axis


def decode_totals(columns: Any) -> ImageTotals:
    """Return the totals in a header. Raises `FormatError`."""
    validate_json(columns, _TOTALS_SCHEMA, "totals")
    totals = ImageTotals(*[columns[name] for name in ImageTotals._fields])
    check_lengths(totals._asdict())
    return totals
