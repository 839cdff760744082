"""The debug information of one image, with bulk address lookup."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from opstore.binary.address_arrays import LinkAddresses
from opstore.binary.candidates import log_acceptance, log_rejection
from opstore.binary.dwarf.line_opcodes import NO_FILE
from opstore.binary.dwarf.lines import LineProgram
from opstore.binary.dwarf.scopes import Scope, find_scopes
from opstore.binary.dwarf.supplement import read_supplement_link
from opstore.binary.dwarf.units import STMT_LIST, DebugFile, Unit
from opstore.binary.elf import Elf
from opstore.binary.source_frame import SourceFrame
from opstore.binary.symbol_table import SymbolTable
from opstore.errors import FormatError
from opstore.profile.arrays import Addresses, Ints
lazy from opstore.model.frame import Frame

# The sections of a DWARF package that are divided among its units, by their column's id.
_PACKAGE_COLUMNS = {1: "info", 3: "abbrev", 6: "str_offsets", 8: "rnglists"}
NO_FRAME: Frame = ("", "", 0)


class DebugInfo:
    """The DWARF of `elf` and its dwz file `shared`. `open_split_files` yields candidates for a .dwo path."""

    def __init__(
        self, elf: Elf, shared: Elf | None, open_split_files: Callable[[str], Iterable[Elf]]
    ) -> None:
        self.file = DebugFile(elf, shared=DebugFile(shared) if shared else None)
        self.has_missing_files = not shared and bool(read_supplement_link(elf))
        """Whether the dwz file, or a split unit that a lookup needed, is missing."""
        self._open_split_files = open_split_files
        # A long session queries the same units once for each of its segments.
        self._get_line_program = lru_cache(512)(LineProgram)
        self._split_file_cache: dict[tuple[int, int], DebugFile] = {}

    def close(self) -> None:
        """Close the dwz file and the split files. The caller closes the main file."""
        for file in (self.file.shared, *self._split_file_cache.values()):
            if file is not None:
                file.elf.close()

    def group_by_unit(self, addresses: LinkAddresses) -> Iterator[tuple[Unit, Ints]]:
        """Yield each unit that covers some of `addresses`, with their indexes."""
        unresolved: Ints = np.arange(len(addresses))
        for ranges in (self._listed_ranges, None):
            if not len(unresolved):
                return
            starts, ends, unit_offsets = self._unlisted_ranges if ranges is None else ranges
            rows = SymbolTable(starts, ends, lambda _: []).find_rows(addresses[unresolved])
            matched, offsets, unresolved = (
                unresolved[rows >= 0],
                unit_offsets[rows[rows >= 0]],
                unresolved[rows < 0],
            )
            order = np.argsort(offsets, kind="stable")
            distinct_offsets, group_starts = np.unique(offsets[order], return_index=True)
            for offset, positions in zip(
                distinct_offsets, np.split(matched[order], group_starts[1:]), strict=False
            ):
                if STMT_LIST in (unit := self.file.get_unit(int(offset))).root_entry:
                    yield unit, positions

    def lookup_frames(self, addresses: LinkAddresses, inlined: bool) -> list[list[Frame]]:
        """Return each ascending address's frames, innermost first. The last has no function name."""
        frames: list[list[Frame]] = [[NO_FRAME]] * len(addresses)
        for unit, positions in self.group_by_unit(addresses):
            program = self._get_line_program(unit)
            files, lines = program.lookup_lines(addresses[positions])
            scopes = (
                self._find_scopes(unit, addresses[positions]) if inlined else [None] * len(files)
            )
            rows = zip(positions.tolist(), files.tolist(), lines.tolist(), scopes, strict=True)
            for position, file, line, scope in rows:
                chain = []
                while scope and scope.parent:
                    chain.append((scope.name, program.get_file_path(file), line))
                    file, line, scope = scope.call_file, scope.call_line, scope.parent
                if file != NO_FILE or chain:
                    frames[position] = [*chain, ("", program.get_file_path(file), line)]
        return frames

    def lookup_source_frames(self, addresses: LinkAddresses) -> list[list[SourceFrame]]:
        """Return each ascending address's frames, innermost first, or none outside functions."""
        chains: list[list[SourceFrame]] = [[] for _ in range(len(addresses))]
        for unit, positions in self.group_by_unit(addresses):
            program, unit_addresses = self._get_line_program(unit), addresses[positions]
            for position, line, discriminator, scope in zip(
                positions.tolist(),
                program.lookup_lines(unit_addresses)[1].tolist(),
                program.lookup_discriminators(unit_addresses).tolist(),
                self._find_scopes(unit, unit_addresses),
                strict=True,
            ):
                while scope:
                    chains[position].append(
                        SourceFrame(scope.linkage_name, line, scope.start_line, discriminator)
                    )
                    line, discriminator = scope.call_line, scope.call_discriminator
                    scope = scope.parent
        return chains

    def _find_scopes(self, unit: Unit, addresses: LinkAddresses) -> Sequence[Scope | None]:
        entry_unit = self.find_split_unit(unit) if unit.dwo_path else unit
        return (
            find_scopes(entry_unit, addresses.tolist()) if entry_unit else [None] * len(addresses)
        )

    def find_split_unit(self, skeleton: Unit) -> Unit | None:
        """Return the split unit with the dwo_id of `skeleton`, from a .dwo or .dwp file, or None."""
        for elf in self._open_split_files(skeleton.dwo_path or ""):
            identity = (elf.status.st_dev, elf.status.st_ino)
            try:
                file = self._split_file_cache.get(identity, DebugFile(elf, ".dwo"))
                if unit := _find_unit_by_dwo_id(file, skeleton.dwo_id):
                    log_acceptance("split DWARF file", elf.path, "its dwo_id matches")
                    self._split_file_cache[identity], unit.skeleton = file, skeleton
                    return unit
                log_rejection(
                    "split DWARF file", elf.path, f"it has no unit with dwo_id {skeleton.dwo_id}"
                )
            finally:
                if (
                    identity not in self._split_file_cache
                    or self._split_file_cache[identity].elf is not elf
                ):
                    elf.close()
        self.has_missing_files = True
        return None

    @cached_property
    def _listed_ranges(self) -> Addresses:
        """Starts, ends and unit offsets from .debug_aranges, which avoids parsing each unit."""
        cursor = self.file.create_cursor("aranges", 0)
        # For each address size, the bytes of each unit's pairs, and the unit's offset.
        tables: dict[int, list[tuple[bytes, int]]] = {4: [], 8: []}
        while (start := cursor.position) + 12 <= len(cursor.data):
            end, offset_size = cursor.read_unit_length()
            cursor.position += 2
            unit, size = cursor.read_integer(offset_size), cursor.read_integer(1)
            if size not in tables:
                raise FormatError(f".debug_aranges has address_size {size}, not 4 or 8")
            first_pair = start - (start - cursor.position - 1) // (2 * size) * 2 * size
            tables[size].append((cursor.data[first_pair:end], unit))
            cursor.position = end
        parts = []
        for size, entries in tables.items():
            words = np.frombuffer(
                b"".join(data for data, _ in entries), f"{self.file.elf.order}u{size}"
            )
            pairs = words.reshape(-1, 2).astype(np.uint64)
            unit_offsets = np.array([unit for _, unit in entries], np.uint64).repeat(
                [len(data) // (2 * size) for data, _ in entries]
            )
            rows = np.column_stack([pairs[:, 0], pairs.sum(axis=1), unit_offsets])
            parts.append(rows[(pairs[:, 0] > 1) & (pairs[:, 1] > 0)])
        ranges: Addresses = np.concatenate(parts)
        # Units that share an inline function all claim its one copy; the first holds its lines.
        return ranges[np.lexsort((~ranges[:, 2], ranges[:, 0]))].T

    @cached_property
    def _unlisted_ranges(self) -> Addresses:
        listed_offsets = set(self._listed_ranges[2].tolist())
        offsets = self.file.unit_offsets
        units = [self.file.get_unit(offset) for offset in offsets if offset not in listed_offsets]
        rows = [
            (low, high, unit.offset)
            for unit in units
            for low, high in unit.read_ranges(unit.root_entry)
        ]
        if not rows and len(offsets) == len(units) == 1:
            # `perf inject --jit` gives its one unit no range. The line program has its own bounds.
            rows = [(0, 2**64 - 1, units[0].offset)]
        rows.sort(key=lambda row: (row[0], -row[2]))
        return np.array(rows, np.uint64).reshape(-1, 3).T


def _find_unit_by_dwo_id(file: DebugFile, dwo_id: int | None) -> Unit | None:
    if index := file.elf.read_section(".debug_cu_index"):
        file = _slice_package(file, index, dwo_id)
    return next(
        (unit for unit in map(file.get_unit, file.unit_offsets) if unit.dwo_id == dwo_id), None
    )


def _slice_package(package: DebugFile, index: bytes, dwo_id: int | None) -> DebugFile:
    """Return one unit's contributions to a .dwp file, as if they were a .dwo file."""
    order = package.elf.order
    column_count, unit_count, slot_count = struct.unpack_from(f"{order}4xIII", index)
    signatures = struct.unpack_from(f"{order}{slot_count}Q", index, 16)
    file = DebugFile(package.elf, ".dwo")
    file.update(info=b"", str=package["str"])
    if dwo_id in signatures:
        row = struct.unpack_from(
            f"{order}I", index, 16 + 8 * slot_count + 4 * signatures.index(dwo_id)
        )[0]
        kinds, starts, sizes = (
            struct.unpack_from(
                f"{order}{column_count}I",
                index,
                16 + 12 * slot_count + 4 * column_count * table_row,
            )
            for table_row in (0, row, unit_count + row)
        )
        for kind, start, size in zip(kinds, starts, sizes, strict=True):
            if name := _PACKAGE_COLUMNS.get(kind):
                file[name] = package[name][start : start + size]
    return file
