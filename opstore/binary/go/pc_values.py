"""Go's pc-value tables, which map each instruction of a function to a number.

A table is a sequence of varint pairs: the zigzag change of the value, which starts at -1, and the
number of instructions that it holds for. A zero byte ends it, unless it is the table's first.
"""

import numpy as np

from opstore.binary.go.table import GoTable
from opstore.errors import FormatError
from opstore.profile.arrays import Ints, compute_run_starts, expand_ranges

NO_VALUE = -1


def decode_pc_values(table: GoTable, offsets: Ints) -> tuple[Ints, Ints, Ints]:
    """Decode the tables at `offsets`, of which 0 means none.

    Return three columns with a row for each range of instructions: its table's index in `offsets`,
    its end relative to the function's entry, and its value.
    """
    if (offsets < 0).any():
        raise FormatError(f"a Go pc-value table has the negative offset {offsets.min()}")
    (indexes,) = offsets.nonzero()
    starts = offsets[indexes] + table.pc_values_offset
    ends = np.array([table.data.index(0, start + 1) for start in starts.tolist()], np.int64)
    encoded = np.frombuffer(table.data, np.uint8)[expand_ranges(starts, ends - starts)]
    (last_bytes,) = (encoded < 0x80).nonzero()
    if not len(last_bytes):
        return last_bytes, last_bytes, last_bytes
    sizes = np.diff(last_bytes, prepend=-1)
    shifts = 7 * expand_ranges(np.zeros_like(sizes), sizes)
    varints = np.add.reduceat((encoded & 0x7F).astype(np.int64) << shifts, last_bytes - sizes + 1)

    first_varints = last_bytes.searchsorted(compute_run_starts(ends - starts))
    # The count is odd if a last value holds for no instruction.
    pair_counts = np.diff(first_varints, append=len(varints)) // 2
    positions = np.repeat(first_varints, pair_counts)
    positions += 2 * expand_ranges(np.zeros_like(pair_counts), pair_counts)
    changes = varints[positions]
    values = _accumulate_runs(changes >> 1 ^ -(changes & 1), pair_counts) + NO_VALUE
    range_ends = _accumulate_runs(varints[positions + 1], pair_counts) * table.instruction_size
    return np.repeat(indexes, pair_counts), range_ends, values


def lookup_pc_values(table: GoTable, offsets: Ints, pcs: Ints) -> Ints:
    """Return the value in the table at each of `offsets` for the entry-relative `pcs`, or NO_VALUE."""
    distinct_offsets, expected_indexes = np.unique(offsets, return_inverse=True)
    indexes, ends, values = decode_pc_values(table, distinct_offsets)
    rows = (indexes << 32 | ends).searchsorted(expected_indexes << 32 | pcs, "right")
    is_covered = np.append(indexes, -1)[rows] == expected_indexes
    pc_values: Ints = np.where(is_covered, np.append(values, NO_VALUE)[rows], NO_VALUE)
    return pc_values


def _accumulate_runs(values: Ints, lengths: Ints) -> Ints:
    """Return the cumulative sums of `values`, restarting at each run of `lengths`."""
    sums = np.concatenate([[0], values.cumsum()])
    run_sums: Ints = sums[1:] - np.repeat(sums[compute_run_starts(lengths)], lengths)
    return run_sums
