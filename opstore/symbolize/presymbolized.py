"""Symbols and sources of the images whose frames came with the profile."""

import os
import re
from functools import partial
from zlib import crc32

from opstore.binary.address_arrays import FileOffsets
from opstore.binary.symbol_table import Symbol
from opstore.model.frame import UNKNOWN, Frame
from opstore.model.image import Image
from opstore.model.runtime_names import is_script_path, split_script_name
from opstore.profile.arrays import Ints, intern_items
from opstore.symbolize.image_files import ImageFiles
from opstore.symbolize.sources import Source
lazy from opstore.binary.symbol_table import Lookup
lazy from opstore.store.blobs import BlobWriter


def create_presymbolized_lookup(image: Image) -> Lookup:
    """Resolve each location to its outermost frame. The other frames were inlined into it."""

    def lookup_offsets(offsets: FileOffsets) -> tuple[list[Symbol], Ints]:
        chains = (image.records[offset][1] for offset in offsets.tolist())
        functions, ids = intern_items(
            tuple(chain[-1][:2]) if chain else ("", "") for chain in chains
        )
        symbols, symbol_ids = intern_items(_create_symbol(*function) for function in functions)
        return symbols, symbol_ids[ids]

    return lookup_offsets


def _create_symbol(name: str, path: str) -> Symbol:
    """Namesakes in different scripts get different addresses, as static functions have."""
    needs_address = name and is_script_path(path) and not split_script_name(name)
    return crc32(os.fsencode(path)) if needs_address else 0, 0, name or UNKNOWN


def retain_record_sources(
    image: Image, files: ImageFiles, blob_writer: BlobWriter | None, recorded_at: int
) -> Image:
    """Return `image` with the project's source files that its records name, kept as blobs.

    A file that was modified after `recorded_at`, in ns, is marked as possibly not the one that ran.
    """
    sources = dict(image.source.source_hashes)
    frames_by_path: dict[str, set[Frame]] = {}
    for _, chain in image.records:
        for name, path, line in chain:
            if path not in sources:
                frames_by_path.setdefault(path, set()).add((name, path, line))
    for path, frames in frames_by_path.items():
        is_match = None if os.path.isabs(path) else partial(_has_frames, frames=frames)
        if source := files.retain_source(
            path, blob_writer, is_match, search_working_directory=True
        ):
            sources[path] = (source.content_hash, source.was_compiled(b"", recorded_at))
    return image.with_source(source_hashes=frozendict(sources))


def _has_frames(source: Source, frames: set[Frame]) -> bool:
    """A relative path such as `util.py` may be another package's, so the text must fit the frames."""
    functions = {(split_script_name(name) or (name,))[0] for name, _, _ in frames}
    identifiers = {match[0] for name in functions if (match := re.search(r"\w+$", name))}
    return max(line for _, _, line in frames) <= source.content.count(b"\n") + 1 and all(
        os.fsencode(identifier) in source.content for identifier in identifiers
    )
