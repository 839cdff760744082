"""Off-CPU time in the recorder: switch records from the rings, and thread states from /proc."""

import time

import numpy as np

from opstore.convert.context_switch import ContextSwitches
from opstore.convert.waits import Waits
from opstore.model.record import Record
from opstore.perf.framing import Records
from opstore.perf.samples import Samples
from opstore.perf.transitions import (
    FOUND_ASLEEP,
    FOUND_RUNNABLE,
    Transitions,
    build_transitions,
    decode_switch_records,
    decode_task_records,
)
from opstore.recorder import procfs
from opstore.recorder.event_set import PerfEventSet

# Open waits are stored this often, so that reports on a running session include them.
_OPEN_WAIT_INTERVAL_NS = 900_000_000


class SwitchGap(Record):
    """A range of time in which switches were lost, and the thread states after it."""

    start_time: int
    end_time: int
    states: Transitions


class LiveSwitches:
    """Derives the waits of `event_set`, whose last event samples context switches."""

    def __init__(self, event_set: PerfEventSet) -> None:
        self._event_set = event_set
        self._event = len(event_set.events) - 1
        self._switches = ContextSwitches(self._event, event_set.attr_table.attrs[-1])
        self._has_started = False
        self._open_wait_time = 0

    def start_tracking(self, at_exec: bool) -> None:
        """Begin now, with the events just enabled, or `at_exec` of the target."""
        self._has_started, self._open_wait_time = True, time.monotonic_ns()
        self._switches.set_start_time(self._open_wait_time)
        if not at_exec:
            self._switches.add_transitions(self._read_thread_states(self._open_wait_time))

    def read_gap(self, start_time: int) -> SwitchGap:
        """Return the gap from `start_time` to now. Any thread may call it."""
        end_time = time.monotonic_ns()
        return SwitchGap(start_time, end_time, self._read_thread_states(end_time))

    def feed_records(self, records: Records, gaps: list[SwitchGap]) -> None:
        """Queue the transitions in `records`, and `gaps`."""
        if not self._has_started:
            return
        for decode_records in (decode_switch_records, decode_task_records):
            self._switches.add_transitions(decode_records(records, self._event_set.attr_table))
        for gap in gaps:
            self._switches.add_gap(gap.start_time, gap.end_time)
            self._switches.add_transitions(gap.states)

    def extract_stacks(self, samples: Samples) -> Samples:
        """Queue the samples of context switches, and return the others."""
        is_switch = samples.event == self._event
        if not is_switch.any():
            return samples
        self._switches.add_stacks(samples.filter_rows(is_switch))
        return samples.filter_rows(~is_switch)

    def take_waits(self, complete_time: int, ends_epoch: bool) -> list[Waits]:
        """Return the waits up to `complete_time`, before which every record has been fed."""
        if not self._has_started:
            return []
        includes_open = ends_epoch or complete_time >= self._open_wait_time + _OPEN_WAIT_INTERVAL_NS
        waits = self._switches.take_waits(complete_time, includes_open)
        if includes_open:
            self._open_wait_time = complete_time
        if ends_epoch:
            self._switches.begin_epoch()
        return waits

    def _read_thread_states(self, state_time: int) -> Transitions:
        threads = [
            (FOUND_RUNNABLE if state == "R" else FOUND_ASLEEP, pid, tid)
            for pid in self._event_set.list_sampled_pids()
            for tid, state in procfs.read_thread_states(pid).items()
            if tid not in self._event_set.unopened_tids
        ]
        kinds, pids, tids = np.array(threads, np.int64).reshape(-1, 3).T
        return build_transitions(state_time, kinds, pids, tids)
