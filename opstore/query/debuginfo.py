"""The binary and debug information behind each image of a profile, opened when first needed."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from opstore.binary.dwarf.info import NO_FRAME, DebugInfo
from opstore.binary.elf import MALFORMED, Elf
from opstore.binary.elf_symbols import ElfSymbols
from opstore.binary.segments import map_through_segments
from opstore.model.image import Image
from opstore.profile.arrays import Addresses, Ints
from opstore.store.blob_references import create_blob_finder
from opstore.symbolize.image_files import DEBUG_FILE, ImageFiles
from opstore.symbolize.search_paths import SymbolSearchPaths
lazy from opstore.binary.go.lines import GoLineTable
lazy from opstore.binary.source_frame import SourceFrame
lazy from opstore.model.frame import Frame
lazy from opstore.query.diagnostics import Diagnostics
lazy from opstore.query.selector import Selection
lazy from opstore.store.session import Session


class ImageDebugInfo:
    """The files of one image. Missing files and malformed DWARF are recorded in `diagnostics`."""

    def __init__(
        self, selection: Selection, session: Session, image: Image, diagnostics: Diagnostics
    ) -> None:
        self._diagnostics = diagnostics
        self._release = session.metadata.kernel
        self.image = image
        self.files = ImageFiles(
            SymbolSearchPaths(**selection.search), create_blob_finder(selection.store, session)
        )

    @cached_property
    def binary(self) -> Elf | None:
        """The executed binary, or for the kernel its vmlinux, if available."""
        if self.image.kind == "kernel":
            return self.files.open_debug_file(self.image, None, self._release)
        elf = self.files.open_binary(self.image)
        self._diagnostics.lacks_files |= bool(self.image.source.binary_hash) and not elf
        return elf

    @cached_property
    def debug(self) -> Elf | None:
        """The separate debug file, if available."""
        elf = self.files.open_debug_file(self.image, self.binary) if self.image.segments else None
        self._diagnostics.lacks_files |= DEBUG_FILE in self.image.source.debug_hashes and not elf
        return elf

    @cached_property
    def symbols(self) -> ElfSymbols:
        """The symbol tables of the binary and the debug file."""
        return ElfSymbols(self.binary, self.debug)

    @cached_property
    def link_bias(self) -> int:
        """The link-time address minus the reported one, which for the kernel is text-relative."""
        if self.image.kind != "kernel" or not self.binary:
            return 0
        return self.symbols.find_address(self.image.mapping.text_symbol) or 0

    @cached_property
    def _line_table(self) -> DebugInfo | GoLineTable | None:
        binary, debug = self.binary, self.debug
        try:
            return self.files.open_line_table(self.image, binary, debug)
        except MALFORMED as error:
            self._record_dwarf_error(error)
            return None

    def _record_dwarf_error(self, error: Exception) -> None:
        self._diagnostics.lacks_files = True
        kind = "line table" if self.binary and self.binary.is_go else "DWARF"
        self._diagnostics.warnings.append(f"cannot read the {kind} of {self.image.name}: {error}")

    def _convert_offsets(self, offsets: Ints) -> Addresses:
        segments = self.image.segments
        return map_through_segments(segments, offsets) if segments else offsets.astype(np.uint64)

    def lookup_start_lines(self, offsets: Ints) -> list[list[int]]:
        """Return the start line of each function at `offsets`, innermost first; none if unknown."""
        if self.image.lines or self.image.records:
            return [[]] * len(offsets)
        chains = self.lookup_source_frames(self._convert_offsets(offsets))
        return [[frame.start_line for frame in chain] for chain in chains]

    def lookup_offset_frames(self, offsets: Ints, inlined: bool) -> list[list[Frame]]:
        """Return the frames at ascending offsets, innermost first. The last is the symbol's."""
        if lines := self.image.lines:
            return [[("", *lines.get(offset, ("", 0)))] for offset in offsets.tolist()]
        if not self.image.records:
            return self.lookup_address_frames(self._convert_offsets(offsets), inlined)
        chains: list[Sequence[Frame]] = [
            self.image.records[index][1] or [NO_FRAME] for index in offsets.tolist()
        ]
        return [
            [(frame[0], frame[1], frame[2]) for frame in chain[:-1]] + [("", *chain[-1][1:])]
            for chain in chains
        ]

    def lookup_address_frames(self, addresses: Addresses, inlined: bool) -> list[list[Frame]]:
        """Return the frames at each reported address, innermost first; `NO_FRAME` if unknown."""
        return self._lookup_chains(
            addresses, lambda table, ascending: table.lookup_frames(ascending, inlined), [NO_FRAME]
        )

    def lookup_source_frames(self, addresses: Addresses) -> list[list[SourceFrame]]:
        """Return the frames at each reported address, innermost first; none if unknown."""
        return self._lookup_chains(
            addresses, lambda table, ascending: table.lookup_source_frames(ascending), []
        )

    def _lookup_chains[Chain](
        self,
        addresses: Addresses,
        lookup: Callable[[DebugInfo | GoLineTable, Addresses], list[Chain]],
        default: Chain,
    ) -> list[Chain]:
        frames = [default] * len(addresses)
        if not (line_table := self._line_table):
            return frames
        order = np.argsort(addresses)
        link_addresses = addresses[order] + np.uint64(self.link_bias)
        try:
            chains = lookup(line_table, link_addresses)
        except MALFORMED as error:
            self._record_dwarf_error(error)
            return frames
        for position, chain in zip(order.tolist(), chains, strict=True):
            frames[position] = chain
        self._diagnostics.lacks_files |= line_table.has_missing_files
        return frames
