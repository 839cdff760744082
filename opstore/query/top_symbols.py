"""Answering `--top N` from a segment's stored first rows, without reading all of its symbols."""

from opstore.encoding.top_symbols import TOP_SYMBOL_COUNT, Remainder, decode_top_symbols
from opstore.errors import translate_decode_errors
from opstore.query.sample_filter import SampleFilter
from opstore.table import filter_rows, take_values
lazy from opstore.query.profile import Profile
lazy from opstore.table import Columns


def query_top_symbols(
    profile: Profile, top: int | None, threshold: float
) -> tuple[Columns, dict[str, Remainder]] | None:
    """Return rows that include all within the limits, and by event the remainder; or None.

    The rows of several segments would have to be summed first, so only one segment qualifies.
    """
    is_limited = (top is not None and top <= TOP_SYMBOL_COUNT) or threshold * TOP_SYMBOL_COUNT > 100
    is_filtered = profile.sample_filter._replace(events=None) != SampleFilter()
    stack_filter, [session, *other_sessions] = profile.stack_filter, profile.sessions
    if (
        not is_limited
        or is_filtered
        or stack_filter.is_active
        or stack_filter.inline
        or other_sessions
    ):
        return None
    if len(index := session.read_index()) != 1 or "top_symbols" not in index[0]["parts"]:
        return None
    [segment] = session.open_segments()
    names, builds = [i.name for i in segment.images], [i.build for i in segment.images]
    if len(set(zip(names, builds, strict=True))) < len(names):
        return None
    events = [event.name for event in segment.events]
    with translate_decode_errors(segment.path):
        stored, remainders = decode_top_symbols(
            segment.read_part("top_symbols"), len(events), len(names)
        )
    rows: Columns = {
        "event": take_values(events, stored["event"]),
        "symbol": stored["name"],
        "symbol_address": stored["address"],
        "image": take_values(names, stored["image"]),
        "build": take_values(builds, stored["image"]),
        **{name: stored[name] for name in ("samples", "period")},
    }
    if (selected_events := profile.sample_filter.events) is not None:
        rows = filter_rows(rows, [name in selected_events for name in rows["event"]])
    return rows, dict(zip(events, remainders, strict=True))
