"""Derives off-CPU time from context switches.

The kernel writes a sample with the stack just before a thread's switch-out record. The wait lasts
until the thread's next switch-in, which may be in another CPU's ring. So transitions are queued,
and `take_waits` pairs those up to a time before which none is outstanding. Sorted by thread and
time, a wait is a row that stops the thread, followed by a switch-in. Its stack is the row before
it, if that is a sample. Each thread's last row, with its sample, is retained for the next call.

A wait needs evidence for both ends. A switch-out that is followed by anything but a switch-in
gives none. Within a gap, where a full ring dropped records, any thread may have run: a wait ends
at the start of the gap, and a later switch-in shows only that the thread has waited since its end.
The time before the recording is treated as such a gap.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opstore.convert.switch_stacks import SwitchStacks
from opstore.convert.waits import BLOCKED, PREEMPTED, UNKNOWN_STATE, Waits, create_placeholder
from opstore.model.record import Record
from opstore.perf.abi import Attr, Flag
from opstore.perf.framing import Records
from opstore.perf.samples import NOT_RECORDED, Samples
from opstore.perf.transitions import (
    BLOCK,
    CPU,
    EXEC,
    EXIT,
    FORK,
    FOUND_ASLEEP,
    FOUND_RUNNABLE,
    KIND,
    PID,
    PREEMPT,
    RUNNING,
    STACK,
    SWITCH_DURATION,
    SWITCH_IN,
    TID,
    TIME,
    Transitions,
    build_transitions,
)
from opstore.profile.arrays import GroupBy, Ints, Mask, mark_run_starts

MAX_TIME = 2**63 - 1
# A thread may still be switched while it runs in the kernel after its exit record.
_EXIT_RETENTION_NS = 60 * 10**9
_UNSAMPLED, _FORBIDDEN, _NEW_THREAD, _BEFORE_RECORDING, _AFTER_GAP = range(-1, -6, -1)
"""The sources of waits that have no stack. Any other source is the id of a sample."""
_PLACEHOLDERS = {
    _UNSAMPLED: create_placeholder("[no stack: the switch was not sampled]"),
    _FORBIDDEN: create_placeholder("[no stack: kernel sampling is not permitted]"),
    _NEW_THREAD: create_placeholder("[no stack: the thread has not run yet]"),
    _BEFORE_RECORDING: create_placeholder("[no stack: waiting since before the recording]"),
    _AFTER_GAP: create_placeholder("[no stack: records were lost]"),
}
_STATE_BY_KIND = np.full(EXIT + 1, UNKNOWN_STATE, np.int8)
_STATE_BY_KIND[[BLOCK, FOUND_ASLEEP]] = BLOCKED
_STATE_BY_KIND[[PREEMPT, FORK, FOUND_RUNNABLE]] = PREEMPTED
_STARTS_WAIT = np.isin(np.arange(EXIT + 1), (BLOCK, PREEMPT, FORK, FOUND_ASLEEP))


class _Spans(Record):
    """Waits, with one element in each array. `rows` has the transitions that name their threads."""

    rows: Transitions
    starts: Ints
    ends: Ints
    states: Ints
    counts: Ints
    sources: Ints


class ContextSwitches:
    """Pairs transitions into waits of the event with index `event`.

    `stack_attr` describes the event that samples the switches.
    """

    def __init__(self, event: int, stack_attr: Attr) -> None:
        self._event, self._attr = event, stack_attr
        self._stacks = SwitchStacks()
        self._transitions = [build_transitions(0, 0, 0, np.zeros(0, np.int64))]
        self._gap_starts: Ints = np.array([0, MAX_TIME])
        self._gap_ends: Ints = np.array([0, MAX_TIME])
        self._start_time = self._paired_time = self._emitted_time = self._epoch_time = 0

    def set_start_time(self, time: int) -> None:
        """Ignore what precedes `time`, from which on every switch is recorded."""
        self.add_gap(0, time)
        self._start_time = self._epoch_time = self._emitted_time = time

    def add_transitions(self, rows: Transitions) -> None:
        """Queue `rows`, in any order."""
        self._transitions.append(rows)

    def add_stacks(self, samples: Samples) -> None:
        """Queue samples that were taken at switch-outs."""
        if len(samples):
            self._stacks.add_samples(samples)

    def add_gap(self, start_time: int, end_time: int) -> None:
        """Declare that transitions from `start_time` to `end_time` may be missing."""
        starts, ends = self._gap_starts, self._gap_ends
        first = min(int(ends.searchsorted(start_time)), len(ends) - 1)
        last = min(int(starts.searchsorted(end_time, "right")), len(ends) - 1)
        start_time = int(starts[first:last].min(initial=start_time))
        end_time = int(ends[first:last].max(initial=end_time))
        self._gap_starts = np.concatenate([starts[:first], [start_time], starts[last:]])
        self._gap_ends = np.concatenate([ends[:first], [end_time], ends[last:]])

    def begin_epoch(self) -> None:
        """Count each open wait once more. Call it after `take_waits` with `includes_open`."""
        self._epoch_time = self._emitted_time

    def take_waits(self, time: int, includes_open: bool = False) -> list[Waits]:
        """Return the waits that have ended by `time`. Every earlier transition must be queued.

        With `includes_open`, also return the part up to `time` of each wait that continues.
        """
        if time <= self._paired_time and not includes_open:
            return []
        self._paired_time = time = max(time, self._paired_time)
        stack_rows = self._stacks.list_transitions()
        sample_count = sum(map(len, stack_rows))
        all_rows = np.concatenate([*stack_rows, *self._transitions])
        is_needed = all_rows[:, TIME] > time
        # A row's id is its index in `all_rows`, so that of a `STACK` row is its sample's.
        ids = self._sort_due_rows(all_rows, ~is_needed)
        ids = ids[~_mark_exited(all_rows[ids, TID], all_rows[ids, KIND])]
        rows, waits = all_rows.take(ids, axis=0), []
        if len(rows):
            is_first = mark_run_starts(rows[:, TID])
            is_last = np.roll(is_first, -1)
            gaps = self._gap_ends.searchsorted(rows[:, TIME], "right")
            # Whether a row follows one of its thread, with no gap from the one to the other.
            is_contiguous = ~is_first & (rows[:, TIME] < self._gap_starts[np.roll(gaps, 1)])
            has_stack = is_contiguous & np.roll(rows[:, KIND] == STACK, 1)
            has_stack &= (rows[:, KIND] == BLOCK) | (rows[:, KIND] == PREEMPT)
            sources = np.where(has_stack, np.roll(ids, 1), self._explain_missing_stacks(rows))
            ends = self._find_ends(rows, is_last, is_contiguous, time if includes_open else 0)
            spans = [
                self._list_started_spans(rows, np.minimum(ends, self._gap_starts[gaps]), sources),
                self._list_resumed_spans(rows, gaps, is_first, is_contiguous),
            ]
            waits = list(self._build_waits(_Spans(*map(np.concatenate, zip(*spans, strict=True)))))
            is_last &= (rows[:, KIND] != EXIT) | (rows[:, TIME] > time - _EXIT_RETENTION_NS)
            is_needed[ids[is_last]] = is_needed[sources[is_last & has_stack]] = True
            all_rows[ids[is_last & (rows[:, KIND] == SWITCH_IN)], KIND] = RUNNING
        self._stacks.retain_samples(is_needed[:sample_count])
        self._transitions = [all_rows[sample_count:][is_needed[sample_count:]]]
        if includes_open:
            self._emitted_time = max(time, self._emitted_time)
        return waits

    def _sort_due_rows(self, rows: Transitions, is_due: Mask) -> Ints:
        """Return the indexes of the due rows by thread and time, without the idle task's."""
        tids = rows[:, TID]
        ids = np.flatnonzero(is_due & (tids != 0) & (tids != NOT_RECORDED))
        times = rows[ids, TIME]
        times -= times.min(initial=MAX_TIME)
        return ids[GroupBy(tids[ids], times, rows[ids, KIND]).order]

    def _explain_missing_stacks(self, rows: Transitions) -> Ints:
        kinds = rows[:, KIND]
        return np.select(
            [kinds == FORK, kinds > FOUND_RUNNABLE, rows[:, TIME] <= self._start_time],
            [
                _NEW_THREAD,
                _FORBIDDEN if self._attr.flags & Flag.EXCLUDE_KERNEL else _UNSAMPLED,
                _BEFORE_RECORDING,
            ],
            _AFTER_GAP,
        )

    def _find_ends(
        self, rows: Transitions, is_last: Mask, is_contiguous: Mask, open_end_time: int
    ) -> Ints:
        """Return the latest end of the wait that each row starts, or 0 if it starts none."""
        kinds = rows[:, KIND]
        is_next_contiguous = np.roll(is_contiguous, -1)
        is_resumed = is_next_contiguous & np.roll(kinds == SWITCH_IN, -1)
        # A runnable thread may be running, so only its next switch-in shows that it was not.
        is_valid = _STARTS_WAIT[kinds] & ~is_next_contiguous
        is_valid |= is_resumed & (_STATE_BY_KIND[kinds] != UNKNOWN_STATE)
        next_times = np.roll(rows[:, TIME] - rows[:, SWITCH_DURATION], -1)
        return np.where(is_last, open_end_time, next_times) * is_valid

    def _list_started_spans(self, rows: Transitions, ends: Ints, sources: Ints) -> _Spans:
        """Return the waits that begin at a row, without the parts that were returned before."""
        times, kinds = rows[:, TIME], rows[:, KIND]
        is_emitted = _STARTS_WAIT[kinds] & (times < self._emitted_time)
        starts = np.where(is_emitted, self._emitted_time, np.maximum(times, self._epoch_time))
        counts = ~is_emitted | (self._emitted_time == self._epoch_time)
        columns = (rows, starts, ends, _STATE_BY_KIND[kinds], counts.astype(np.int64), sources)
        indexes = np.flatnonzero(ends > starts)
        return _Spans._make([column.take(indexes, axis=0) for column in columns])

    def _list_resumed_spans(
        self, rows: Transitions, gaps: Ints, is_first: Mask, is_contiguous: Mask
    ) -> _Spans:
        """Return the waits from the end of a gap to a thread's first switch-in after it."""
        indexes = np.flatnonzero((rows[:, KIND] == SWITCH_IN) & ~is_contiguous)
        gaps, ends = gaps[indexes], rows[indexes, TIME]
        starts = np.maximum(self._gap_ends[gaps - 1], self._epoch_time)
        is_valid = (gaps > 0) & (starts > 0) & (starts < ends) & (ends < self._gap_starts[gaps])
        indexes, resumed_rows = indexes[is_valid], rows[indexes[is_valid]]
        # A sched_switch sample has only the tid of the next thread.
        is_last = np.roll(is_first, -1)[indexes]
        next_pids = rows[np.where(is_last, indexes, indexes + 1), PID]
        np.putmask(resumed_rows[:, PID], resumed_rows[:, PID] == NOT_RECORDED, next_pids)
        return _Spans(
            resumed_rows,
            starts[is_valid],
            ends[is_valid],
            np.full(len(indexes), UNKNOWN_STATE, np.int8),
            np.ones(len(indexes), np.int64),
            np.where(
                self._gap_ends[gaps[is_valid] - 1] == self._start_time,
                _BEFORE_RECORDING,
                _AFTER_GAP,
            ),
        )

    def _build_waits(self, spans: _Spans) -> Iterator[Waits]:
        def attach_spans(samples: Samples, indexes: Ints) -> Waits:
            durations = spans.ends[indexes] - spans.starts[indexes]
            samples = replace(
                samples,
                event=np.full(len(indexes), self._event, np.int32),
                time=spans.starts[indexes],
                period=durations,
                duration=durations,
            )
            return Waits(**vars(samples), state=spans.states[indexes], count=spans.counts[indexes])

        for indexes, samples in self._stacks.select_samples(spans.sources):
            yield attach_spans(samples, indexes)
        for source, image in _PLACEHOLDERS.items():
            if len(indexes := np.flatnonzero(spans.sources == source)):
                samples = _build_empty_samples(spans.rows[indexes], self._attr)
                yield replace(attach_spans(samples, indexes), placeholder=image)


def _mark_exited(tids: Ints, kinds: Ints) -> Mask:
    """Mark the rows after a thread's exit, until a fork or an exec reuses its tid."""
    is_change = mark_run_starts(tids) | (kinds == EXIT) | (kinds == FORK) | (kinds == EXEC)
    last_changes = np.maximum.accumulate(np.arange(len(tids)) * is_change)
    is_exited: Mask = ~is_change & (kinds[last_changes] == EXIT)
    return is_exited


def _build_empty_samples(rows: Transitions, attr: Attr) -> Samples:
    zeros = np.zeros(len(rows), np.int64)
    pids, tids, cpus = rows[:, [PID, TID, CPU]].T.astype(np.uint32)
    records = Records(memoryview(b""), "<", zeros[:0])
    return Samples(
        records, attr, zeros, zeros, zeros.view(np.uint64), zeros, pids, tids, zeros, cpus
    )
