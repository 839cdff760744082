"""Call frame instructions: where, at one address, the caller's registers are."""

import operator
import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from opstore.binary.cursor import Cursor
from opstore.binary.frame_index import Cie, Fde
from opstore.errors import FormatError
from opstore.model.addresses import LinkAddress

CFA, UNDEFINED, IN_REGISTER, UNKNOWN = -1, -2, -3, -4
type RegisterSlot = tuple[int, int]
"""A register or CFA, and an offset from it. Or IN_REGISTER and which; or UNDEFINED; or UNKNOWN."""
type SavedRegisters = tuple[tuple[int, RegisterSlot], ...]

_LEB128 = rb"[\x80-\xff]*+."
_BLOCK = b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(64))
_ROW_INSTRUCTIONS = (
    rb"[\x80-\xbf\x06-\x08\x0d\x0e\x13\x2e]" + _LEB128,
    rb"[\xc0-\xff\x00\x0a\x0b\x2c\x2d]",
    rb"[\x05\x09\x0c\x11\x12\x14\x15\x2f]" + 2 * _LEB128,
    rb"(?:\x0f|[\x10\x16]%b)(?:%b)" % (_LEB128, _BLOCK),
)
# The instructions that make one row, and the advance that ends it. The last row has no advance,
# and neither has one that has an unknown instruction: there, group 3 matches the remainder.
_ROW = re.compile(
    rb"((?:%b)*+)(?:([\x40-\x7f]|\x02.|\x03..|\x04....)|(.*))" % b"|".join(_ROW_INSTRUCTIONS),
    re.DOTALL,
)
_SHORT_ADVANCES = {bytes([0x40 + delta]): delta for delta in range(64)}
_MAX_REMEMBERED_ROWS = 64
_MAX_REGISTERS = 256

_OPERATORS: dict[int, Callable[[int, int], int]] = {
    **{0x1A: operator.and_, 0x1C: operator.sub, 0x1E: operator.mul, 0x21: operator.or_},
    **{0x22: operator.add, 0x29: operator.eq, 0x2A: operator.ge, 0x2B: operator.gt},
    **{0x2C: operator.le, 0x2D: operator.lt, 0x2E: operator.ne},
    0x24: lambda value, bits: value << (bits & 63),
}
_CONSTANT = -5


class Rule(NamedTuple):
    """The CFA is `register + offset`; with an `addend`, it is the word there plus that."""

    register: int
    offset: int
    addend: int | None
    saved: SavedRegisters
    return_register: int
    is_signal_frame: bool


UNKNOWN_RULE = Rule(UNKNOWN, 0, None, (), 0, False)


class _Row(NamedTuple):
    """The CFA is given by `expression`, or without one by `register` and `offset`."""

    register: int = UNKNOWN
    offset: int = 0
    expression: bytes = b""
    saved: SavedRegisters = ()


class _State:
    """The current row, on top of the DW_CFA_remember_state stack, with memoized transitions."""

    def __init__(self, cie: Cie, rows: tuple[_Row, ...]) -> None:
        self._cie = cie
        self.rows = rows
        self.transitions: dict[bytes, _State] = {}

    @cached_property
    def fixed_rule(self) -> Rule | None:
        return None if self.rows[-1].expression else self.build_rule({})

    def build_rule(self, register_values: dict[int, int]) -> Rule:
        register, offset, expression, saved = self.rows[-1]
        cfa = (
            _evaluate_expression(expression, register_values)
            if expression
            else (register, offset, None)
        )
        return Rule(*cfa, saved, self._cie.return_register, self._cie.is_signal_frame)


class FrameRules:
    """The rows of one FDE, which are evaluated only as far as the addresses looked up."""

    __slots__ = ("_bounds", "_code", "_interpreter", "_position", "_states")

    def __init__(self, interpreter: Interpreter, fde: Fde) -> None:
        self._interpreter, self._code, self._position = interpreter, fde.instructions, 0
        # State n applies from bound n - 1 to bound n. State 0 is that of the CIE.
        self._bounds, self._states = [fde.start], [interpreter.initial_state]

    def find_row(self, address: LinkAddress) -> tuple[int, int, Rule]:
        """Return the start, end and rule of a range around `address`, which is within the FDE.

        From the first unknown instruction on, the rule's register is UNKNOWN. From the first
        malformed one on, each call raises.
        """
        if self._bounds[-1] <= address:
            self._evaluate_rows(address)
        row = bisect_right(self._bounds, address)
        if row and (rule := self._states[row].fixed_rule):
            return self._bounds[row - 1], self._bounds[row], rule
        register_values: dict[int, int] = {self._interpreter.pc_register: address}
        return address, address + 1, self._states[row].build_rule(register_values)

    def _evaluate_rows(self, address: int) -> None:
        interpreter, bounds, states = self._interpreter, self._bounds, self._states
        state, end, factor = states[-1], bounds[-1], interpreter.cie.code_factor
        for match in _ROW.finditer(self._code, self._position):
            instructions, advance, unknown_instructions = match.groups()
            state = (
                interpreter.unknown_state
                if unknown_instructions
                else state.transitions.get(instructions)
                or interpreter.execute_instructions(state, instructions)
            )
            if advance:
                delta = _SHORT_ADVANCES.get(advance) or int.from_bytes(advance[1:], "little")
                end += factor * delta
            else:
                end = 2**64
            states.append(state)
            bounds.append(end)
            self._position = match.end()
            if end > address:
                return


class Interpreter:
    """Executes the FDEs of one CIE.

    Prologues and epilogues repeat, so the instructions of each row are memoized as a transition
    between interned states, and each distinct transition is executed once.
    """

    def __init__(self, cie: Cie, pc_register: int) -> None:
        self.cie = cie
        self.pc_register = pc_register
        self._states: dict[tuple[_Row, ...], _State] = {}
        self.unknown_state = _State(cie, (_Row(),))
        self._initial_slots: dict[int, RegisterSlot] = {}
        self.initial_state = self.execute_instructions(self.unknown_state, cie.instructions)
        self._initial_slots = dict(self.initial_state.rows[-1].saved)

    def execute_instructions(self, state: _State, code: bytes) -> _State:
        """Return the state that `code` leads to from `state`, and memoize the transition."""
        cursor = Cursor(code)
        *remembered, row = state.rows
        while cursor.position < len(code):
            opcode = code[cursor.position]
            cursor.position += 1
            if opcode == 0x0A:
                remembered.append(row)
            elif opcode == 0x0B:
                row = remembered.pop()
            elif opcode in (0x0C, 0x0D, 0x0E, 0x0F, 0x12, 0x13):
                row = self._update_cfa(row, opcode, cursor)
            elif opcode == 0x2E:  # GNU_args_size
                cursor.read_uleb()
            elif opcode not in (0x00, 0x2C, 0x2D):  # nop, and AArch64's two negate_ra_state
                register = opcode & 63 if opcode >= 0x80 else cursor.read_uleb()
                row = _update_saved_register(
                    row, register, self._read_register_slot(register, opcode, cursor)
                )
            if len(remembered) > _MAX_REMEMBERED_ROWS or len(row.saved) > _MAX_REGISTERS:
                raise FormatError(
                    f"an FDE has too many rules: {len(remembered)} remembered rows, {len(row.saved)} registers"
                )
        rows = (*remembered, row)
        state.transitions[code] = next_state = self._states.setdefault(rows, _State(self.cie, rows))
        return next_state

    def _update_cfa(self, row: _Row, opcode: int, cursor: Cursor) -> _Row:
        register, offset, expression, saved = row
        if opcode == 0x0F:  # def_cfa_expression
            return _Row(register, offset, cursor.read_bytes(cursor.read_uleb()), saved)
        if opcode in (0x0C, 0x0D, 0x12):  # def_cfa, def_cfa_register, def_cfa_sf
            register, expression = cursor.read_uleb(), b""
        if opcode in (0x0C, 0x0E):  # def_cfa, def_cfa_offset
            offset = cursor.read_uleb()
        elif opcode in (0x12, 0x13):  # def_cfa_sf, def_cfa_offset_sf
            offset = cursor.read_sleb() * self.cie.data_factor
        return _Row(register, offset, expression, saved)

    def _read_register_slot(
        self, register: int, opcode: int, cursor: Cursor
    ) -> RegisterSlot | None:
        """Return None if `register` keeps its value, and an UNKNOWN slot if it is computed."""
        factor = self.cie.data_factor
        match opcode & 0xC0 or opcode:
            case 0x80 | 0x05:  # offset, offset_extended
                return CFA, cursor.read_uleb() * factor
            case 0xC0 | 0x06:  # restore, restore_extended
                return self._initial_slots.get(register)
            case 0x11:  # offset_extended_sf
                return CFA, cursor.read_sleb() * factor
            case 0x2F:  # GNU_negative_offset_extended
                return CFA, -cursor.read_uleb() * factor
            case 0x07:
                return UNDEFINED, 0
            case 0x08:  # same_value
                return None
            case 0x09:
                return IN_REGISTER, cursor.read_uleb()
            case 0x10:  # expression
                base, offset, addend = _evaluate_expression(
                    cursor.read_bytes(cursor.read_uleb()), {}
                )
                return (base, offset) if addend is None else (UNKNOWN, 0)
            case 0x14 | 0x15:  # val_offset, val_offset_sf
                cursor.read_uleb()
                return UNKNOWN, 0
            case 0x16:  # val_expression
                cursor.read_bytes(cursor.read_uleb())
                return UNKNOWN, 0
        raise FormatError(f"call frame instruction {opcode:#x} is not known")


def _update_saved_register(row: _Row, register: int, slot: RegisterSlot | None) -> _Row:
    saved = [entry for entry in row.saved if entry[0] != register]
    if slot:
        saved.append((register, slot))
    return _Row(row.register, row.offset, row.expression, tuple(saved))


def _evaluate_expression(
    code: bytes, register_values: dict[int, int]
) -> tuple[int, int, int | None]:
    """Reduce an expression to a register, an offset and perhaps a load. That covers PLTs and signals."""
    cursor = Cursor(code)
    stack: list[tuple[int, int, int | None]] = []
    while cursor.position < len(code):
        opcode = cursor.read_integer(1)
        if 0x30 <= opcode <= 0x4F:
            stack.append((_CONSTANT, opcode - 0x30, None))
        elif 0x70 <= opcode <= 0x8F:
            register, offset = opcode - 0x70, cursor.read_sleb()
            stack.append(
                (_CONSTANT, register_values[register] + offset, None)
                if register in register_values
                else (register, offset, None)
            )
        elif opcode == 0x06 and stack and stack[-1][0] >= 0 and stack[-1][2] is None:
            stack[-1] = (*stack[-1][:2], 0)
        elif opcode == 0x23 and stack:
            stack[-1] = _add_constant(stack[-1], cursor.read_uleb())
        elif opcode in _OPERATORS and len(stack) > 1 and stack[-1][0] == _CONSTANT:
            value = stack.pop()[1]
            if opcode == 0x22:
                stack[-1] = _add_constant(stack[-1], value)
            elif stack[-1][0] == _CONSTANT:
                stack[-1] = (_CONSTANT, int(_OPERATORS[opcode](stack[-1][1], value)) % 2**64, None)
            else:
                break
        else:
            break
    else:
        if stack and stack[-1][0] >= 0:
            return stack[-1]
    return UNKNOWN, 0, None


def _add_constant(value: tuple[int, int, int | None], constant: int) -> tuple[int, int, int | None]:
    register, offset, addend = value
    return (
        (register, offset + constant, None)
        if addend is None
        else (register, offset, addend + constant)
    )
