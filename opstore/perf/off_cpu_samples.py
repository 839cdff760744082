"""Decodes the `offcpu-time` event, which the BPF program of `perf record --off-cpu` writes.

On exit, perf writes a total for each thread and stack, with a placeholder timestamp. Newer versions
also write each wait over a threshold when it ends, and leave it out of the totals. Such a sample's
own fields describe the task being switched out, so these versions put the data of both kinds in the
raw field: the thread ids, the duration, the callchain and the cgroup id.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from opstore.errors import FormatError
from opstore.perf import abi
from opstore.perf.attr_table import EventAttrTable
from opstore.perf.framing import Records
from opstore.perf.samples import Samples
from opstore.profile.arrays import compute_run_starts, expand_ranges

END_OF_TIME = 2**63 - 1
"""The `time` of a total, which orders it after every other record."""
_MIN_TOTAL_TIMESTAMP = 0xFFFFFFFF << 32
_MAX_STACK = 32
_FIXED_PAYLOAD_WORDS = 4


def decode_off_cpu_samples(
    batches: Iterable[Samples], attr_table: EventAttrTable
) -> Iterator[Samples]:
    """Yield `batches`, with each off-CPU batch split into timed waits and untimed totals."""
    for samples in batches:
        if int(samples.event[0]) not in attr_table.off_cpu_events:
            yield samples
            continue
        is_total = samples.time.view(np.uint64) >= _MIN_TOTAL_TIMESTAMP
        is_total |= not attr_table.has_times
        samples = replace(
            samples if samples.raw_at is None else _decode_payloads(samples),
            attr=replace(samples.attr, max_stack=_MAX_STACK),
            mode=np.full(len(samples), abi.MODE_USER, np.int8),
            cpu=None,
        )
        if len(waits := samples.filter_rows(~is_total)):
            if len(invalid_rows := np.flatnonzero(waits.period > waits.time)):
                row = invalid_rows[0]
                raise FormatError(
                    f"an off-CPU sample has duration {waits.period[row]}, "
                    f"which is inconsistent with its end time {int(waits.time[row]) % 2**64}"
                )
            yield replace(waits, time=waits.time - waits.period, duration=waits.period)
        if len(totals := samples.filter_rows(is_total)):
            yield replace(totals, time=np.full(len(totals), END_OF_TIME), is_untimed=True)


def _decode_payloads(samples: Samples) -> Samples:
    """Return `samples` with the fields of their raw data, which is copied to aligned words."""
    records, positions = samples.records, samples.raw_at
    assert positions is not None
    word_counts = records.read_u32_pairs(positions)[0].astype(np.int64) // 8
    if (min_word_count := int(word_counts.min())) < _FIXED_PAYLOAD_WORDS:
        raise FormatError(
            f"an off-CPU sample has {8 * min_word_count} bytes of raw data, "
            f"and needs at least {8 * _FIXED_PAYLOAD_WORDS}"
        )
    unaligned_words = np.frombuffer(records.data[4:-4], records.words.dtype)
    data = unaligned_words[expand_ranges(positions, word_counts)].view(np.uint8).data
    payloads = Records(data, records.order, np.zeros(0, np.int64))
    starts = compute_run_starts(word_counts)
    period, chain_lengths = (payloads.words[starts + index].astype(np.uint64) for index in (1, 2))
    is_invalid = chain_lengths > (word_counts - _FIXED_PAYLOAD_WORDS).astype(np.uint64)
    if len(invalid_rows := np.flatnonzero(is_invalid | (period >= 2**63))):
        row = invalid_rows[0]
        raise FormatError(
            f"an off-CPU sample has invalid raw data: duration {period[row]} and a callchain of "
            f"{chain_lengths[row]} entries in {8 * word_counts[row]} bytes"
        )
    # A callchain starts with a context marker, and has no frames if BPF could not read the stack.
    leaf_addresses = payloads.words.take(starts + 4, mode="clip")
    cgroup = payloads.words[starts + 3 + chain_lengths.astype(np.int64)].astype(np.uint64)
    pid, tid = payloads.read_u32_pairs(starts)
    return Samples(
        payloads,
        samples.attr,
        samples.event,
        samples.time,
        np.where(chain_lengths > 1, leaf_addresses, 0).astype(np.uint64),
        samples.mode,
        pid,
        tid,
        period.view(np.int64),
        cgroup=cgroup if cgroup.any() else None,
        callchain_at=starts + 2,
    )
