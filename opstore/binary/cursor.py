"""Reading the variable-length fields of DWARF and unwind data, one after another."""

from typing import Literal


class Cursor:
    """A read position in `data`. Each read advances it, and raises IndexError past the end."""

    __slots__ = ("data", "order", "position")

    def __init__(self, data: bytes, position: int = 0, order: str = "<") -> None:
        self.data = data
        self.position = position
        self.order: Literal["little", "big"] = "little" if order == "<" else "big"

    def read_bytes(self, size: int) -> bytes:
        """Read `size` bytes."""
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise IndexError(
                f"a field of {size} bytes at offset {start} exceeds the section size, {len(self.data)}"
            )
        return self.data[start : self.position]

    def read_integer(self, size: int, signed: bool = False) -> int:
        """Read an integer of `size` bytes."""
        return int.from_bytes(self.read_bytes(size), self.order, signed=signed)

    def read_uleb(self) -> int:
        """Read an unsigned LEB128."""
        value, self.position = decode_uleb(self.data, self.position)
        return value

    def read_sleb(self) -> int:
        """Read a signed LEB128."""
        value, self.position = decode_sleb(self.data, self.position)
        return value

    def read_string(self) -> str:
        """Read a NUL-terminated string."""
        size = self.data.index(b"\0", self.position) - self.position
        return self.read_bytes(size + 1)[:-1].decode(errors="surrogateescape")

    def read_unit_length(self) -> tuple[int, int]:
        """Read a unit's length. Return where the unit ends, and the size of its offsets."""
        length, offset_size = self.read_integer(4), 4
        if length == 0xFFFFFFFF:
            length, offset_size = self.read_integer(8), 8
        return self.position + length, offset_size


def decode_uleb(data: bytes, position: int) -> tuple[int, int]:
    """Return the unsigned LEB128 at `position`, and the position after it."""
    value = shift = 0
    while (byte := data[position]) > 127:
        value |= (byte & 127) << shift
        shift += 7
        position += 1
        if shift > 126:
            raise ValueError(f"the LEB128 before offset {position} exceeds 19 bytes")
    return value | byte << shift, position + 1


def decode_sleb(data: bytes, position: int) -> tuple[int, int]:
    """Return the signed LEB128 at `position`, and the position after it."""
    value, end = decode_uleb(data, position)
    return value - (1 << 7 * (end - position)) if data[end - 1] & 64 else value, end
