"""Checking every checksum of a session, and that its totals equal the counts beneath them."""

import numpy as np

from opstore.encoding.columns import Part
from opstore.encoding.segment import SUMMARY_KEYS, Segment
from opstore.encoding.time_summary import TIME_SUMMARY_PARTS
from opstore.encoding.top_symbols import decode_top_symbols, encode_top_symbols
from opstore.errors import CorruptDataError, translate_decode_errors
from opstore.model.time_axis import NO_INTERVAL
from opstore.profile.block import MAX_COUNT, SAMPLE_COUNT_COLUMNS
from opstore.profile.summaries import Summary, bin_intervals, merge_duplicate_rows, summarize_block
from opstore.store.session import Session
from opstore.table import aggregate_rows, take_values
lazy from opstore.table import Columns


def check_session(session: Session) -> None:
    """Raise `CorruptDataError` unless all checksums, summaries and totals of `session` are valid."""
    segment_totals = [_check_segment(segment) for segment in session.open_segments()]
    events = session.metadata.events
    event_totals: Columns = {
        "event": [event.name for event in events],
        **{name: [getattr(event, name) for event in events] for name in SAMPLE_COUNT_COLUMNS},
    }
    for keys, header_totals in (
        (("event", "image", "build"), session.read_totals()._asdict()),
        (("event",), event_totals),
    ):
        if _sum_totals([header_totals], keys) != _sum_totals(segment_totals, keys):
            raise CorruptDataError(
                session.path, f"its totals differ from its counts, by {', '.join(keys)}"
            )


def _check_segment(segment: Segment) -> Columns:
    """Check the parts and summaries of `segment`. Return its counts by event, image and build."""
    for name in segment.parts:
        segment.read(name)
    time_axis = segment.read_time_axis()
    block = segment.read_block(time_axis)
    all_images = [True] * len(segment.images)
    for kind, keys in SUMMARY_KEYS.items():
        stored = segment.read_summary(kind, all_images)
        if stored and not _is_equal_summary(
            stored, summarize_block(block, kind, "context" in keys)
        ):
            raise CorruptDataError(segment.path, f"its summary of {kind} differs from its counts")
    bins = [*range(time_axis.interval_count), NO_INTERVAL] if time_axis else []
    for kind in TIME_SUMMARY_PARTS if bins else ():
        stored = segment.read_time_summary(kind, bins)
        computed = bin_intervals(summarize_block(block, kind, kind == "images", True), bins)
        if stored and not _is_equal_summary(stored, computed):
            raise CorruptDataError(
                segment.path, f"its summary of {kind} by time differs from its counts"
            )
    if "top_symbols" in segment.parts:
        expected_part = Part(encode_top_symbols(block, summarize_block(block, "symbols")))
        sizes = len(block.events), len(block.images)
        with translate_decode_errors(segment.path):
            stored_top = decode_top_symbols(segment.read_part("top_symbols"), *sizes)
        if stored_top != decode_top_symbols(expected_part, *sizes):
            raise CorruptDataError(segment.path, "its top symbols differ from its counts")
    if (by_image := segment.read_summary("images", all_images)) is None:
        raise CorruptDataError(segment.path, "part `images` is missing")
    images = take_values(block.images, by_image["image"])
    return by_image | {
        "event": [block.events[index].name for index in by_image["event"]],
        "image": [image.name for image in images],
        "build": [image.build for image in images],
    }


def _is_equal_summary(stored: Columns, computed: Summary) -> bool:
    if any(max(column, default=0) > MAX_COUNT for column in stored.values()):
        return False
    expected = merge_duplicate_rows(computed)
    actual = merge_duplicate_rows({name: np.array(stored[name], np.int64) for name in computed})
    return all(np.array_equal(expected[name], actual[name]) for name in computed)


def _sum_totals(parts: list[Columns], keys: tuple[str, ...]) -> set[tuple[object, ...]]:
    """Return the rows of `parts` summed by `keys`, without those whose counts are zero."""
    names = (*keys, *SAMPLE_COUNT_COLUMNS)
    empty: Columns = {name: [] for name in names}
    sums = aggregate_rows([{name: part[name] for name in names} for part in (empty, *parts)])
    rows = zip(*(sums[name] for name in names), strict=True)
    return {row for row in rows if any(row[len(keys) :])}
