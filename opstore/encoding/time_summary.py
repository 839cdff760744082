"""Reading the summaries by interval, without numpy and only for the selected intervals."""

from itertools import accumulate
lazy from collections.abc import Sequence

from opstore.encoding.schema import check_lengths, check_row_count, check_value_range
lazy from opstore.encoding.columns import Part
lazy from opstore.table import Columns

TIME_SUMMARY_PARTS = frozendict(images="time_images", symbols="time_symbols")
OMITTED = -2
"""The bin of an interval that is not selected."""


def decode_time_summary(part: Part, bin_by_interval: Sequence[int]) -> Columns:
    """Return the counts by `bin`, `event` and `key`.

    The last element of `bin_by_interval` is the bin of the counts that have no time.
    """
    groups = {name: part.decode_numbers(name) for name in ("event", "interval", "rows")}
    step_column = "rank_step" if "rank_step" in part else "key_step"
    rows = {name: part.decode_numbers(name) for name in (step_column, "samples", "period_rest")}
    period_steps = part.decode_numbers("period_step")
    check_lengths(groups)
    check_lengths(rows)
    check_row_count("samples", len(rows["samples"]), sum(groups["rows"]))
    for name, limit in (("event", len(period_steps)), ("interval", len(bin_by_interval))):
        check_value_range(name, 0, max(groups[name], default=-1), limit)

    sums: dict[tuple[int, int], tuple[dict[int, int], dict[int, int]]] = {}
    end = 0
    for event, interval, row_count in zip(*groups.values(), strict=True):
        start, end = end, end + row_count
        if (bin_index := bin_by_interval[interval - 1]) == OMITTED:
            continue
        sample_sums, correction_sums = sums.setdefault((bin_index, event), ({}, {}))
        keys = list(accumulate(rows[step_column][start:end]))
        for key, samples in zip(keys, rows["samples"][start:end], strict=True):
            sample_sums[key] = sample_sums.get(key, 0) + samples
        if any(corrections := rows["period_rest"][start:end]):
            for key, zigzag in zip(keys, corrections, strict=True):
                correction_sums[key] = correction_sums.get(key, 0) + (zigzag >> 1 ^ -(zigzag & 1))

    summary: dict[str, list[int]] = {
        name: [] for name in ("bin", "event", "key", "samples", "period")
    }
    for (bin_index, event), (sample_sums, correction_sums) in sums.items():
        summary["bin"] += [bin_index] * len(sample_sums)
        summary["event"] += [event] * len(sample_sums)
        summary["key"] += sample_sums
        summary["samples"] += sample_sums.values()
        summary["period"] += [
            samples * period_steps[event] + correction_sums.get(key, 0)
            for key, samples in sample_sums.items()
        ]
    check_value_range("period", min(summary["period"], default=0), 0, 1 << 63)
    if step_column == "rank_step":
        summary["key"] = _convert_ranks_to_keys(
            summary["key"], part.decode_numbers("ranked_key_step")
        )
    return {**summary}


def _convert_ranks_to_keys(ranks: list[int], ranked_key_steps: Sequence[int]) -> list[int]:
    key_count = len(ranked_key_steps)
    check_value_range("rank_step", 0, max(ranks, default=-1), key_count, "ranked keys")
    ranked_keys = [total % key_count for total in accumulate(ranked_key_steps)]
    return list(map(ranked_keys.__getitem__, ranks))
