"""The records that say when a thread starts or stops running, as rows of one matrix."""

import numpy as np
from numpy.typing import NDArray

from opstore.errors import FormatError
from opstore.model.record import Record
from opstore.perf import abi
from opstore.perf.abi import Sample
from opstore.perf.attr_table import EventAttrTable
from opstore.perf.framing import Records
from opstore.perf.samples import NOT_RECORDED, Samples
from opstore.profile.arrays import Ints

type Transitions = NDArray[np.int64]
"""A row for each transition, with the columns below."""
TIME, KIND, PID, TID, CPU, SWITCH_DURATION = range(6)
"""The last is, for a switch-in, the time since the previous thread left that CPU, if known."""
FOUND_ASLEEP, FOUND_RUNNABLE, FORK, EXEC, SWITCH_IN, RUNNING, STACK, BLOCK, PREEMPT, EXIT = range(
    10
)
"""The kinds, in the order that applies at equal times.

The first two are thread states read from /proc. `RUNNING` is a switch-in whose wait has been
counted. `STACK` is the sample that precedes a switch-out.
"""

_SWITCH_TYPES = (abi.Record.SWITCH.value, abi.Record.SWITCH_CPU_WIDE.value)
_TASK_STATE_MASK = 0xFF
_MAX_SWITCH_DURATION_NS = 5000


class SchedSwitchLayout(Record):
    """The byte offsets of the fields of sched:sched_switch, and the size of `prev_state`."""

    prev_pid: int
    next_pid: int
    prev_state: int
    state_size: int


def build_transitions(
    times: Ints | int, kinds: Ints | int, pids: Ints | int, tids: Ints, cpus: Ints | None = None
) -> Transitions:
    """Return a row for each of `tids`. A scalar argument applies to every row."""
    rows = np.zeros((len(tids), SWITCH_DURATION + 1), np.int64)
    for column, values in enumerate((times, kinds, pids, tids)):
        rows[:, column] = values
    rows[:, CPU] = NOT_RECORDED if cpus is None else cpus
    return rows


def decode_switch_records(records: Records, attr_table: EventAttrTable) -> Transitions:
    """Return the SWITCH and SWITCH_CPU_WIDE records. Their thread is that of their sample id."""
    rows = np.flatnonzero((records.types == _SWITCH_TYPES[0]) | (records.types == _SWITCH_TYPES[1]))
    min_size = 1 + min(len(attr.get_trailer_positions()) for attr in attr_table.attrs)
    if (size := int(records.sizes[rows].min(initial=min_size))) < min_size:
        raise FormatError(
            f"a context switch record has {8 * size} bytes, but its fields need {8 * min_size}"
        )
    misc = records.misc[rows]
    out_kinds = np.where(misc & abi.MISC_SWITCH_OUT_PREEMPT, PREEMPT, BLOCK)
    pids, tids = records.read_u32_pairs(attr_table.locate_trailer_field(records, rows, Sample.TID))
    cpus = None
    if all(attr.sample_type & Sample.CPU for attr in attr_table.attrs):
        cpus = records.read_u32_pairs(attr_table.locate_trailer_field(records, rows, Sample.CPU))[0]
    kinds = np.where(misc & abi.MISC_SWITCH_OUT, out_kinds, SWITCH_IN)
    times = attr_table.read_trailer_times(records, rows)
    transitions = build_transitions(times, kinds, pids, tids, cpus)
    # When one recorded thread directly follows another, the CPU clock runs through the switch and
    # charges it to the second. Their records are then adjacent in the ring.
    delays = np.diff(times)
    is_direct = (kinds[:-1] != SWITCH_IN) & (kinds[1:] == SWITCH_IN) & (np.diff(rows) == 1)
    is_direct &= (delays > 0) & (delays < _MAX_SWITCH_DURATION_NS)
    transitions[1:, SWITCH_DURATION] = delays * is_direct
    return transitions


def decode_task_records(records: Records, attr_table: EventAttrTable) -> Transitions:
    """Return the FORK, EXIT and COMM records. A COMM is an `EXEC` row.

    Of the COMM records, only those of an exec, and those that perf synthesized at time 0, are kept.
    """
    rows = np.flatnonzero(
        np.isin(records.types, (abi.Record.FORK, abi.Record.EXIT, abi.Record.COMM))
    )
    types, times = records.types[rows], attr_table.read_trailer_times(records, rows)
    is_comm, is_exit = types == abi.Record.COMM, types == abi.Record.EXIT
    has_flag = records.misc[rows] & abi.MISC_EXEC != 0
    pids, comm_tids = records.read_u32_pairs(records.starts[rows] + 1)
    tids = np.where(is_comm, comm_tids, records.read_u32_pairs(records.starts[rows] + 2)[0])
    kinds = np.select([is_comm, is_exit], [EXEC, EXIT], FORK)
    is_kept = np.where(is_comm, has_flag | (times == 0), (times > 0) & (is_exit | ~has_flag))
    return build_transitions(times, kinds, pids, tids)[is_kept]


def decode_sched_switches(samples: Samples, layout: SchedSwitchLayout) -> Transitions:
    """Return the switch-out and the switch-in of each sched:sched_switch sample."""
    records, raw_at = samples.records, samples.raw_at
    assert raw_at is not None
    min_size = max(layout.prev_pid + 4, layout.next_pid + 4, layout.prev_state + layout.state_size)
    if (size := int(records.read_u32_pairs(raw_at)[0].min())) < min_size:
        raise FormatError(f"a sched_switch sample has {size} bytes, but its fields need {min_size}")
    data = np.frombuffer(records.data, np.uint8)

    def read_field(offset: int, size: int) -> Ints:
        field_bytes = data[8 * raw_at[:, None].astype(np.int64) + 4 + offset + np.arange(size)]
        return field_bytes.view(f"{records.order}u{size}")[:, 0].astype(np.int64)

    is_runnable = read_field(layout.prev_state, layout.state_size) & _TASK_STATE_MASK == 0
    kinds, next_tids = np.where(is_runnable, PREEMPT, BLOCK), read_field(layout.next_pid, 4)
    # The fields have the ids of the initial pid namespace, and the sample those of perf's.
    is_valid = (read_field(layout.prev_pid, 4) == samples.tid) | (samples.tid == NOT_RECORDED)
    switch_outs = build_transitions(samples.time, kinds, samples.pid, samples.tid, samples.cpu)
    switch_ins = build_transitions(samples.time, SWITCH_IN, NOT_RECORDED, next_tids, samples.cpu)
    return np.concatenate([switch_outs[is_valid], switch_ins[is_valid]])
