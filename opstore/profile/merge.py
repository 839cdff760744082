"""Merging blocks, for compaction, freezing, session merges and queries."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np

from opstore.model.frame import rank_symbol_name
from opstore.model.image import Image
from opstore.model.symbols import SymbolColumns
from opstore.profile.arrays import GroupBy, Ints, narrow_dtype
from opstore.profile.block import Block, SampleRows, SymbolIndex
from opstore.profile.tree import merge_trees
from opstore.table import take_values
lazy from opstore.profile.records import unite_record_images

# Merging takes about 100 bytes per row and 40 per node, so this bounds a writer's memory.
MAX_BLOCK_ROWS = 1_200_000


def estimate_row_count(block: Block) -> int:
    """Return the memory cost of merging `block`, in units of one sample row."""
    row_count = max(len(block.rows), len(block.rows.timeline or ()) * 3 // 4)
    return row_count + len(block.arcs) + len(block.tree) // 8


def merge_blocks(blocks: Sequence[Block]) -> Block:
    """Return the sum of the blocks. It is the same whatever their order."""
    if any(image.kind == "records" for block in blocks for image in block.images):
        blocks = unite_record_images(blocks)
    events, event_ids = _merge_keys([block.events for block in blocks])
    image_keys, image_ids = _merge_keys([[(i.name, i.key) for i in b.images] for b in blocks])
    contexts, context_ids = _merge_keys([block.contexts for block in blocks])

    sum_squared_periods = np.zeros(len(events))
    candidates: list[list[Image]] = [[] for _ in image_keys]
    for block, block_event_ids, block_image_ids in zip(blocks, event_ids, image_ids, strict=True):
        np.add.at(sum_squared_periods, block_event_ids, block.sum_squared_periods)
        for image, index in zip(block.images, block_image_ids.tolist(), strict=True):
            candidates[index].append(image)

    location_image, location_offset, location_ids = _merge_locations(blocks, image_ids)
    bounds = np.cumsum([len(block.location_offset) for block in blocks])[:-1]
    tree, node_ids = merge_trees([block.tree for block in blocks], np.split(location_ids, bounds))
    symbol_index = None
    if all(block.symbol_index for block in blocks):
        symbol_index = _merge_symbol_indexes(blocks, image_ids, location_ids, len(location_image))
    del location_ids

    def merge_rows(parts: list[SampleRows]) -> SampleRows:
        return SampleRows.concatenate(
            parts, events=event_ids, nodes=node_ids, contexts=context_ids
        ).merge_duplicate_rows()

    return Block(
        events,
        sum_squared_periods.tolist(),
        [_merge_image_descriptions(images) for images in candidates],
        contexts,
        location_image,
        location_offset,
        tree,
        merge_rows([block.rows for block in blocks]),
        merge_rows([block.arcs for block in blocks]),
        symbol_index,
    )


def _merge_locations(blocks: Sequence[Block], image_ids: list[Ints]) -> tuple[Ints, Ints, Ints]:
    """Return the distinct images and offsets, and the new id of every input location."""
    image = _concatenate_renumbered(image_ids, [block.location_image for block in blocks])
    offset = np.concatenate([block.location_offset for block in blocks])
    locations = GroupBy(image, offset)
    return (
        image[locations.first_rows],
        offset[locations.first_rows].astype(np.int64),
        locations.get_group_ids(),
    )


class BlockAccumulator:
    """Combines a stream of blocks into few, in bounded memory."""

    def __init__(self, max_row_count: int | None = None) -> None:
        self._blocks: list[Block] = []
        self._row_count = 0
        self._max_row_count = max_row_count or MAX_BLOCK_ROWS
        # During streaming, the caller also holds its input, finished blocks and symbol tables.
        self._streaming_row_limit = self._max_row_count * 3 // 5

    def add_block(self, block: Block) -> Iterator[Block]:
        """Add `block`, and yield a merged block if the row limit is reached."""
        if self._blocks and self._row_count + estimate_row_count(block) > self._max_row_count:
            cumulative_row_counts = list(accumulate(map(estimate_row_count, self._blocks)))
            merge_count = bisect_right(cumulative_row_counts, self._streaming_row_limit) + 1
            self._blocks[:merge_count] = [merge_blocks(self._blocks[:merge_count])]
            if (
                estimate_row_count(self._blocks[0]) + estimate_row_count(block)
                > self._max_row_count // 2
            ):
                self._max_row_count = self._streaming_row_limit
                yield self._blocks.pop(0)
            self._row_count = sum(map(estimate_row_count, self._blocks))
        self._blocks.append(_narrow_block(block))
        self._row_count += estimate_row_count(block)

    def drain_blocks(self) -> list[Block]:
        """Remove all pending blocks, and return their sum as a list of at most one block."""
        blocks, self._blocks, self._row_count = self._blocks, [], 0
        return [merge_blocks(blocks)] if blocks else []


def _narrow_block(block: Block) -> Block:
    """Narrow the dtypes of a block that awaits merging. Arithmetic on them could overflow."""
    return replace(
        block,
        location_image=narrow_dtype(block.location_image),
        location_offset=narrow_dtype(block.location_offset),
        rows=block.rows.narrow_dtypes(),
    )


def compact_blocks(blocks: Iterable[Block], max_row_count: int | None = None) -> Iterator[Block]:
    """Yield the sum of `blocks` as few blocks, each of about `max_row_count` rows at most."""
    accumulator = BlockAccumulator(max_row_count)
    for block in blocks:
        yield from accumulator.add_block(block)
    yield from accumulator.drain_blocks()


def _merge_keys[Key: Hashable](lists: Sequence[Sequence[Key]]) -> tuple[list[Key], list[Ints]]:
    """Return the distinct keys, sorted, and for each list the indexes of its keys among them."""
    keys: list[Any] = list(dict.fromkeys(chain.from_iterable(lists)))
    keys.sort()
    index_by_key = {key: index for index, key in enumerate(keys)}
    return keys, [
        np.fromiter(map(index_by_key.__getitem__, keys), np.int32, len(keys)) for keys in lists
    ]


def _concatenate_renumbered(new_ids: Sequence[Ints], columns: Sequence[Ints]) -> Ints:
    return np.concatenate([ids[column] for ids, column in zip(new_ids, columns, strict=True)])


def _merge_image_descriptions(images: list[Image]) -> Image:
    """Return the most complete of the descriptions of one image, with the blobs of all."""
    merged = max(images, key=_rank_description)
    for image in images:
        if image.source.source_hashes:
            merged = merged.with_source(
                source_hashes=image.source.source_hashes | merged.source.source_hashes
            )
        if image.lines and image is not merged:
            merged = merged._replace(lines=image.lines | merged.lines)
        if image.source.debug_hashes:
            merged = merged.with_source(
                debug_hashes=image.source.debug_hashes | merged.source.debug_hashes
            )
    return merged


def _rank_description(image: Image) -> tuple[int, ...]:
    source = image.source
    has_blobs = bool(source.binary_hash), len(source.debug_hashes), bool(source.source_hashes)
    return not source.error, bool(source.origin), *has_blobs, len(image.records)


def _merge_symbol_indexes(
    blocks: Sequence[Block], image_ids: Sequence[Ints], location_ids: Ints, location_count: int
) -> SymbolIndex:
    tables = [block.symbols.columns for block in blocks]
    (names, name_ids) = _merge_keys([table.name for table in tables])
    columns: dict[str, Ints] = {
        "image": _concatenate_renumbered(
            image_ids, [np.array(table.image, np.int32) for table in tables]
        ),
        "address": np.concatenate([np.array(table.address, np.uint64) for table in tables]),
        "size": np.concatenate([np.array(table.size, np.uint64) for table in tables]),
        "name": np.concatenate(name_ids),
    }
    symbols = GroupBy(*columns.values())
    symbol_ids = np.split(symbols.get_group_ids(), np.cumsum([len(ids) for ids in name_ids])[:-1])
    candidate_ids = _concatenate_renumbered(
        symbol_ids, [block.symbols.symbol_id_by_location for block in blocks]
    )
    quality = np.array([rank_symbol_name(name) for name in names], np.int64)[
        columns["name"][symbols.first_rows]
    ]
    best_scores = np.zeros(location_count, np.int64)
    np.maximum.at(best_scores, location_ids, quality[candidate_ids] << 32 | candidate_ids)
    used_symbol_ids, symbol_id_by_location = np.unique(
        best_scores & 0xFFFFFFFF, return_inverse=True
    )
    table = SymbolColumns(
        *(column[symbols.first_rows[used_symbol_ids]].tolist() for column in columns.values())
    )
    return SymbolIndex(
        table._replace(
            name=take_values(names, columns["name"][symbols.first_rows[used_symbol_ids]].tolist())
        ),
        symbol_id_by_location.astype(np.int32),
    )
