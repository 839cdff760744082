"""Names in the kernel and its modules, from a kallsyms file, and what the running kernel is."""

import os
import sys
lazy import ctypes
lazy from binascii import unhexlify

import numpy as np

from opstore.binary.address_arrays import RuntimeAddresses
from opstore.binary.demangle import demangle_name
from opstore.binary.elf import Elf, parse_build_id_note, read_regular
from opstore.binary.elf_symbols import ElfSymbols
from opstore.binary.symbol_table import SymbolTable
from opstore.binary.table_cache import TableData
from opstore.errors import FormatError
from opstore.model.addresses import RuntimeAddress
from opstore.profile.arrays import Ints

MAX_KALLSYMS_BYTES = 1 << 28
_PAGE_SIZE = 4096


def read_running_build_id(module: str = "") -> str:
    """Return the build-id of the running kernel or of its `module`, or ""."""
    path = f"/sys/module/{module}/notes/.note.gnu.build-id" if module else "/sys/kernel/notes"
    return parse_build_id_note(
        read_regular(path, 1 << 20) or b"", "<" if sys.byteorder == "little" else ">"
    )


def read_boot_id() -> str:
    """Return the random id of this boot, or ""."""
    return (read_regular("/proc/sys/kernel/random/boot_id", 64) or b"").decode().strip()


def open_running_vdso() -> Elf | None:
    """Return a copy of this process's vDSO, or None if it has none."""
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0] for line in maps if line.endswith(b"[vdso]\n")]
    if not spans:
        return None
    start, end = (int(bound, 16) for bound in spans[0].split(b"-"))
    return Elf.from_bytes(ctypes.string_at(start, end - start), "[vdso]")


class Kallsyms:
    """Lines of address, type, name and perhaps [module]. Addresses are those of one boot."""

    def __init__(self, text: bytes) -> None:
        text = text.removeprefix(b"\xef\xbb\xbf").strip()
        self._text = text = (text.replace(b"\r", b"") if b"\r" in text else text) + b"\n"
        self._digit_count = digit_count = text.find(b" ")
        if digit_count not in (8, 16):
            raise FormatError("it is not a kallsyms file")
        self._bytes = np.frombuffer(text, np.uint8)
        ends = np.flatnonzero(self._bytes == ord("\n"))
        starts = np.insert(ends[:-1] + 1, 0, 0)
        is_complete = ends - starts > digit_count + 3
        self._starts, self._ends = starts[is_complete], ends[is_complete]
        self._addresses = self._read_addresses()

    @classmethod
    def read(cls, path: str) -> Kallsyms | None:
        """Parse the file at `path`. Return None if it is unreadable or empty."""
        text = read_regular(path, MAX_KALLSYMS_BYTES)
        return cls(text) if text else None

    def _read_addresses(self) -> RuntimeAddresses:
        windows = np.lib.stride_tricks.sliding_window_view(self._bytes, self._digit_count)
        try:
            address_bytes = unhexlify(windows[self._starts].tobytes())
        except ValueError:
            raise FormatError("one of its lines does not start with an address") from None
        return np.frombuffer(address_bytes, f">u{self._digit_count // 2}").astype(np.uint64)

    def find_address(self, name: str) -> RuntimeAddress:
        """Return 0 for a symbol that is missing, as kallsyms does for one that is hidden."""
        position = self._text.find(f" {name}\n".encode(errors="surrogateescape"))
        row = int(np.searchsorted(self._starts, position, "right")) - 1
        return RuntimeAddress(
            self._addresses[row] if row >= 0 and position < self._ends[row] else 0
        )

    def extract_kernel_data(self, text_symbol: str) -> TableData | None:
        """Return the kernel's functions by offset from `text_symbol`, or None if its address is 0."""
        base = self.find_address(text_symbol)
        rows = np.flatnonzero(self._bytes[self._ends - 1] != ord("]"))
        return self._extract_data(rows, base) if base else None

    def extract_module_data(self, module: str) -> TableData | None:
        """Return the functions of `module` by offset from its first page, or None if it has none."""
        rows = np.flatnonzero(self._bytes[self._ends - 1] == ord("]"))
        suffix = os.fsencode(f"[{module}]")
        rows = rows[[self._text.endswith(suffix, 0, end) for end in self._ends[rows].tolist()]]
        code_addresses = self._addresses[rows[self._is_code(rows)]]
        base = RuntimeAddress(
            int(code_addresses.min()) // _PAGE_SIZE * _PAGE_SIZE if len(code_addresses) else 0
        )
        return self._extract_data(rows, base) if base else None

    def _is_code(self, rows: Ints) -> np.ndarray:
        return np.isin(self._bytes[self._starts[rows] + self._digit_count + 1], tuple(b"tTwW"))

    def _extract_data(self, rows: Ints, base: RuntimeAddress) -> TableData:
        """Kallsyms has no sizes, so each symbol extends to the next, and the last to the end of its page."""
        rows = rows[self._addresses[rows] >= np.uint64(base)]
        rows = rows[np.argsort(self._addresses[rows], kind="stable")]
        starts = self._addresses[rows] - np.uint64(base)
        ends = np.append(starts[1:], (starts[-1:] // _PAGE_SIZE + 1) * _PAGE_SIZE)
        # Of the aliases at one address, perf shows the last.
        selected = self._is_code(rows) & (ends > starts)
        rows = rows[selected]
        # The entries exclude the address column, so the result can be cached.
        entry_starts, entry_ends = self._starts[rows] + self._digit_count, self._ends[rows] + 1
        edges = np.zeros(len(self._bytes) + 1, np.int8)
        edges[entry_starts], edges[entry_ends] = 1, -1
        is_entry_byte = np.cumsum(edges[:-1], dtype=np.int8).view(bool)
        line_order = rows.argsort(kind="stable")
        sizes = (entry_ends - entry_starts)[line_order]
        entry_offsets = np.empty(len(rows), np.uint64)
        entry_offsets[line_order] = sizes.cumsum() - sizes
        return (starts[selected], ends[selected], entry_offsets), self._bytes[
            is_entry_byte
        ].tobytes()


def create_kallsyms_table(data: TableData) -> SymbolTable:
    """Return the table for data that `Kallsyms` extracted."""
    (starts, ends, entry_offsets), entries = data

    def read_name(offset: int) -> str:
        entry = entries[offset : entries.index(b"\n", offset)]
        if len(fields := entry.split()) < 2:
            raise FormatError(f"the kallsyms line that ends with {entry!r} has no symbol name")
        return demangle_name(fields[1].decode(errors="surrogateescape"))

    return SymbolTable(
        starts, ends, lambda rows: list(map(read_name, entry_offsets[rows].tolist()))
    )


def build_vmlinux_table(vmlinux: Elf, text_symbol: str) -> SymbolTable | None:
    """Return a kernel binary's functions, by distance from the start of its text."""
    symbols = ElfSymbols(None, vmlinux) if vmlinux.find_section(".symtab") else None
    if not symbols or not (base := symbols.find_address(text_symbol)):
        return None
    table = next(symbols.iter_tables())
    first_row = int(np.searchsorted(table.starts, np.uint64(base)))
    starts, ends = (
        table.starts[first_row:] - np.uint64(base),
        table.ends[first_row:] - np.uint64(base),
    )
    return SymbolTable(starts, ends, lambda rows: table.names(rows + first_row))
