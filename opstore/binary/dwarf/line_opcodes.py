"""Executing a line number program with array operations instead of a loop over its opcodes.

The instructions are framed first. Each register is then a cumulative sum of their increments,
which restarts wherever an instruction assigns to it.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opstore.binary.address_arrays import LinkAddresses
from opstore.errors import FormatError
from opstore.profile.arrays import Ints

NO_FILE = -1
_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE = 0, 1, 2, 3, 4
_CONST_ADD_PC, _FIXED_ADVANCE_PC = 8, 9
_END_SEQUENCE, _SET_ADDRESS, _DEFINE_FILE, _SET_DISCRIMINATOR = 1, 2, 3, 4
_MAX_LEB_BYTES = 19
_MIN_TOMBSTONE = 2**64 - 2
# The Python loop of `_follow_links` takes one step for every 2 ** _STRIDE_BITS instructions.
_STRIDE_BITS = 4

type Bytes = NDArray[np.uint8]


class OpcodeEncoding(NamedTuple):
    """The fields of a line program's header that give its opcodes their meaning."""

    instruction_size: int
    line_base: int
    line_range: int
    operand_counts: bytes
    """By standard opcode, from 0. Its length is the first special opcode."""
    order: Literal["little", "big"]


class LineRows(NamedTuple):
    """A line table by ascending address. It starts at 0, and a row without code has NO_FILE."""

    addresses: LinkAddresses
    files: Ints
    lines: Ints
    discriminators: Ints


def execute_line_program(program: bytes, encoding: OpcodeEncoding) -> tuple[LineRows, list[int]]:
    """Return the rows of `program`, and the offset of each DW_LNE_define_file's operands."""
    # The padding ends any LEB128 that the program truncates.
    code = np.frombuffer(program + bytes(_MAX_LEB_BYTES + 3), np.uint8)
    starts = _frame_instructions(code, len(program), encoding)
    opcodes = code[starts].astype(np.intp)
    first_special = len(encoding.operand_counts)

    def find_opcode(opcode: int) -> Ints:
        return np.flatnonzero(opcodes == (opcode if opcode < first_special else -1))

    extended = find_opcode(_EXTENDED)
    sizes, kind_offsets = _decode_lebs(code, starts[extended] + 1)
    kinds, operands = code[kind_offsets], kind_offsets + 1
    is_end, sets_address = kinds == _END_SEQUENCE, kinds == _SET_ADDRESS
    ends = extended[is_end]
    emits_row = (opcodes >= first_special) | (opcodes == _COPY)
    emits_row[ends] = True
    rows = np.flatnonzero(emits_row)

    operations, line_offsets = np.divmod(np.arange(256) - first_special, encoding.line_range)
    address_steps, line_steps = operations, line_offsets + encoding.line_base
    address_steps[:first_special] = line_steps[:first_special] = 0
    if first_special > _CONST_ADD_PC:
        address_steps[_CONST_ADD_PC] = address_steps[255]
    address_steps, line_steps = address_steps * encoding.instruction_size, line_steps[opcodes]
    address_steps = address_steps[opcodes]
    indexes = find_opcode(_ADVANCE_PC)
    address_steps[indexes] = _decode_lebs(code, starts[indexes] + 1)[0] * encoding.instruction_size
    indexes = find_opcode(_FIXED_ADVANCE_PC)
    weights = [1, 256] if encoding.order == "little" else [256, 1]
    address_steps[indexes] = code[starts[indexes, None] + [1, 2]] @ np.array(weights)
    indexes = find_opcode(_ADVANCE_LINE)
    line_steps[indexes] = _decode_lebs(code, starts[indexes] + 1, is_signed=True)[0]

    assigned_addresses = np.zeros(len(extended), np.uint64)
    assigned_addresses[sets_address] = [
        int.from_bytes(program[offset : offset + size - 1], encoding.order)
        for offset, size in zip(
            operands[sets_address].tolist(), sizes[sets_address].tolist(), strict=True
        )
    ]
    is_reset = is_end | sets_address
    resets, bases = extended[is_reset], assigned_addresses[is_reset].view(np.int64)
    sums = address_steps.cumsum()
    addresses = (sums[rows] + _fill_rows(rows, resets, bases - sums[resets], 0)).view(np.uint64)
    sums = line_steps.cumsum()
    lines = sums[rows] + _fill_rows(rows, ends, 1 - sums[ends], 1)

    indexes = find_opcode(_SET_FILE)
    assigned_files = np.ones(len(starts), np.int64)
    assigned_files[indexes] = _decode_lebs(code, starts[indexes] + 1)[0]
    indexes = np.sort(np.concatenate([indexes, ends]), kind="stable")
    files = _fill_rows(rows, indexes, assigned_files[indexes], 1)

    sets_discriminator = kinds == _SET_DISCRIMINATOR
    discriminators = np.zeros(len(rows) + 1, np.int64)
    discriminators[rows.searchsorted(extended[sets_discriminator])] = _decode_lebs(
        code, operands[sets_discriminator]
    )[0]

    # The linker gives the code that it discards the address 0, or a tombstone.
    tombstones = rows.searchsorted(extended[assigned_addresses >= _MIN_TOMBSTONE])
    end_rows, code_rows = _select_rows(addresses, rows.searchsorted(ends), tombstones)
    files[end_rows], lines[end_rows], discriminators[end_rows] = NO_FILE, 0, 0
    # Where one sequence ends just as another starts, the start must come last.
    order = np.concatenate([end_rows, code_rows])
    order = order[addresses[order].argsort(kind="stable")]
    table = LineRows(
        np.concatenate([np.zeros(1, np.uint64), addresses[order]]),
        np.concatenate([[NO_FILE], files[order]]),
        np.concatenate([[0], lines[order]]),
        np.concatenate([[0], discriminators[order]]),
    )
    return table, operands[kinds == _DEFINE_FILE].tolist()


def _select_rows(addresses: LinkAddresses, end_rows: Ints, tombstones: Ints) -> tuple[Ints, Ints]:
    """Return the `end_rows` and the other rows to keep: those that cover code of the binary.

    A sequence is discarded if it starts at 0 or has one of the rows `tombstones`.
    """
    first_rows = np.concatenate([[0], end_rows + 1])
    # Rows after the last end have no bound, and are all kept.
    unterminated_rows = np.arange(first_rows[-1], len(addresses))
    if not len(end_rows):
        return end_rows, unterminated_rows
    row_counts, first_rows = np.diff(first_rows), first_rows[:-1]
    row_indexes = np.arange(end_rows[-1] + 1)
    covers_code = addresses[: len(row_indexes)] < addresses[end_rows].repeat(row_counts)
    last_rows = np.maximum.reduceat(np.where(covers_code, row_indexes, -1), first_rows)
    last_rows[addresses[first_rows] == 0] = -1
    last_rows[end_rows.searchsorted(tombstones[tombstones <= end_rows[-1]])] = -1
    code_rows = np.flatnonzero(row_indexes <= last_rows.repeat(row_counts))
    return end_rows[last_rows >= 0], np.concatenate([code_rows, unterminated_rows])


def _fill_rows(rows: Ints, assignments: Ints, values: Ints, initial_value: int) -> Ints:
    """Return for each of `rows` the value of the last assignment before it.

    `rows` and `assignments` are ascending instruction indexes.
    """
    bounds = np.concatenate([[0], rows.searchsorted(assignments, "right"), [len(rows)]])
    return np.concatenate([[initial_value], values]).repeat(bounds[1:] - bounds[:-1])


def _frame_instructions(code: Bytes, size: int, encoding: OpcodeEncoding) -> Ints:
    """Return the offset of each instruction in the first `size` bytes of `code`."""
    operand_counts = np.zeros(256, np.uint8)
    operand_counts[: len(encoding.operand_counts)] = list(encoding.operand_counts)
    operand_counts[_FIXED_ADVANCE_PC] = 0
    # For each byte, where the next instruction would be if one started there.
    opcodes, links = code[:size], np.arange(1, size + 2)
    remaining_counts = operand_counts.take(opcodes)
    offsets = np.flatnonzero(remaining_counts != 0)
    while len(offsets):
        links[offsets] = _skip_lebs(code, links[offsets]).clip(max=size)
        remaining_counts[offsets] -= 1
        offsets = offsets[remaining_counts[offsets] != 0]
    if len(encoding.operand_counts) > _FIXED_ADVANCE_PC:
        links[:size][opcodes == _FIXED_ADVANCE_PC] += 2
    offsets = np.flatnonzero(opcodes == _EXTENDED)
    sizes, ends = _decode_lebs(code, offsets + 1, is_speculative=True)
    links[offsets] = ends + np.minimum(sizes.view(np.uint64), size).view(np.int64)
    starts = _follow_links(np.minimum(links, size, out=links))
    return starts[: starts.searchsorted(size)]


def _follow_links(links: Ints) -> Ints:
    """Return the indexes that `links` visits from 0. All ascend to the last, which links to itself."""
    strides = links
    for _ in range(_STRIDE_BITS):
        strides = strides.take(strides)
    checkpoints, index, last_index = [], 0, len(links) - 1
    stride_view = memoryview(strides)
    while index < last_index:
        checkpoints.append(index)
        index = stride_view[index]
    columns: list[Ints] = [np.array(checkpoints, np.intp)]
    for _ in range(2**_STRIDE_BITS - 1):
        columns.append(links.take(columns[-1]))
    return np.array(columns).T.ravel()


def _skip_lebs(code: Bytes, offsets: Ints) -> Ints:
    """Return the offset after the LEB128 at each of `offsets`."""
    ends = offsets + 1
    pending = np.flatnonzero(code.take(offsets) > 127)
    for _ in range(_MAX_LEB_BYTES):
        if not len(pending):
            break
        positions = ends[pending]
        ends[pending] = positions + 1
        pending = pending[code[positions] > 127]
    return ends


def _decode_lebs(
    code: Bytes, offsets: Ints, is_signed: bool = False, is_speculative: bool = False
) -> tuple[Ints, Ints]:
    """Return the low 64 bits of the LEB128 at each of `offsets`, and the offset after it.

    One that is too long is a FormatError, unless `is_speculative`: the bytes may be no LEB128.
    """
    ends = _skip_lebs(code, offsets)
    sizes = ends - offsets
    max_size = int(sizes.max(initial=1))
    if max_size > _MAX_LEB_BYTES and not is_speculative:
        raise FormatError(f"a LEB128 of a DWARF line program exceeds {_MAX_LEB_BYTES} bytes")
    values = (code[offsets] & 127).astype(np.int64)
    for index in range(1, min(max_size, 10)):
        longer = np.flatnonzero(sizes > index)
        values[longer] |= (code[offsets[longer] + index] & 127).astype(np.int64) << 7 * index
    if is_signed:
        values -= (code[ends - 1] >> 6 & 1).astype(np.int64) << 7 * sizes
    return values, ends
