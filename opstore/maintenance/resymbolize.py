"""Symbolizing a session again with more search paths. Its counts do not change."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from opstore.encoding.encode import encode_block
from opstore.maintenance.freeze import encode_frozen_snapshot, read_blocks
from opstore.maintenance.recovery import commit_journal
from opstore.model.frame import rank_symbol_name
from opstore.model.host import RecordingHost
from opstore.model.image import Image
from opstore.profile.block import Block, SymbolIndex
from opstore.profile.transform import prune_block
from opstore.store.blobs import BlobWriter
from opstore.store.live_writer import LiveWriter
from opstore.store.session_data import SessionData, strip_counts
from opstore.store.writer import StoreWriter
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.symbolize.symbolizer import Symbolizer


def resymbolize_session(writer: StoreWriter, name: str, search_paths: SymbolSearchPaths) -> int:
    """Symbolize the session `name` again. Return the number of samples whose symbol improved."""
    with writer.lock_session(name), closing(BlobWriter(writer)) as blob_writer:
        commit_journal(writer, name)
        session = writer.store.open_session(name)
        is_live, improved_count = session.state == "live", 0
        session_data = SessionData(strip_counts(session.metadata))
        with closing(
            Symbolizer(
                RecordingHost(session.metadata.host, session.metadata.kernel),
                search_paths,
                blob_writer,
            )
        ) as symbolizer:
            for old_block in read_blocks(session):
                new_block = resymbolize_block(old_block, symbolizer)
                is_better = _compute_name_qualities(new_block) > _compute_name_qualities(old_block)
                improved_count += int(
                    old_block.rows.samples[is_better[old_block.get_leaf_locations()]].sum()
                )
                session_data.segments.append(encode_block(new_block, with_address_ranges=is_live))
        blob_writer.commit_blobs()
        if not is_live:
            data = encode_frozen_snapshot(session_data, session.metadata.recorder)
            writer.publish_snapshot(name, data, writer.store.get_added_time(name))
            return improved_count
        with closing(LiveWriter.open(session.path)) as live_writer:
            live_writer.metadata = session_data.build_metadata()
            live_writer.commit_segments(
                session_data.segments, removed=[entry["id"] for entry in live_writer.index]
            )
    return improved_count


def resymbolize_block(block: Block, symbolizer: Symbolizer) -> Block:
    """Return `block` with the better of its old and its new symbol for each location."""
    return prune_block(_select_best_symbols(block, symbolizer.symbolize_block(block)))


def _compute_name_qualities(block: Block) -> np.ndarray:
    quality = [rank_symbol_name(name) for name in block.symbols.columns.name]
    return np.array(quality, np.int8)[block.symbols.symbol_id_by_location]


def _is_worse(new_image: Image, old_image: Image) -> bool:
    return not new_image.source.origin or bool(
        new_image.source.error and not old_image.source.error
    )


def _select_best_symbols(old_block: Block, new_block: Block) -> Block:
    """Preserve old symbols where needed: their files may be deleted, or be another process's."""
    # A longer dump can show that a deferred address was reused, so its result replaces any name.
    is_replaced = np.array(
        [bool(image.mapping.window and image.source.origin) for image in new_block.images], bool
    )
    preserves_image = ~is_replaced & [
        bool(old_image.source.origin)
        and (old_image.kind in ("anon", "jit") or _is_worse(new_image, old_image))
        for old_image, new_image in zip(old_block.images, new_block.images, strict=True)
    ]
    keeps_old = _compute_name_qualities(old_block) > _compute_name_qualities(new_block)
    keeps_old &= ~is_replaced[old_block.location_image]
    keeps_old |= preserves_image[old_block.location_image]
    new_symbol_ids = new_block.symbols.symbol_id_by_location + len(old_block.symbols.columns.name)
    symbol_index = SymbolIndex(
        old_block.symbols.columns.concatenate_rows(new_block.symbols.columns),
        np.where(keeps_old, old_block.symbols.symbol_id_by_location, new_symbol_ids),
    )
    images = [
        old_image if is_preserved else new_image
        for old_image, new_image, is_preserved in zip(
            old_block.images, new_block.images, preserves_image, strict=True
        )
    ]
    return replace(new_block, images=images, symbol_index=symbol_index)
