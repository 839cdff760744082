"""Line programs that are assembled from known rows, with the opcodes of DWARF 5, section 6.2.5."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opstore.binary.dwarf.line_opcodes import NO_FILE, OpcodeEncoding, execute_line_program
from opstore.binary.elf import MALFORMED
from opstore.errors import FormatError

# Opcode 13 is a vendor's, with two operands.
OPERAND_COUNTS = bytes([0, 0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1, 2])
ENCODING = OpcodeEncoding(4, -5, 14, OPERAND_COUNTS, "big")
COPY, END_SEQUENCE = b"\1", b"\0\1\1"


def encode_leb(value: int) -> bytes:
    """Return a signed LEB128, which is also a valid unsigned one if `value` is not negative."""
    if -64 <= value < 64:
        return bytes([value & 127])
    return bytes([value & 127 | 128]) + encode_leb(value >> 7)


def encode_extended(kind: int, operand: bytes) -> bytes:
    return b"\0" + encode_leb(len(operand) + 1) + bytes([kind]) + operand


def encode_address(address: int) -> bytes:
    return encode_extended(2, address.to_bytes(8))


def list_rows(program: bytes) -> list[tuple[int, ...]]:
    rows, _ = execute_line_program(program, ENCODING)
    return list(zip(*(column.tolist() for column in rows), strict=True))[1:]


_ROW = st.tuples(
    st.sampled_from(["special", "advance", "fixed", "constant", "absolute"]),
    st.integers(1, 16),
    st.integers(1, 300),
    st.integers(1, 2**20),
    st.integers(0, 200),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(_ROW, min_size=1, max_size=30), min_size=1, max_size=4))
def test_program_yields_the_rows_that_it_was_assembled_from(sequences):
    program, expected = b"", []
    for index, sequence in enumerate(sequences):
        address, previous_line = 2**63 - (index << 32), 1
        program += encode_address(address)
        for method, step_count, file, line, discriminator in sequence:
            # The operands of ignored instructions look like opcodes.
            program += b"\5\x81\0" + b"\x0d\x82\1\0" + encode_extended(0x80, END_SEQUENCE * 50)
            program += b"\4" + encode_leb(file) + b"\3" + encode_leb(line - previous_line)
            program += encode_extended(4, encode_leb(discriminator)) if discriminator else b""
            address += 4 * (17 if method == "constant" else step_count)
            program += {
                "special": bytes([14 + 5 + 14 * step_count]),
                "advance": b"\2" + encode_leb(step_count) + COPY,
                "fixed": b"\x09" + (4 * step_count).to_bytes(2) + COPY,
                "constant": b"\x08" + COPY,
                "absolute": encode_address(address) + COPY,
            }[method]
            expected.append((address, file, line, discriminator))
            previous_line = line
        program += b"\2\1" + END_SEQUENCE
        expected.append((address + 4, NO_FILE, 0, 0))
    assert list_rows(program) == sorted(expected)


@pytest.mark.parametrize("address", [0, 2**64 - 2, 2**64 - 1])
def test_sequence_that_the_linker_discarded_has_no_rows(address):
    body = COPY + b"\2\x10" + COPY + b"\2\x10" + END_SEQUENCE
    rows = list_rows(encode_address(address) + body + encode_address(8) + body)
    assert rows == [(8, 1, 1, 0), (72, 1, 1, 0), (136, NO_FILE, 0, 0)]


def test_start_of_a_sequence_follows_the_end_of_another_at_its_address():
    body = COPY + b"\2\1" + COPY + END_SEQUENCE
    rows = list_rows(encode_address(12) + body + encode_address(8) + body)
    assert rows == [(8, 1, 1, 0), (12, NO_FILE, 0, 0), (12, 1, 1, 0), (16, NO_FILE, 0, 0)]


def test_overlong_operand_is_an_error():
    with pytest.raises(FormatError, match="exceeds 19 bytes"):
        list_rows(b"\3" + b"\x80" * 30 + b"\0")


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from([*range(15), 127, 128, 255]), max_size=40).map(bytes))
def test_arbitrary_bytes_give_ascending_rows_or_a_decode_error(program):
    try:
        rows, _ = execute_line_program(program, ENCODING)
    except MALFORMED:
        return
    assert np.all(rows.addresses[:-1] <= rows.addresses[1:])
