"""Retains the samples of context switches until their waits end."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opstore.perf.framing import Records
from opstore.perf.samples import POSITION_COLUMNS, Samples
from opstore.perf.transitions import STACK, Transitions, build_transitions
from opstore.profile.arrays import Ints, Mask, compute_run_starts

_MAX_BATCHES = 8


class SwitchStacks:
    """Batches of samples of one event. A sample's id is its index in their concatenation."""

    def __init__(self) -> None:
        self._batches: list[Samples] = []

    def add_samples(self, samples: Samples) -> None:
        """Append `samples`, which must not be empty."""
        self._batches.append(samples)

    def list_transitions(self) -> list[Transitions]:
        """Return a `STACK` row for each sample, in the order of their ids."""
        return [build_transitions(each.time, STACK, each.pid, each.tid) for each in self._batches]

    def select_samples(self, ids: Ints) -> Iterator[tuple[Ints, Samples]]:
        """Yield, for each batch, the indexes of its `ids` and their samples. Ignore negative ids."""
        start = 0
        for samples in self._batches:
            indexes = np.flatnonzero((ids >= start) & (ids < start + len(samples)))
            if len(indexes):
                yield indexes, samples.filter_rows(ids[indexes] - start)
            start += len(samples)

    def retain_samples(self, is_needed: Mask) -> None:
        """Drop the samples whose id is not marked, and free the buffers that are mostly unused."""
        self._batches = [
            _compact_records(samples)
            for _, samples in self.select_samples(np.flatnonzero(is_needed))
        ]
        # Threads that sleep for long would otherwise leave a batch each.
        if (
            len(mergeable := [each for each in self._batches if each.deferred is None])
            > _MAX_BATCHES
        ):
            self._batches = [each for each in self._batches if each.deferred is not None]
            self._batches.append(_concatenate_samples(mergeable))


def _compact_records(samples: Samples) -> Samples:
    if samples.callchain_at is None:
        records = Records(memoryview(b""), samples.records.order, np.zeros(0, np.int64))
        return replace(samples, records=records, **dict.fromkeys(POSITION_COLUMNS))  # type: ignore[arg-type]
    return samples.copy_records() if len(samples.records.starts) > 2 * len(samples) else samples


def _concatenate_samples(batches: list[Samples]) -> Samples:
    offsets = compute_run_starts(np.array([len(each.records.words) for each in batches]))
    pairs = list(zip(batches, offsets.tolist(), strict=True))
    columns = {
        name: np.concatenate(
            [getattr(each, name) + offset * (name in POSITION_COLUMNS) for each, offset in pairs]
        )
        for name, value in vars(batches[0]).items()
        if isinstance(value, np.ndarray)
    }
    records = Records(
        memoryview(b"".join(each.records.data for each in batches)),
        batches[0].records.order,
        np.concatenate([each.records.starts + offset for each, offset in pairs]),
    )
    return replace(batches[0], records=records, **columns)  # type: ignore[arg-type]
