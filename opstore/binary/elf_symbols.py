"""Names from an ELF file and its debug file: symbol tables, PLT entries and unwind bounds."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property
lazy import lzma

import numpy as np

from opstore.binary.address_arrays import LinkAddresses
from opstore.binary.demangle import demangle_name
from opstore.binary.elf import SHF_EXECINSTR, Elf, get_table_string
from opstore.binary.symbol_table import SymbolTable, select_preferred_alias
from opstore.binary.symtab import STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, Symtab, read_linked_strings
from opstore.binary.table_cache import TableData, read_table_data, write_table_data
from opstore.errors import FormatError
from opstore.model.addresses import LinkAddress
from opstore.model.record import Record
from opstore.profile.arrays import Addresses, Ints
lazy from opstore.binary.frame_index import FrameIndex
lazy from opstore.binary.go.table import read_go_table
lazy from opstore.binary.plt import Relocations, list_plt_stubs

_MAX_MINI_DEBUG_BYTES = 1 << 28
# The tables of a smaller file are built in less time than cache entries are written.
_MIN_CACHED_FILE_BYTES = 1 << 15
# Replaces a string table in a cache entry, since the file's own is faster to read.
_STRINGS_IN_FILE = b"file"
# Indexed by binding: local, global, weak. Lower is preferred.
_BINDING_RANK = np.array([1, 0, 2] + [1] * 13)


def _open_mini_debug_info(binary: Elf) -> Elf:
    compressed = binary.read_section(".gnu_debugdata")
    try:
        data = lzma.LZMADecompressor(memlimit=1 << 28).decompress(compressed, _MAX_MINI_DEBUG_BYTES)
    except lzma.LZMAError as error:
        raise FormatError(f"its .gnu_debugdata is damaged: {error}") from error
    return Elf.from_bytes(data, binary.path)


class _CodeSymbols(Record):
    """Columns with a row for each symbol that names code."""

    name_offsets: Ints
    starts: LinkAddresses
    sizes: Addresses
    section_ends: LinkAddresses
    ranks: Ints


class ElfSymbols:
    """The code symbols of `binary` and `debug`. `origin` describes which symbol table is used.

    Each table is cached by the identities of both files, and the ELF symbols are read only on a miss.
    """

    def __init__(self, binary: Elf | None, debug: Elf | None) -> None:
        self.binary = binary
        self.debug = debug
        self._source = binary, ".dynsym"
        self._uses_mini_debug_info = False
        self._go_table: SymbolTable | None = None
        self.has_full_table = True
        if binary and binary.find_section(".symtab"):
            self._source, self.origin = (binary, ".symtab"), "its symbol table"
        elif debug and debug.find_section(".symtab"):
            self._source, self.origin = (debug, ".symtab"), "its debug file"
        elif binary and (section := binary.find_section(".gnu_debugdata")) and section.size:
            self._uses_mini_debug_info = True
            self.origin = "its MiniDebugInfo and exported symbols"
        else:
            self.has_full_table = False
            self.origin = "its exported symbols only"
            if binary and binary.is_go:
                self._add_go_table(binary)
        self._sized_table = _create_aliased_table(self._load_data("sized", self._build_sized_data))

    def _add_go_table(self, binary: Elf) -> None:
        try:
            table = read_go_table(binary)
        except FormatError as error:
            self.origin += f", since {error}"
            return
        self._go_table, self.origin = table.create_symbol_table(), "its Go function table"
        # An external linker adds C functions, which the table does not list.
        text = binary.find_section(".text")
        self.has_full_table = bool(text and table.bounds[0] <= text.address)

    def find_address(self, name: str) -> LinkAddress | None:
        """Return the address of the symbol `name`, or None."""
        return next(
            (address for table in self._symtabs if (address := table.find_address(name))), None
        )

    def iter_tables(self) -> Iterator[SymbolTable]:
        """Yield the tables in order of precedence, each built on first use."""
        if self._go_table:
            yield self._go_table
        yield self._sized_table
        if self.binary:
            yield self._plt_table
        yield self._label_table
        if self.binary:
            yield self._fde_table

    def _load_data(self, table_name: str, build_data: Callable[[], TableData]) -> TableData:
        files = [elf for elf in (self.binary, self.debug) if elf]
        if sum([elf.status.st_size for elf in files]) < _MIN_CACHED_FILE_BYTES:
            return build_data()
        key = (table_name, bool(self.binary), *[elf.identity for elf in files])
        if data := read_table_data(key):
            columns, strings = data
            return columns, self._file_strings if strings == _STRINGS_IN_FILE else strings
        columns, strings = build_data()
        if all(elf.is_unmodified() for elf in files):
            is_in_file = strings and not self._uses_mini_debug_info
            write_table_data(key, (columns, _STRINGS_IN_FILE if is_in_file else strings))
        return columns, strings

    @cached_property
    def _file_strings(self) -> bytes:
        elf, name = self._source
        assert elf
        return read_linked_strings(elf, elf.find_section(name))

    @cached_property
    def _symtabs(self) -> list[Symtab]:
        elf, name = self._source
        tables = [Symtab(elf, elf.find_section(name))] if elf else []
        if elf and self._uses_mini_debug_info:
            with _open_mini_debug_info(elf) as mini_debug_info:
                tables.append(Symtab(mini_debug_info, mini_debug_info.find_section(".symtab")))
        return tables

    @cached_property
    def _code_symbols(self) -> tuple[_CodeSymbols, bytes]:
        """The symbols of all ELF tables, and their concatenated string tables."""
        parts, strings = [], b""
        for table in self._symtabs:
            parts.append(_select_code_symbols(table, len(strings)))
            strings += table.strings
        return _CodeSymbols._make(map(np.concatenate, zip(*parts, strict=True))), strings

    def _build_sized_data(self) -> TableData:
        symbols, _ = self._code_symbols
        (selected,) = symbols.sizes.nonzero()
        return self._group_aliases(selected, (symbols.starts + symbols.sizes)[selected])

    @cached_property
    def _plt_table(self) -> SymbolTable:
        binary, sized_table = self.binary, self._sized_table
        assert binary
        (starts, ends, slots), _ = self._load_data("plt", lambda: (list_plt_stubs(binary), b""))
        get_relocations = cache(lambda: Relocations(binary))

        def read_names(rows: Ints) -> list[str]:
            relocations = get_relocations()
            return [relocations.find_stub_name(slot, sized_table) for slot in slots[rows].tolist()]

        return SymbolTable(starts, ends, read_names)

    @cached_property
    def _label_table(self) -> SymbolTable:
        return _create_aliased_table(self._load_data("labels", self._build_label_data))

    def _build_label_data(self) -> TableData:
        """Symbols of size 0, each extended to the next symbol or FDE."""
        symbols, _ = self._code_symbols
        selected = np.flatnonzero(symbols.sizes == 0)
        if not self.has_full_table:
            entries = np.append(self._fde_table.starts, np.uint64(0))
            nearest = entries[np.searchsorted(entries[:-1], symbols.starts[selected])]
            selected = selected[nearest == symbols.starts[selected]]
        known_starts = [symbols.starts, np.array([2**64 - 1], np.uint64)]
        starts = np.sort(np.concatenate([*known_starts, self._fde_table.starts]))
        next_starts = starts[np.searchsorted(starts[:-1], symbols.starts[selected], "right")]
        return self._group_aliases(
            selected, np.minimum(next_starts, symbols.section_ends[selected])
        )

    @cached_property
    def _fde_table(self) -> SymbolTable:
        (starts, ends), _ = self._load_data("fdes", self._build_fde_data)
        return SymbolTable(
            starts, ends, lambda rows: [f"sub_{start:x}" for start in starts[rows].tolist()]
        )

    def _build_fde_data(self) -> TableData:
        if not self.binary:
            return [np.empty(0, np.uint64)] * 2, b""
        index = FrameIndex(self.binary, ".eh_frame")
        return (index.starts, index.ends), b""

    def _group_aliases(self, selected: Ints, ends: LinkAddresses) -> TableData:
        """Sort the `selected` symbols, and give those of one address one row.

        The columns are each row's start and end, the bounds of its aliases, and for each alias its
        name offset times 4 plus its rank.
        """
        symbols, strings = self._code_symbols
        order = symbols.starts[selected].argsort(kind="stable")
        selected = selected[order]
        starts = symbols.starts[selected]
        is_bound = np.ones(len(starts) + 1, bool)
        is_bound[1:-1] = starts[1:] != starts[:-1]
        (bounds,) = is_bound.nonzero()
        aliases = (symbols.name_offsets << 2 | symbols.ranks)[selected]
        row_ends = np.maximum.reduceat(ends[order], bounds[:-1])
        return (starts[bounds[:-1]], row_ends, bounds, aliases), strings if len(starts) else b""


def _create_aliased_table(data: TableData) -> SymbolTable:
    (starts, ends, bounds, aliases), strings = data

    def read_name(alias: int) -> str:
        return demangle_name(get_table_string(strings, alias >> 2))

    def read_names(rows: Ints) -> list[str]:
        return [
            read_name(aliases.item(start))
            if end - start == 1
            else select_preferred_alias(
                [(alias & 3, read_name(alias)) for alias in aliases[start:end].tolist()]
            )
            for start, end in zip(bounds[rows].tolist(), bounds[rows + 1].tolist(), strict=True)
        ]

    return SymbolTable(starts, ends, read_names)


def _select_code_symbols(table: Symtab, strings_offset: int) -> _CodeSymbols:
    """Return the symbols of `table` that name code. `strings_offset` is added to name offsets."""
    sections = table.elf.sections
    section_ends = np.zeros(len(sections) + 1, np.uint64)  # The last stands for no section.
    for index, section in enumerate(sections):
        if section.flags & SHF_EXECINSTR:
            section_ends[index] = min(section.address + section.size, 2**64 - 1)
    entries = table.entries
    kind = entries["info"] & 15
    first_character = np.frombuffer(table.strings, np.uint8).take(entries["name"], mode="clip")
    # Mapping symbols ($a, $d, $t, $x) and assemblers' local labels (.L) are not names.
    is_label = (kind == STT_NOTYPE) & (first_character != ord("$")) & (first_character != ord("."))
    is_code = (kind == STT_FUNC) | (kind == STT_GNU_IFUNC) | is_label
    symbol_section_ends = section_ends.take(entries["section"], mode="clip")
    (rows,) = (is_code & (first_character != 0) & (symbol_section_ends != 0)).nonzero()
    entries = entries.take(rows)
    starts = entries["value"].astype(np.uint64)
    if table.elf.machine == "EM_ARM":
        starts &= ~np.uint64(1)  # The low bit only says that the function is Thumb code.
    sizes = entries["size"].astype(np.uint64)
    ranks = _BINDING_RANK[entries["info"] >> 4]
    name_offsets = entries["name"].astype(np.int64) + strings_offset
    return _CodeSymbols(name_offsets, starts, sizes, symbol_section_ends[rows], ranks)
