"""Symbol lookup in one binary, and retention of its debug and source files as blobs."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice

from opstore.binary.address_arrays import FileOffsets, LinkAddresses
from opstore.binary.candidates import log_rejection
from opstore.binary.elf import MALFORMED, Elf
from opstore.binary.elf_symbols import ElfSymbols
from opstore.binary.segments import map_through_segments
from opstore.binary.symbol_table import Symbol, lookup_symbols
from opstore.errors import FormatError
from opstore.model.image import Image
from opstore.profile.arrays import Ints
from opstore.symbolize.image_files import DEBUG_FILE, SHARED_FILE, ImageFiles
lazy from opstore.binary.dwarf.info import DebugInfo
lazy from opstore.binary.dwarf.lines import LineProgram, SourceFile
lazy from opstore.binary.go.lines import GoLineTable
lazy from opstore.binary.go.table import read_go_table
lazy from opstore.store.blobs import BlobWriter
lazy from opstore.symbolize.sources import is_beneath


def _iter_string_sections(dwarf: DebugInfo) -> Iterator[bytes]:
    for file in (dwarf.file, dwarf.file.shared):
        if file is not None:
            yield from (file[name] for name in ("line_str", "str"))


class ElfImage:
    """A symbol lookup for one binary. It adds the blobs that it retains to `image`."""

    def __init__(
        self,
        image: Image,
        binary: Elf | None,
        debug: Elf | None,
        files: ImageFiles,
        blob_writer: BlobWriter | None,
        needs_sources: bool = True,
    ) -> None:
        self.image = image
        self._files = files
        self._open_files = [binary] if binary else []
        self._blob_writer = blob_writer
        self._visited_units: set[int] = set()
        self._visited_sources: set[str] = set()
        if debug:
            self._retain_debug_file(DEBUG_FILE, debug)
        try:
            self.symbols = ElfSymbols(binary, debug)
        except MALFORMED as error:
            raise FormatError(str(error)) from error
        self._dwarf: DebugInfo | None = None
        self._go_lines: GoLineTable | None = None
        self._retains_sources = False
        if not needs_sources:
            return
        try:
            self._dwarf = files.open_debug_info(image, binary, debug)
            if self._dwarf:
                self._retains_sources = self._has_local_sources(_iter_string_sections(self._dwarf))
            elif binary and binary.is_go:
                table = read_go_table(binary)
                if self._has_local_sources([table.data]):
                    self._go_lines = GoLineTable(table)
        except FormatError as error:
            self._reject_dwarf(error)
        if self._dwarf and self._dwarf.file.shared is not None:
            self._retain_debug_file(SHARED_FILE, self._dwarf.file.shared.elf)
        if self._dwarf and not self._retains_sources:
            self._dwarf.file.clear()  # Release the sections that were read.

    def close(self) -> None:
        """Close the image's files."""
        for elf in self._open_files:
            elf.close()
        if self._dwarf:
            self._dwarf.close()

    def _reject_dwarf(self, error: Exception) -> None:
        """Malformed DWARF affects only the listings, which report it. The symbols remain valid."""
        log_rejection("DWARF of", self.image.name, error)
        self._retains_sources = False

    def build_tables(self) -> None:
        """Build the symbol tables ahead of the first lookup. Called on a background thread."""
        list(islice(self.symbols.iter_tables(), 1 if self.symbols.has_full_table else None))

    def __call__(self, offsets: FileOffsets) -> tuple[list[Symbol], Ints]:
        """Look up ascending `offsets`. Raise FormatError if a symbol table is malformed."""
        addresses = map_through_segments(self.image.segments, offsets)
        if self._dwarf and self._retains_sources:
            self._retain_unit_files(self._dwarf, addresses)
        elif self._go_lines:
            self._retain_go_files(self._go_lines, addresses)
        try:
            return lookup_symbols(self.symbols.iter_tables(), addresses)
        except MALFORMED as error:  # The tables are parsed on first use.
            raise FormatError(str(error)) from error

    def _retain_debug_file(self, role: str, elf: Elf) -> None:
        self._open_files.append(elf)
        self.image = self.image.with_source(
            debug_hashes=self.image.source.debug_hashes | {role: elf.content_hash}
        )
        if self._blob_writer:
            self._blob_writer.add_file(elf.content_hash, elf.descriptor, elf.status)

    def _has_local_sources(self, string_tables: Iterable[bytes]) -> bool:
        """Search `string_tables` for the source root, to skip system libraries cheaply."""
        search_paths, root = self._files.search_paths, self._files.source_root
        if (
            search_paths.root
            or search_paths.source_root
            or (root and is_beneath(self.image.name, root))
        ):
            return True
        root_paths = (root, os.path.realpath(root), os.environ.get("PWD") or root) if root else ()
        patterns = {b".dwo\0", *map(os.fsencode, root_paths)}
        return any(text in strings for strings in string_tables for text in patterns)

    def _retain_go_files(self, go_lines: GoLineTable, addresses: LinkAddresses) -> None:
        try:
            paths = go_lines.list_files(addresses)
        except MALFORMED as error:
            log_rejection("Go line table of", self.image.name, error)
            self._go_lines = None
        else:
            self._retain_sources([SourceFile(path, b"") for path in paths])

    def _retain_unit_files(self, dwarf: DebugInfo, addresses: LinkAddresses) -> None:
        split_files: dict[str, Elf] = {}
        source_files: list[SourceFile] = []
        try:
            for unit, _ in dwarf.group_by_unit(addresses):
                if unit.offset in self._visited_units:
                    continue
                self._visited_units.add(unit.offset)
                if unit.dwo_path and (split := dwarf.find_split_unit(unit)):
                    split_files[unit.dwo_path] = split.file.elf
                source_files += LineProgram(unit).files
        except MALFORMED as error:
            self._reject_dwarf(error)
        for dwo_path, elf in split_files.items():
            self._retain_debug_file(dwo_path, elf)
        self._retain_sources(source_files)

    def _retain_sources(self, source_files: list[SourceFile]) -> None:
        sources, built_at = dict(self.image.source.source_hashes), self.image.source.built_at
        for path, md5 in source_files:
            if path in self._visited_sources:
                continue
            self._visited_sources.add(path)
            if path in sources:
                self._restore_source(path, sources[path][0])
            elif source := self._files.retain_source(path, self._blob_writer):
                sources[path] = source.content_hash, source.was_compiled(md5, built_at)
        if sources:
            self.image = self.image.with_source(source_hashes=frozendict(sources))

    def _restore_source(self, path: str, expected_hash: str) -> None:
        if not self._files.find_blob(expected_hash):
            self._files.retain_source(
                path, self._blob_writer, lambda source: source.content_hash == expected_hash
            )
