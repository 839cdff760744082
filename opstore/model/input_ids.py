"""Input ids: which samples of which recording a session holds.

An id is `RECORDING:FIRST:LAST:CHECKSUM` where the samples had timestamps, with the times of the
first and last one that were taken. Otherwise it is opaque, and overlaps only itself.
"""

lazy from collections.abc import Iterable


def format_input_id(recording: str, first_time: int, last_time: int, checksum: str) -> str:
    """Return the id of the samples of `recording` from `first_time` to `last_time`, inclusive."""
    return f"{recording}:{first_time:016x}:{last_time:016x}:{checksum}"


def find_overlapping_inputs(input_ids: Iterable[str]) -> tuple[str, str] | None:
    """Return two of `input_ids` that share samples, if any do."""
    previous_id, previous_fields = None, [""] * 4
    # Times have a fixed width, so each recording's ranges sort by their start.
    for input_id in sorted(input_ids):
        if input_id == previous_id:
            return input_id, input_id
        fields = [*input_id.split(":"), "", ""]
        # Equal ranges with different checksums are different recordings.
        is_other_range = fields[0] == previous_fields[0] and fields[1:3] != previous_fields[1:3]
        if previous_id and is_other_range and fields[1] <= previous_fields[2]:
            return previous_id, input_id
        previous_id, previous_fields = input_id, fields
    return None
