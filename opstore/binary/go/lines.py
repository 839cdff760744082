"""Files, lines and inlined calls from Go's pclntab."""

import os
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opstore.binary.address_arrays import LinkAddresses
from opstore.binary.elf import MALFORMED, get_table_string
from opstore.binary.go.pc_values import NO_VALUE, decode_pc_values, lookup_pc_values
from opstore.binary.go.table import (
    NAME,
    PC_FILE,
    PC_LINE,
    PC_SP,
    PCDATA_COUNT,
    START_LINE,
    UNIT_OFFSET,
    GoTable,
)
from opstore.binary.source_frame import SourceFrame
from opstore.errors import FormatError
from opstore.profile.arrays import Ints
lazy from opstore.model.frame import Frame

_PCDATA_INLINE_INDEX, _FUNCDATA_INLINE_TREE = 2, 3
_MAX_INLINE_DEPTH = 256
# The index of `gofunc` in `runtime.moduledata` is 38 in Go 1.18, and changes without the magic number.
_MIN_GOFUNC_INDEX = 38
_VALIDATED_TREE_COUNT = 64


class GoFrame(NamedTuple):
    """A function at an address. `start_line` is that of its `func` keyword, or 0 before Go 1.20."""

    function: str
    file: str
    line: int
    start_line: int


class GoLineTable:
    """Looks up link-time addresses in `table`. Methods raise one of `MALFORMED` for a damaged table."""

    has_missing_files = False

    def __init__(self, table: GoTable) -> None:
        self.table = table
        self._symbols = table.create_symbol_table()
        self._field_count = 10 if table.version >= 20 else 9

    def lookup_frames(self, addresses: LinkAddresses, inlined: bool) -> list[list[Frame]]:
        """Return each address's frames, innermost first. The last has no function name."""
        return [
            [*[frame[:3] for frame in chain[:-1]], ("", *chain[-1][1:3])]
            if chain
            else [("", "", 0)]
            for chain in self.lookup_go_frames(addresses, inlined)
        ]

    def lookup_source_frames(self, addresses: LinkAddresses) -> list[list[SourceFrame]]:
        """Return each address's frames, innermost first, or none outside Go's functions."""
        return [
            [SourceFrame(frame.function, frame.line, frame.start_line) for frame in chain]
            for chain in self.lookup_go_frames(addresses, inlined=True)
        ]

    def lookup_go_frames(self, addresses: LinkAddresses, inlined: bool) -> list[list[GoFrame]]:
        """Return each address's frames, innermost first, or none outside Go's functions.

        Without `inlined`, the one frame has the out-of-line function and the innermost line. So it is
        before Go 1.16, whose tables do not say which of several layouts their inline trees have.
        """
        table = self.table
        chains: list[list[GoFrame]] = [[] for _ in range(len(addresses))]
        rows = self._symbols.find_rows(addresses)
        (positions,) = (rows >= 0).nonzero()
        rows = rows[positions]
        pcs: Ints = (addresses[positions] - table.bounds[rows]).astype(np.int64)
        for _ in range(_MAX_INLINE_DEPTH):
            if not len(rows):
                return chains
            names = table.read_field(rows, NAME)
            start_lines = table.read_field(rows, START_LINE) if table.version >= 20 else 0 * rows
            call_indexes: Ints = np.full(len(rows), NO_VALUE)
            if inlined and table.version >= 16:
                call_indexes = self._lookup_call_indexes(rows, pcs)
            files = lookup_pc_values(table, table.read_field(rows, PC_FILE), pcs)
            lines = lookup_pc_values(table, table.read_field(rows, PC_LINE), pcs).clip(0)
            if (is_call := call_indexes >= 0).any():
                names[is_call], pcs, start_lines[is_call] = self._read_calls(
                    rows[is_call], call_indexes[is_call], self._funcdata_address
                )
            paths = self._read_paths(rows, files)
            columns = table.read_names(names), paths, lines.tolist(), start_lines.tolist()
            for position, fields in zip(
                positions.tolist(), zip(*columns, strict=True), strict=True
            ):
                chains[position].append(GoFrame._make(fields))
            positions, rows = positions[is_call], rows[is_call]
        raise FormatError(f"a Go inline tree is deeper than {_MAX_INLINE_DEPTH} calls")

    def lookup_frame_sizes(self, addresses: LinkAddresses) -> Ints:
        """Return the bytes of stack that the function has at each address, or NO_VALUE."""
        table, rows = self.table, self._symbols.find_rows(addresses)
        sizes, is_found = np.full(len(rows), NO_VALUE), rows >= 0
        if len(rows := rows[is_found]):
            pcs = (addresses[is_found] - table.bounds[rows]).astype(np.int64)
            sizes[is_found] = lookup_pc_values(table, table.read_field(rows, PC_SP), pcs)
        return sizes

    def list_files(self, addresses: LinkAddresses) -> list[str]:
        """Return the source paths of the functions at `addresses`, and of what they inline."""
        rows = np.unique(self._symbols.find_rows(addresses))
        rows = rows[rows >= 0]
        indexes, _, files = decode_pc_values(self.table, self.table.read_field(rows, PC_FILE))
        return sorted(set(self._read_paths(rows[indexes], files)) - {""})

    def _read_paths(self, rows: Ints, files: Ints) -> list[str]:
        """Return the path of each file number, which counts from its function's compilation unit."""
        table, has_file = self.table, files >= 0
        indexes = files + table.read_field(rows, UNIT_OFFSET) if table.version >= 16 else files
        offsets = np.full(len(rows), NO_VALUE)
        offsets[has_file] = table.read_integers(table.units_offset + 4 * indexes[has_file])
        paths = {
            offset: os.path.normpath(get_table_string(table.data, table.files_offset + offset))
            for offset in np.unique(offsets[offsets >= 0]).tolist()
        }
        return [paths.get(offset, "") for offset in offsets.tolist()]

    def _lookup_call_indexes(self, rows: Ints, pcs: Ints) -> Ints:
        table = self.table
        has_calls = table.read_field(rows, PCDATA_COUNT) > _PCDATA_INLINE_INDEX
        offsets = np.zeros(len(rows), np.int64)
        offsets[has_calls] = table.read_field(
            rows[has_calls], self._field_count + _PCDATA_INLINE_INDEX
        )
        return lookup_pc_values(table, offsets, pcs)

    def _read_tree_offsets(self, rows: Ints) -> Ints:
        """Return where each function's inline tree is, relative to `_funcdata_address`."""
        table = self.table
        first_funcdata = self._field_count + table.read_field(rows, PCDATA_COUNT)
        if table.version >= 18:
            return table.read_field(rows, first_funcdata + _FUNCDATA_INLINE_TREE)
        offsets = table.get_field_offsets(rows, first_funcdata)
        offsets += -offsets % table.word_size + _FUNCDATA_INLINE_TREE * table.word_size
        return table.read_integers(offsets, table.word_size)

    def _read_calls(self, rows: Ints, indexes: Ints, base_address: int) -> tuple[Ints, Ints, Ints]:
        """Return the callee's name offset, the call site's pc and the callee's start line."""
        table = self.table
        field_count = 4 if table.version >= 20 else 5
        offsets = self._read_tree_offsets(rows) + 4 * field_count * indexes
        first, last = int(offsets.min()), int(offsets.max())
        data = table.elf.read_at_address(base_address + first, last - first + 4 * field_count)
        positions = (offsets - first)[:, None] + np.arange(4 * field_count)
        fields = np.frombuffer(data, np.uint8)[positions].view(f"{table.elf.order}i4")
        columns = fields.astype(np.int64).T
        if table.version >= 20:
            return columns[1], columns[2], columns[3]
        return columns[3], columns[4], np.zeros(len(rows), np.int64)

    @cached_property
    def _funcdata_address(self) -> int:
        """The word of `runtime.moduledata` at which inline trees have valid names and call sites."""
        table = self.table
        if table.version < 18:
            return 0
        rows = np.arange(len(table.bounds) - 1)
        rows = rows[table.read_field(rows, PCDATA_COUNT) > _PCDATA_INLINE_INDEX]
        offsets = table.read_field(rows, self._field_count + _PCDATA_INLINE_INDEX)
        (selected,) = offsets.nonzero()
        selected = selected[:_VALIDATED_TREE_COUNT]
        indexes, _, call_indexes = decode_pc_values(table, offsets[selected])
        rows, call_indexes = (
            rows[selected][indexes[call_indexes >= 0]],
            call_indexes[call_indexes >= 0],
        )
        sizes = np.diff(table.bounds).astype(np.int64)[rows]
        for address in table.module_words[_MIN_GOFUNC_INDEX:]:
            try:
                names, pcs, _ = self._read_calls(rows, call_indexes, address)
                is_name_start = table.read_integers(table.names_offset + names - 1, 1) == 0
            except MALFORMED:
                continue
            if names.any() and ((is_name_start | (names == 0)) & (pcs >= 0) & (pcs < sizes)).all():
                return address
        raise FormatError("runtime.moduledata has no address of Go's inline trees")
