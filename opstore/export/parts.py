"""Iteration over the selected blocks, with the frames of each location."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opstore.profile.arrays import Ints, compute_run_starts, expand_ranges, intern_items
from opstore.profile.block import Block, SampleRows
from opstore.profile.transform import prune_block
from opstore.query.scan import scan_blocks
from opstore.table import escape_control_characters
lazy from opstore.query.execution import QueryExecution
lazy from opstore.store.session import Session

_FRAMES_PER_BATCH = 1 << 20


@dataclass
class LocationFrames:
    """The concatenated frames of all locations, innermost first within a location."""

    functions: list[tuple[str, str]]
    """Name and source file, as printable text."""
    function: Ints
    line: Ints
    counts: Ints
    """How many frames each location has."""

    def get_function_ids(self, locations: Ints) -> Ints:
        """Return the concatenated function ids of the frames of `locations`."""
        if len(self.function) == len(self.counts):
            return self.function[locations]
        return self.function[
            expand_ranges(compute_run_starts(self.counts)[locations], self.counts[locations])
        ]


@dataclass
class ExportBlock:
    """A block with its session and frames. Without `has_offsets`, locations are functions."""

    session: Session
    block: Block
    frames: LocationFrames
    has_offsets: bool


def iter_export_blocks(execution: QueryExecution) -> Iterator[ExportBlock]:
    """Yield each selected block that has samples, pruned if a filter is active."""
    # Hiding can split the frames of one address, so then locations must be functions.
    by_function = execution.profile.stack_filter.inline and bool(
        execution.profile.stack_filter.hide or execution.profile.stack_filter.hide_native
    )
    for session, scanned_block in scan_blocks(execution, expand=by_function):
        if len(scanned_block.rows):
            is_filtered = (
                execution.profile.selection.has_sample_tags()
                or execution.profile.sample_filter.filters_contexts
                or execution.profile.sample_filter.time_filter
            )
            block = (
                prune_block(scanned_block)
                if is_filtered or execution.profile.stack_filter.is_active
                else scanned_block
            )
            has_lines = execution.profile.stack_filter.inline or any(
                image.records or image.lines for image in block.images
            )
            has_lines &= not by_function
            frames = (
                _build_source_frames(execution, session, block)
                if has_lines
                else _build_symbol_frames(block)
            )
            yield ExportBlock(session, block, frames, not by_function)


def _build_symbol_frames(block: Block) -> LocationFrames:
    functions, ids = intern_items(
        (escape_control_characters(name), "") for name in block.symbols.columns.name
    )
    function = ids[block.symbols.symbol_id_by_location]
    return LocationFrames(functions, function, np.zeros_like(function), np.ones_like(function))


def _build_source_frames(
    execution: QueryExecution, session: Session, block: Block
) -> LocationFrames:
    inline, names = execution.profile.stack_filter.inline, block.symbols.columns.name
    chains = []
    for image, span in zip(block.images, block.get_image_spans(), strict=True):
        symbols = block.symbols.symbol_id_by_location[span].tolist()
        if inline or image.records or image.lines:
            debug_frames = execution.get_debug_info(session, image).lookup_offset_frames(
                block.location_offset[span], inline
            )
        else:
            debug_frames = [[("", "", 0)]] * len(symbols)
        chains += [
            [*(chain[:-1] if inline else ()), (names[symbol], *chain[-1][1:])]
            for chain, symbol in zip(debug_frames, symbols, strict=True)
        ]
    functions, function = intern_items(frame[:2] for chain in chains for frame in chain)
    return LocationFrames(
        [
            (escape_control_characters(name), escape_control_characters(file))
            for name, file in functions
        ],
        function,
        np.array([frame[2] for chain in chains for frame in chain], np.int64),
        np.array([len(chain) for chain in chains], np.int64),
    )


def iter_stack_batches(block: Block, rows: SampleRows) -> Iterator[tuple[SampleRows, Ints, Ints]]:
    """Yield `rows` with their stacks' locations and depths, in batches of bounded size."""
    ends = np.cumsum(block.tree.compute_depths()[rows.node], dtype=np.int64)
    split_indices = np.searchsorted(ends, np.arange(_FRAMES_PER_BATCH, ends[-1], _FRAMES_PER_BATCH))
    for row_indices in np.split(np.arange(len(rows)), split_indices):
        batch = rows.filter_rows(row_indices)
        yield batch, *block.tree.expand_paths(batch.node)


def lookup_start_lines(execution: QueryExecution, export_block: ExportBlock) -> Ints:
    """Return the start line of each frame's function: 0 if unknown, or if frames have no lines."""
    block, frames = export_block.block, export_block.frames
    if not (execution.profile.stack_filter.inline and export_block.has_offsets):
        return np.zeros_like(frames.line)
    start_lines: list[int] = []
    for image, span in zip(block.images, block.get_image_spans(), strict=True):
        debug_info = execution.get_debug_info(export_block.session, image)
        chains = debug_info.lookup_start_lines(block.location_offset[span])
        for chain, frame_count in zip(chains, frames.counts[span].tolist(), strict=True):
            start_lines += chain if len(chain) == frame_count else [0] * frame_count
    return np.array(start_lines, np.int64)
