"""Finds the context switches in a perf.data, and what its records establish about their limits."""

from collections import deque

import numpy as np

from opstore.convert.context_switch import ContextSwitches
from opstore.convert.versioned_map import is_member
from opstore.convert.waits import Waits
from opstore.model.host import RecordingHost
from opstore.perf.abi import Flag, Record, Sample
from opstore.perf.framing import Records
from opstore.perf.samples import Samples
from opstore.perf.syscall import is_clock_event
from opstore.perf.transitions import (
    EXEC,
    FORK,
    FOUND_ASLEEP,
    KIND,
    TID,
    TIME,
    Transitions,
    build_transitions,
    decode_sched_switches,
    decode_switch_records,
    decode_task_records,
)
from opstore.profile.arrays import Ints
from opstore.readers.perfdata.header import PerfHeader

# A ring that perf drained in round N overflowed after round N - 2, and reports it in round N + 1.
_LOSS_LOOKBACK_ROUNDS = 3
_MIN_CLOCK_TICKS = 10


class SwitchReader:
    """Derives the waits of a recording in which `stack_event` samples each switch-out."""

    def __init__(self, header: PerfHeader, stack_event: int) -> None:
        self._header, self._stack_event = header, stack_event
        attrs = header.attr_table.attrs
        self._switches = ContextSwitches(len(attrs), attrs[stack_event])
        self._layout = None if header.has_switch_records() else header.sched_switch_layout
        self._follows_children = header.is_system_wide or attrs[stack_event].flags & Flag.INHERIT
        self._round_end_times = deque([0] * _LOSS_LOOKBACK_ROUNDS, _LOSS_LOOKBACK_ROUNDS)
        self._latest_time = self._unreported_loss_count = 0
        self._has_started = self._has_gaps = False
        # The threads that predate the recording, and have had neither a sample nor a switch.
        self._silent_threads = build_transitions(0, 0, 0, np.zeros(0, np.int64))

    @property
    def _host(self) -> RecordingHost:
        return self._header.host

    def feed_records(self, records: Records) -> None:
        """Queue the transitions and the losses in `records`."""
        attr_table = self._header.attr_table
        task_rows = decode_task_records(records, attr_table)
        is_synthesized = task_rows[:, TIME] == 0
        self._silent_threads = np.concatenate([self._silent_threads, task_rows[is_synthesized]])
        if not self._follows_children:
            task_rows[task_rows[:, KIND] == FORK, KIND] = EXEC
        self._add_transitions(task_rows[~is_synthesized])
        if not self._layout:
            self._add_transitions(decode_switch_records(records, attr_table))
        self._add_gaps(records)

    def feed_samples(self, samples: Samples) -> None:
        """Queue the stacks among `samples`, which `OrderedEvents` has released."""
        self._mark_active(samples.tid)
        if len(rows := np.flatnonzero(samples.event == self._stack_event)):
            self._switches.add_stacks(samples := samples.filter_rows(rows))
            if self._layout:
                self._add_transitions(decode_sched_switches(samples, self._layout))

    def take_waits(self, time: int) -> list[Waits]:
        """Return the waits that ended by `time`, up to which all records and samples were fed."""
        if not self._has_started:
            self._switches.set_start_time(self._host.first_time)
            self._has_started = True
        return self._switches.take_waits(time)

    def take_remaining_waits(self) -> list[Waits]:
        """Return every other wait. One that is still open ends with the last record."""
        end_time = self._host.last_time
        if self._unreported_loss_count > 0:  # A ring reports a loss only with its next record.
            self._add_gap(end_time)
        waits = self.take_waits(0)
        if not self._has_gaps and self._samples_every_running_thread():
            rows = self._silent_threads
            if not self._header.is_system_wide:
                rows = rows[is_member(rows[:, TID], np.array(self._header.target_tids, np.int64))]
            rows[:, TIME], rows[:, KIND] = self._host.first_time, FOUND_ASLEEP
            self._switches.add_transitions(rows)
        return waits + self._switches.take_waits(end_time, includes_open=True)

    def _samples_every_running_thread(self) -> bool:
        """Return whether a thread that ran throughout, with no switch, would have clock samples."""
        duration = self._host.last_time - self._host.first_time
        return any(
            is_clock_event(attr)
            and not attr.flags & (Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_USER)
            and (duration * attr.period / 1e9 if attr.flags & Flag.FREQ else duration / attr.period)
            >= _MIN_CLOCK_TICKS
            for attr in self._header.attr_table.attrs
            if attr.period
        )

    def _add_transitions(self, rows: Transitions) -> None:
        if len(rows):
            first_time, last_time = int(rows[:, TIME].min()), int(rows[:, TIME].max())
            self._host.first_time = min(self._host.first_time or first_time, first_time)
            self._host.last_time = max(self._host.last_time, last_time)
            self._mark_active(rows[:, TID])
            self._switches.add_transitions(rows)

    def _mark_active(self, tids: Ints) -> None:
        if len(rows := self._silent_threads):
            self._silent_threads = rows[~is_member(rows[:, TID], tids.astype(np.int64))]

    def _add_gaps(self, records: Records) -> None:
        """Declare a gap before each LOST record. No record says when the loss began."""
        attr_table, types = self._header.attr_table, records.types
        times = np.zeros(len(types), np.int64)
        rows = np.flatnonzero(np.isin(types, (Record.SWITCH, Record.SWITCH_CPU_WIDE, Record.LOST)))
        times[rows] = attr_table.read_trailer_times(records, rows)
        if self._layout:
            rows = np.flatnonzero(types == Record.SAMPLE)
            positions = attr_table.attrs[self._stack_event].get_field_positions()
            times[rows] = records.words.take(
                records.starts[rows] + positions[Sample.TIME], mode="clip"
            )
        latest_times = np.maximum(np.maximum.accumulate(times), self._latest_time)
        marker_types = (Record.FINISHED_ROUND, Record.LOST, Record.LOST_SAMPLES)
        for row in np.flatnonzero(np.isin(types, marker_types)).tolist():
            if types[row] == Record.FINISHED_ROUND:
                # In a compressed file, round ends precede their records and so repeat a time.
                if latest_times[row] > self._round_end_times[-1]:
                    self._round_end_times.append(int(latest_times[row]))
            elif types[row] == Record.LOST:
                self._unreported_loss_count -= _read_word(records, row, 2)
                self._add_gap(int(times[row]))
            elif self._get_event(records, row) == self._stack_event:
                self._unreported_loss_count += _read_word(records, row, 1)
        self._latest_time = int(latest_times.max(initial=self._latest_time))

    def _add_gap(self, end_time: int) -> None:
        self._has_gaps = True
        self._switches.add_gap(min(self._round_end_times[0], end_time), end_time)

    def _get_event(self, records: Records, row: int) -> int:
        attr_table = self._header.attr_table
        ends = records.starts[row : row + 1] + records.sizes[row]
        positions = attr_table.attrs[0].get_trailer_positions()
        return int(attr_table.read_record_events(records, ends, positions)[0])


def _read_word(records: Records, row: int, index: int) -> int:
    return int(records.words.take(records.starts[row] + index, mode="clip"))
