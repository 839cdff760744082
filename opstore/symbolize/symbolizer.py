"""Assigning persistent keys to a block's images, and symbols to its locations."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
lazy import hashlib
lazy from dataclasses import replace

import numpy as np

from opstore.binary.elf import MALFORMED, Elf, count_free_descriptors
from opstore.binary.kernel import build_vmlinux_table
from opstore.binary.symbol_table import NO_SYMBOL, Lookup, Symbol, lookup_symbols
from opstore.errors import FormatError
from opstore.model.host import RecordingHost
from opstore.model.image import INJECTED, Image
from opstore.model.symbols import SymbolColumns
from opstore.profile.arrays import Ints, intern_items
from opstore.profile.block import Block, SymbolIndex
from opstore.symbolize.binary_match import find_binary, get_recorded_build_id
from opstore.symbolize.elf import ElfImage
from opstore.symbolize.image_files import ImageFiles
from opstore.symbolize.injected import is_injected_path, share_injected_name
from opstore.symbolize.kernel import KernelSymbolizer
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.table import transpose_rows
from opstore.worker_pool import Task, WorkerPool
lazy from opstore.binary.zip_members import ZipMember
lazy from opstore.model.runtime_names import normalize_runtime_name
lazy from opstore.store.blobs import BlobWriter
lazy from opstore.symbolize.jitdump import JitdumpImage, JitSources, create_jitdump_lookup
lazy from opstore.symbolize.perf_map import create_perf_map_lookup
lazy from opstore.symbolize.presymbolized import create_presymbolized_lookup, retain_record_sources
lazy from opstore.symbolize.recording_clock import estimate_mapping_time

type SourcesByBinary = Mapping[str, dict[str, tuple[str, bool]]]
"""The `sources` of images, by the content hash of their binary."""
type _OpenTask = Task[tuple[Image, Lookup]]

_MAX_OPEN_IMAGES = 128
_BUILD_DIGITS = 12
_STRIPPED_ERROR = (
    "it is stripped, so inner functions show as sub_ADDRESS; install its debug package "
    "(-dbgsym or -debuginfo) or set DEBUGINFOD_URLS, then run `opstore symbolize`"
)


def _create_constant_lookup(symbol: Symbol) -> Lookup:
    return lambda offsets: ([symbol], np.zeros(len(offsets), np.int64))


class Symbolizer:
    """Resolves locations to symbols, with an LRU cache of open images."""

    def __init__(
        self,
        host: RecordingHost,
        search_paths: SymbolSearchPaths,
        blob_writer: BlobWriter | None,
        known_sources: SourcesByBinary | None = None,
        needs_sources: bool = True,
    ) -> None:
        """`known_sources` are in the store, and take precedence over the files on disk.

        With `needs_sources` false no DWARF is read, so the images cannot serve a source listing.
        """
        self._needs_sources = needs_sources
        self._known_sources = {} if known_sources is None else known_sources
        self.host = host
        self._blob_writer = blob_writer
        self.files = ImageFiles(
            search_paths, blob_writer.find_blob if blob_writer else lambda _: None
        )
        self.kernel = KernelSymbolizer(host, search_paths)
        self._pool = WorkerPool(2)
        # An image holds up to three descriptors, and the blob writer and the recorder need theirs.
        self._capacity = max(min(count_free_descriptors() // 10, _MAX_OPEN_IMAGES), 1)
        self._cache_lock = threading.Lock()
        self._lookup_lock = threading.Lock()
        self._tasks: dict[tuple[str, str], _OpenTask] = {}
        self._resolved_images: dict[tuple[str, str], Image] = {}

    @cached_property
    def _jit_sources(self) -> JitSources:
        return JitSources(self.files, self._blob_writer)

    def close(self) -> None:
        """Stop the background threads and close all images."""
        self._pool.close()
        self._evict_images(0)

    def prefetch_images(self, images: list[Image]) -> None:
        """Start to read images in the background."""
        for image in images:
            if len(self._tasks) < self._capacity and image.kind in ("file", "kernel"):
                self._get_open_task(image, in_background=True)

    def open_image_files(self, image: Image) -> tuple[Elf | None, Elf | None]:
        """Return the binary that ran, and its debug file. The caller closes both."""
        while isinstance(lookup := (task := self._get_open_task(image)).get_result()[1], ElfImage):
            with self._cache_lock:
                if self._tasks.get((image.name, image.key)) is not task:
                    continue  # It was evicted meanwhile.
                binary, debug = lookup.symbols.binary, lookup.symbols.debug
                files = binary and binary.duplicate(), debug and debug.duplicate()
            self._evict_images(self._capacity)
            return files
        return None, None

    def lookup_kernel_symbols(self, image: Image, offsets: Ints) -> list[Symbol]:
        """Return the symbols that contain `offsets` in the kernel or module `image`."""
        with self._lookup_lock, suppress(FormatError):
            symbols, _ = self._get_open_task(image).get_result()[1](offsets)
            return [symbol for symbol in symbols if symbol != NO_SYMBOL]
        return []

    def symbolize_block(self, block: Block) -> Block:
        """Return `block` with a symbol index, and with each image's key and symbol source set."""
        self.prefetch_images(block.images)
        images: list[Image] = []
        rows: list[tuple[int, int, int, str]] = []
        symbol_id_by_location = np.empty(len(block.location_offset), np.int32)
        for index, (mapped_image, span) in enumerate(
            zip(block.images, block.get_image_spans(), strict=True)
        ):
            is_file = mapped_image.kind in ("file", "vdso", "kernel", "module")
            with self._lookup_lock:
                image, lookup = (
                    self._get_open_task(mapped_image).get_result()
                    if is_file
                    else self._open_image(mapped_image)
                )
                try:
                    symbols, ids = lookup(block.location_offset[span])
                except FormatError as error:
                    image = image.with_source(error=f"its symbols cannot be read: {error}")
                    symbols, ids = _create_constant_lookup(NO_SYMBOL)(block.location_offset[span])
                if isinstance(lookup, ElfImage):
                    # The lookup may have kept more sources and split DWARF files.
                    if lookup.image.source.error != image.source.error:
                        lookup.image = lookup.image.with_source(error=image.source.error)
                    self._resolved_images[mapped_image.name, mapped_image.key] = image = (
                        lookup.image
                    )
                elif image.kind == "jit" and isinstance(lookup, JitdumpImage):
                    image = lookup.image
                    if image.lines and self._needs_sources:
                        image = self._jit_sources.retain_sources(image)
            if image.kind in ("anon", "jit") or image.name == INJECTED:
                symbols, ids = _merge_runtime_symbols(symbols, ids)
            images.append(image)
            symbol_id_by_location[span] = ids + len(rows)
            rows += [(index, *symbol) for symbol in symbols]
            self._evict_images(self._capacity)
        symbol_index = SymbolIndex(
            SymbolColumns(**transpose_rows(("image", "address", "size", "name"), rows)),
            symbol_id_by_location,
        )
        return replace(block, images=images, symbol_index=symbol_index)

    def _get_open_task(self, image: Image, in_background: bool = False) -> _OpenTask:
        key = (image.name, image.key)
        with self._cache_lock:
            if (task := self._tasks.pop(key, None)) is None:
                image = self._resolved_images.get(key, image)
                task = Task(lambda: self._resolve_image(key, image, in_background))
                if in_background:
                    self._pool.submit_task(task)
            self._tasks[key] = task
        return task

    def _evict_images(self, capacity: int) -> None:
        """Close the least recently used images, once no lookup is in progress."""
        with self._lookup_lock, self._cache_lock:
            while len(self._tasks) > capacity:
                task = self._tasks.pop(next(iter(self._tasks)))
                if capacity:
                    task.run()  # Otherwise it could open its files after this.
                if task.result and isinstance(lookup := task.result[1], ElfImage):
                    lookup.close()

    def _resolve_image(
        self, key: tuple[str, str], image: Image, builds_tables: bool
    ) -> tuple[Image, Lookup]:
        image, lookup = self._open_image(image)
        self._resolved_images[key] = image
        if builds_tables and isinstance(lookup, ElfImage) and len(self._tasks) < self._capacity:
            self._pool.submit_task(Task(lookup.build_tables))
        return image, lookup

    def _open_image(self, image: Image) -> tuple[Image, Lookup]:
        image, lookup = image.with_source(origin="") if image.source.origin else image, None
        match image.kind:
            case "file" | "vdso":
                image, lookup = self._open_elf(image)
            case "kernel" | "module":
                image, lookup = self._open_kernel(image)
            case "jit":
                image, lookup = create_jitdump_lookup(image, self.host, self.files.search_paths)
            case "anon":
                image, lookup = create_perf_map_lookup(image, self.host, self.files.search_paths)
            case "records":
                image = image.with_source(origin="the profile")
                lookup = create_presymbolized_lookup(image)
                if self._needs_sources:
                    recorded_at = self.host.ended_at or time.time_ns()
                    image = retain_record_sources(image, self.files, self._blob_writer, recorded_at)
            case "trampoline":
                image = image.with_source(origin="the recording")
                lookup = _create_constant_lookup((0, 0, image.mapping.text_symbol))
            case _:
                image = image.with_source(
                    error=image.source.error or "nothing was mapped at these addresses"
                )
        return image, lookup or _create_constant_lookup(NO_SYMBOL)

    def _open_elf(self, image: Image) -> tuple[Image, Lookup | None]:
        if not image.build and not image.build_id:
            image = image._replace(build_id=get_recorded_build_id(image, self.host))
        match = self.files.open_binary(image) or ""
        if not image.source.binary_hash:
            match = find_binary(image, self.host, self.files.search_paths)
        binary = match if isinstance(match, Elf) else None
        if image.mapping.path:
            image = image.with_mapping(path="")
        if binary:
            image = self._attach_binary(image, binary)
        else:
            image = image.with_source(error=str(match) or "its binary is not in this store")
            if not image.build and image.mapping.clock_time:
                # `opstore symbolize` has no clock to compare with, so store the precise time.
                image = image.with_mapping(mapped_at=estimate_mapping_time(image, self.host).latest)
        image = _assign_key(
            image, image.source.binary_hash or image.build_id or _hash_identity(image)
        )
        if binary and is_injected_path(image.name):
            image = share_injected_name(image)
        debug = None
        try:
            # A debug file has other offsets, so it is no use without the binary's segments.
            debug = self.files.open_debug_file(image, binary) if image.segments else None
            if not (binary or debug):
                return image, None
            elf_image = ElfImage(
                image, binary, debug, self.files, self._blob_writer, self._needs_sources
            )
        except FormatError as error:
            for elf in filter(None, (binary, debug)):
                elf.close()
            return image.with_source(error=f"its symbols cannot be read: {error}"), None
        is_stripped = not elf_image.symbols.has_full_table and image.kind == "file"
        elf_image.image = elf_image.image.with_source(
            origin=elf_image.symbols.origin, error=_STRIPPED_ERROR if is_stripped else ""
        )
        return elf_image.image, elf_image

    def _attach_binary(self, image: Image, binary: Elf) -> Image:
        if self._blob_writer and binary.member:
            with suppress(FormatError):  # As in `add_file`, a file that changes is not kept.
                self._blob_writer.add_chunks(binary.content_hash, binary.iter_chunks())
        elif self._blob_writer:
            self._blob_writer.add_file(binary.content_hash, binary.descriptor, binary.status)
        if binary.member and not image.mapping.recorded_path:
            image = _name_zip_member(image, binary.member, binary.content_hash)
        source = image.source
        known_sources = frozendict(self._known_sources.get(binary.content_hash, {}))
        return image._replace(
            build_id=binary.build_id,
            segments=tuple(map(tuple, binary.list_mapped_segments())),
            source=source._replace(
                error="",
                binary_hash=binary.content_hash,
                built_at=source.built_at if source.binary_hash else binary.status.st_mtime_ns,
                source_hashes=known_sources | source.source_hashes,
            ),
        )

    def _open_kernel(self, image: Image) -> tuple[Image, Lookup | None]:
        image = _assign_key(image, image.build_id or _hash_text(self.host.kernel))
        if not image.mapping.text_symbol:
            return image, None
        table, source = self.kernel.find_table(image)
        if (
            not table
            and image.kind == "kernel"
            and (vmlinux := self.files.open_debug_file(image, None, self.host.kernel))
        ):
            try:
                with vmlinux:
                    table = build_vmlinux_table(vmlinux, image.mapping.text_symbol)
            except MALFORMED as error:
                source = f"its vmlinux cannot be read: {error}"
            if table:
                source = "its vmlinux"
        if not table:
            return image.with_source(error=source), None
        image = image.with_source(origin=source, error="")
        return image, lambda offsets: lookup_symbols([table], offsets.astype(np.uint64))


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _hash_identity(image: Image) -> str:
    # The key is stored, and has the inode as a list.
    inode = list(image.mapping.inode or ())
    return _hash_text(image.name + str(inode or image.mapping.mtime or image.key))


def _name_zip_member(image: Image, member: ZipMember, content_hash: str) -> Image:
    """Locations count from the start of the zip file, so the key has the member's offset."""
    image = image.with_mapping(recorded_path=image.name, member_offset=member.offset)
    image = image._replace(name=f"{image.name}!/{member.name}", build="")
    return _assign_key(image, f"{content_hash} {member.offset}")


def _assign_key(image: Image, key: str) -> Image:
    return image if image.build else image._replace(key=key, build=key[:_BUILD_DIGITS])


def _merge_runtime_symbols(symbols: list[Symbol], ids: Ints) -> tuple[list[Symbol], Ints]:
    """Give each function of a runtime one symbol, for all of its tiers and recompilations."""
    merged_symbols, merged_ids = intern_items(
        symbol if (name := normalize_runtime_name(symbol[2])) == symbol[2] else (0, 0, name)
        for symbol in symbols
    )
    return merged_symbols, merged_ids[ids]
