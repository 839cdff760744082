"""Round trips of timelines in their unsorted and sorted forms, and errors for invalid input."""

import numpy as np
import pytest

from opstore.encoding.columns import Part, encode_part
from opstore.encoding.time_codec import decode_timeline, encode_timeline
from opstore.encoding.time_summary import decode_time_summary
from opstore.errors import FormatError
from opstore.model.time_axis import NO_INTERVAL, TimeAxis
from opstore.profile.block import SampleRows
from opstore.profile.timeline import Timeline

CONTEXT_COUNT = 40
AXIS = TimeAxis(resolution=1, length=300)


def build_rows_and_timeline(row_count):
    """Context N lasts N + 1 intervals. Some entries have no time, and some no samples."""
    rng = np.random.default_rng(row_count)
    context = rng.integers(CONTEXT_COUNT, size=row_count, dtype=np.int32)
    is_present = rng.random((row_count, CONTEXT_COUNT)) < rng.random((row_count, 1)) ** 4
    is_present &= np.arange(CONTEXT_COUNT) <= context[:, None]
    is_present[np.arange(row_count), context] |= ~is_present.any(axis=1)
    row, offset = is_present.nonzero()
    interval = NO_INTERVAL + 6 * context[row] + offset
    samples = rng.choice([0, 1, 1, 1, 2, 256], len(row))
    period = 1000 * samples + rng.integers(2, size=len(row))
    zeros = np.zeros(row_count, np.int32)
    rows = SampleRows(
        event=zeros,
        node=np.arange(row_count, dtype=np.int32),
        context=context,
        is_truncated=zeros,
        samples=np.bincount(row, samples).astype(np.int64),
        period=np.bincount(row, period).astype(np.int64),
        timeline=None,
    )
    return rows, Timeline(AXIS, row, interval, samples, period)


@pytest.mark.parametrize(("row_count", "column"), [(50, "entries"), (3000, "sorted_entries")])
def test_timeline_round_trips(row_count, column):
    rows, expected = build_rows_and_timeline(row_count)
    part = Part(encode_timeline(rows, expected, CONTEXT_COUNT))
    assert column in part
    actual = decode_timeline(part, AXIS, rows, CONTEXT_COUNT)
    for name in ("row", "interval", "samples", "period"):
        assert getattr(actual, name).tolist() == getattr(expected, name).tolist(), name


def test_context_span_past_its_limit_is_refused():
    rows, _ = build_rows_and_timeline(50)
    part = Part(encode_part({"context_span": [16] * CONTEXT_COUNT}))
    with pytest.raises(FormatError, match="`context_span` has value 16, outside the range 0 to 15"):
        decode_timeline(part, AXIS, rows, CONTEXT_COUNT)


@pytest.mark.parametrize("ranked_key_steps", [[], [1, 1]])
def test_rank_without_a_key_is_refused(ranked_key_steps):
    columns = {name: [1] for name in ("interval", "rows", "samples", "period_step")}
    columns |= {"event": [0], "period_rest": [0], "rank_step": [2]}
    part = Part(encode_part(columns | {"ranked_key_step": ranked_key_steps}))
    with pytest.raises(FormatError, match="`rank_step` has id 2"):
        decode_time_summary(part, [0, NO_INTERVAL])
