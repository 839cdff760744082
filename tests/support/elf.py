"""Builds tiny ELF executables, of either word size and byte order, with no compiler."""

import hashlib
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

TEXT_OFFSET = 0x1000
FUNCTION_SIZE = 0x40
_MACHINES = {(64, "<"): 62, (32, "<"): 3, (64, ">"): 22, (32, ">"): 20}  # x86, s390x, PowerPC
_PROGBITS, _SYMTAB, _STRTAB, _NOTE = 1, 2, 3, 7
_GLOBAL_FUNCTION = 0x12


@dataclass
class Binary:
    """An executable with consecutive functions, then an equal amount of code with no symbols."""

    path: Path
    functions: Sequence[str]
    bits: int = 64
    order: str = "<"
    text_address: int = 0x401000

    @property
    def text_size(self) -> int:
        return 2 * FUNCTION_SIZE * len(self.functions)

    @property
    def build_id(self) -> bytes:
        return hashlib.sha1(os.fsencode("\0".join(self.functions))).digest()

    def get_function_offset(self, function: str) -> int:
        """Return the offset of `function` from the start of the text."""
        return FUNCTION_SIZE * self.functions.index(function)

    def write(self) -> Binary:
        """Write the file to `path`, and return self."""
        self.path.write_bytes(self._encode())
        return self

    def _pack(self, layout: str, *values: int) -> bytes:
        """Pack `values`. In `layout`, W denotes a word of the ELF class."""
        return struct.pack(self.order + layout.replace("W", "IQ"[self.bits == 64]), *values)

    def _encode_symbols(self) -> tuple[bytes, bytes]:
        table, string_table = [bytes(24 if self.bits == 64 else 16)], bytearray(1)
        for index, function in enumerate(self.functions):
            extent = self._pack("WW", self.text_address + FUNCTION_SIZE * index, FUNCTION_SIZE)
            info_fields = self._pack("BBH", _GLOBAL_FUNCTION, 0, 1)
            symbol_fields = info_fields + extent if self.bits == 64 else extent + info_fields
            table.append(self._pack("I", len(string_table)) + symbol_fields)
            string_table += os.fsencode(function) + b"\0"
        return b"".join(table), bytes(string_table)

    def _encode_segment(
        self, segment_type: int, flags: int, offset: int, byte_size: int, align: int
    ) -> bytes:
        address = self.text_address + offset - TEXT_OFFSET
        extent = (offset, address, address, byte_size, byte_size)
        if self.bits == 64:
            return self._pack("II6W", segment_type, flags, *extent, align)
        return self._pack("8I", segment_type, *extent, flags, align)

    def _encode(self) -> bytes:
        symbols, string_table = self._encode_symbols()
        note = self._pack("III", 4, 20, 3) + b"GNU\0" + self.build_id
        section_names = b"\0.text\0.note.gnu.build-id\0.symtab\0.strtab\0.shstrtab\0"
        symbol_size = len(symbols) // (len(self.functions) + 1)
        sections = [  # Name, type, flags, address, data, link, info, entry size.
            (b".text", _PROGBITS, 6, self.text_address, b"\x90" * self.text_size, 0, 0, 0),
            (b".note.gnu.build-id", _NOTE, 0, 0, note, 0, 0, 0),
            (b".symtab", _SYMTAB, 0, 0, symbols, 4, 1, symbol_size),
            (b".strtab", _STRTAB, 0, 0, string_table, 0, 0, 0),
            (b".shstrtab", _STRTAB, 0, 0, section_names, 0, 0, 0),
        ]
        body, headers = b"", [self._pack("II4WIIWW", *[0] * 10)]
        for section_name, section_type, flags, address, data, link, info, entry_size in sections:
            extent = (address, TEXT_OFFSET + len(body), len(data))
            headers.append(
                self._pack(
                    "II4WIIWW",
                    section_names.index(section_name),
                    section_type,
                    flags,
                    *extent,
                    link,
                    info,
                    4,
                    entry_size,
                )
            )
            body += data + bytes(-len(data) % 8)
        segments = [
            self._encode_segment(1, 5, TEXT_OFFSET, self.text_size, 0x1000),
            self._encode_segment(4, 4, TEXT_OFFSET + self.text_size, len(note), 4),
        ]
        header_size = 64 if self.bits == 64 else 52
        header = b"\x7fELF" + bytes([self.bits // 32, 1 + (self.order == ">"), 1]) + bytes(9)
        header += self._pack("HHI", 2, _MACHINES[self.bits, self.order], 1)
        header += self._pack(
            "3WIH", self.text_address, header_size, TEXT_OFFSET + len(body), 0, header_size
        )
        header += self._pack("5H", len(segments[0]), 2, len(headers[0]), len(headers), 5)
        return (header + b"".join(segments)).ljust(TEXT_OFFSET, b"\0") + body + b"".join(headers)
