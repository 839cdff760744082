"""Opening the files that a session references by content hash: blobs first, then the search paths."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property

from opstore.binary.candidates import log_acceptance, reject_candidate, select_candidate
from opstore.binary.elf import Elf
from opstore.model.image import Image
from opstore.symbolize.search_paths import SymbolSearchPaths
lazy from opstore.binary.dwarf.info import DebugInfo
lazy from opstore.binary.go.lines import GoLineTable
lazy from opstore.binary.go.table import read_go_table
lazy from opstore.store.blobs import BlobWriter
lazy from opstore.symbolize.sources import Source, find_project_root, read_source

DEBUG_FILE, SHARED_FILE = "debug", "shared"
"""Roles in an image's `debug` files. A split unit's role is the path of its .dwo file."""


class ImageFiles:
    """Opens an image's files from blobs, or else from `search_paths`. The caller closes them."""

    def __init__(
        self, search_paths: SymbolSearchPaths, find_blob: Callable[[str], str | None]
    ) -> None:
        self.search_paths = search_paths
        self.examined_sources: set[str] = set()
        """The paths at which a source file was looked for, found or not."""
        self.find_blob = find_blob

    def open_binary(self, image: Image) -> Elf | None:
        """Return the binary with the content hash that `image` records, or None."""
        if not (expected_hash := image.source.binary_hash):
            return None
        member_offset = image.mapping.member_offset
        candidates = self.search_paths.iter_binaries(image.file_path, image.build_id, member_offset)
        binary = self._open_blob(expected_hash) or select_candidate(
            "binary",
            candidates,
            lambda elf: (
                "" if elf.content_hash == expected_hash else f"its SHA-256 is not {expected_hash}"
            ),
            "its SHA-256 matches",
        )
        if binary and member_offset:
            binary.set_member_offset(member_offset)
        return binary

    def open_debug_file(self, image: Image, binary: Elf | None, release: str = "") -> Elf | None:
        """Return the separate debug file, or None if there is none or `binary` has DWARF."""
        if binary and binary.find_section(".debug_info"):
            return None
        blob = self._open_blob(image.source.debug_hashes.get(DEBUG_FILE))
        if blob and blob.find_section(".debug_info"):
            return blob
        build_id = image.build_id
        if image.kind == "kernel":
            debug = self.search_paths.find_vmlinux(release, build_id)
        else:
            debug = self.search_paths.find_debug_file(image.name, build_id, binary)
        if debug and blob:
            reject_candidate("blob", blob, "it has no DWARF, and another debug file matches")
        return debug or blob

    def open_shared_file(self, image: Image, dwarf_file: Elf) -> Elf | None:
        """Return the dwz file that `dwarf_file` refers to, or None."""
        blob = self._open_blob(image.source.debug_hashes.get(SHARED_FILE))
        return blob or self.search_paths.find_shared_debug_file(dwarf_file)

    def open_debug_info(
        self, image: Image, binary: Elf | None, debug: Elf | None
    ) -> DebugInfo | None:
        """Return the DWARF of `debug`, or else of `binary`, or None if there is none."""
        dwarf_file = debug or binary
        if not dwarf_file or not dwarf_file.find_section(".debug_info"):
            return None

        def iter_split_files(dwo_path: str) -> Iterator[Elf]:
            if blob := self._open_blob(image.source.debug_hashes.get(dwo_path)):
                yield blob
            yield from self.search_paths.iter_split_files(image.name, dwo_path)

        return DebugInfo(dwarf_file, self.open_shared_file(image, dwarf_file), iter_split_files)

    def open_line_table(
        self, image: Image, binary: Elf | None, debug: Elf | None
    ) -> DebugInfo | GoLineTable | None:
        """Return the DWARF, or else the table of a Go binary, or None. Raise FormatError if malformed."""
        if dwarf := self.open_debug_info(image, binary, debug):
            return dwarf
        return GoLineTable(read_go_table(binary)) if binary and binary.is_go else None

    @cached_property
    def source_root(self) -> str | None:
        """The directory beneath which source files may be read, if there is one."""
        return self.search_paths.source_root or find_project_root()

    def retain_source(
        self,
        path: str,
        blob_writer: BlobWriter | None,
        is_match: Callable[[Source], bool] | None = None,
        search_working_directory: bool = False,
    ) -> Source | None:
        """Store and return the first candidate for the source `path` that satisfies `is_match`.

        The candidates are under `--root`, optionally the working directory, then `source_root`.
        """
        search_paths, root = self.search_paths, self.source_root
        if not root or not path or "\0" in path:
            return None
        candidates = search_paths.list_rooted_paths(path)[:1] if search_paths.root else []
        candidates += [os.path.abspath(path)] if search_working_directory else []
        candidates.append(os.path.join(root, path))
        self.examined_sources.update(candidates)
        for candidate in dict.fromkeys(candidates):
            source = read_source(candidate, root, chosen_by_user=bool(search_paths.source_root))
            if source and (not is_match or is_match(source)):
                if blob_writer:
                    blob_writer.add_chunks(source.content_hash, [source.content])
                return source
        return None

    def _open_blob(self, content_hash: str | None) -> Elf | None:
        path = self.find_blob(content_hash) if content_hash else None
        elf = Elf.open(path) if path else None
        if elf and content_hash:
            elf.content_hash = content_hash
            log_acceptance("blob", elf.path, "the session references its SHA-256")
        return elf
