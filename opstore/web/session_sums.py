"""Reading many sessions, such as the epochs of a recording, once for all of the page's reports."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from opstore.encoding.segment import Segment
from opstore.model.time_axis import MAX_INTERVALS, TimeAxis
from opstore.profile.arrays import Ints
from opstore.profile.block import SAMPLE_COUNT_COLUMNS, Block
from opstore.profile.merge import merge_blocks
from opstore.profile.timeline import Timeline
from opstore.profile.transform import project_contexts
from opstore.query.execution import QueryExecution
from opstore.query.profile import Profile
from opstore.query.scan import key_images_by_source
from opstore.query.session_groups import group_sessions
from opstore.query.summed_session import SummedSession, replace_sessions
from opstore.store.file_readers import ReadScope
from opstore.store.session import Session
from opstore.store.snapshot import InMemorySnapshot
from opstore.web.process_map import map_in_processes
from opstore.web.slices import list_context_fields
from opstore.web.time_bins import TimeBins

_BATCH_SEGMENTS = 128
_MIN_SESSIONS_PER_PROCESS = 256
_MAX_PROCESSES = 8


def sum_sessions(execution: QueryExecution, time_bins: TimeBins) -> QueryExecution:
    """Return a part of `execution` on the sum of each group of its sessions.

    The intervals of the sums are the bins of `time_bins`, whose `event_periods` this sets.
    """
    profile, sums = execution.profile, []
    reader = _BatchReader(profile, time_bins)
    event_periods = time_bins.create_event_periods()
    for group in group_sessions(profile.sessions, merge=True):
        results = map_in_processes(reader.read_sessions, _partition_sessions(group))
        blocks = [block for partition_blocks, _ in results for block in partition_blocks]
        event_periods += sum(periods for _, periods in results)
        if blocks:
            block = merge_blocks(blocks) if len(blocks) > 1 else blocks[0]
            sums.append(SummedSession(profile, group, block))
    time_bins.event_periods = event_periods
    return QueryExecution(replace_sessions(profile, sums), execution)


def _partition_sessions(sessions: Sequence[Session]) -> list[Sequence[Session]]:
    """Return consecutive sessions for each process. Only this one can read those in memory."""
    max_count = min(os.process_cpu_count() or 1, _MAX_PROCESSES)
    count = min(len(sessions) // _MIN_SESSIONS_PER_PROCESS, max_count)
    if count < 2 or any(isinstance(session, InMemorySnapshot) for session in sessions):
        return [sessions]
    return list(batched(sessions, -(-len(sessions) // count), strict=False))


class _BatchReader:
    def __init__(self, profile: Profile, time_bins: TimeBins) -> None:
        self._sample_filter, self._time_bins = profile.sample_filter, time_bins
        self._fields = list_context_fields(profile)
        self._axis = TimeAxis(1, MAX_INTERVALS, time_bins.count + 1)

    def read_sessions(self, sessions: Sequence[Session]) -> tuple[list[Block], Ints]:
        """Return the sum of each batch of `sessions`, and their period by event and bin."""
        sums, event_periods = [], self._time_bins.create_event_periods()
        with ReadScope():
            blocks = (
                self._read_block(session, segment, event_periods)
                for session in sessions
                for segment in session.open_segments()
            )
            for batch in batched(blocks, _BATCH_SEGMENTS, strict=False):
                sums.append(project_contexts(merge_blocks(batch), self._fields))
        return sums, event_periods

    def _read_block(self, session: Session, segment: Segment, event_periods: Ints) -> Block:
        """Return the selected rows by bin. A segment within one bin needs no stored timeline."""
        used_bins = self._time_bins.add_event_periods(event_periods, session, segment)
        block = self._sample_filter.read_block(session, segment, keeps_times=len(used_bins) > 1)
        block = key_images_by_source(block)
        if not self._time_bins.count:
            return block
        rows = block.rows
        if (timeline := rows.timeline) is None:
            bins: Ints = np.full(len(rows), max(used_bins, default=0), np.int32)
            counts = rows.get_columns(SAMPLE_COUNT_COLUMNS)
            timeline = Timeline(self._axis, np.arange(len(rows)), bins, **counts)
        else:
            bins = self._time_bins.assign_bins(session)[timeline.interval]
            timeline = replace(timeline, axis=self._axis, interval=bins)
        return replace(block, rows=replace(rows, timeline=timeline))
