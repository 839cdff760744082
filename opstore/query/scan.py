"""Reading the selected samples as blocks, reduced to what a query needs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from opstore.profile.block import Block
from opstore.profile.merge import compact_blocks
from opstore.profile.transform import drop_stacks, project_contexts
from opstore.query.block_filter import (
    filter_by_image,
    filter_by_symbol,
    filter_stacks,
)
from opstore.query.session_groups import group_sessions
lazy from opstore.encoding.segment import Segment
lazy from opstore.query.execution import QueryExecution
lazy from opstore.store.session import Session


class Projection(NamedTuple):
    """The parts of the samples that a query needs. Fewer parts let more rows be merged."""

    fields: Collection[str] | None = None
    """The fields of contexts to keep, or None for all."""
    expand: bool = False
    """Whether inlined calls become frames, and locations whole functions."""
    by_image: bool = True
    """Whether samples must be in the selected images."""
    stacks: bool = True
    symbols: set[str] | None = None
    """If given, samples must be in one of these."""
    times: bool = False
    """Whether rows keep their timeline, on the axis of their session."""


def scan_blocks(
    execution: QueryExecution,
    expand: bool = False,
    by_image: bool = True,
    fields: Sequence[str] | None = None,
    times: bool = False,
) -> Iterator[tuple[Session, Block]]:
    """Yield the selected samples. With `expand` and --inline, each location is a function.

    With `fields`, contexts hold only those, and a block may be the sum of several sessions.
    With `times`, rows have their timeline, and a block is of one session.
    Callers must not modify the blocks.
    """
    projection = Projection(
        fields, expand and execution.profile.stack_filter.inline, by_image, times=times
    )
    merge = fields is not None
    for group in group_sessions(execution.profile.sessions, merge and not times):
        segments = ((session, segment) for session in group for segment in session.open_segments())
        for block in scan_segments(execution, group[0], segments, projection, merge):
            yield group[0], block
    execution.finish_scan()


def scan_segments(
    execution: QueryExecution,
    session: Session,
    segments: Iterable[tuple[Session, Segment]],
    projection: Projection,
    merge: bool,
) -> Iterator[Block]:
    """Yield the filtered blocks of `segments`; with `merge`, summed so that locations are unique.

    Each segment comes with its own session. `session` represents them all, as in `group_sessions`.
    """
    sample_filter = execution.profile.sample_filter

    def apply_projection(block: Block) -> Block:
        block = filter_by_image(block, sample_filter.images) if projection.by_image else block
        block = block if projection.symbols is None else filter_by_symbol(block, projection.symbols)
        return block if projection.stacks else drop_stacks(block)

    blocks: Iterator[Block] = (
        sample_filter.read_block(owner, segment, projection.times) for owner, segment in segments
    )
    if (fields := projection.fields) is not None:
        blocks = (project_contexts(block, fields) for block in blocks)
    # Stack filters move samples from one symbol or image to another, so they go first.
    if not execution.profile.stack_filter.is_active:
        blocks = map(apply_projection, blocks)
    if merge:
        blocks = _merge_blocks(blocks)
    if execution.profile.stack_filter.is_active or projection.expand:
        blocks = (filter_stacks(execution, session, block, projection.expand) for block in blocks)
    return map(apply_projection, blocks) if execution.profile.stack_filter.is_active else blocks


def _merge_blocks(blocks: Iterator[Block]) -> Iterator[Block]:
    first_blocks = list(islice(blocks, 2))
    if len(first_blocks) < 2:
        return iter(first_blocks)
    return compact_blocks(
        chain(
            [_prepare_for_merge(block) for block in first_blocks], map(_prepare_for_merge, blocks)
        )
    )


def key_images_by_source(block: Block) -> Block:
    """Return `block` with images that merge only if their symbols have one source."""
    images = [image._replace(key=image.key + image.source.origin) for image in block.images]
    return replace(block, images=images)


def _prepare_for_merge(block: Block) -> Block:
    """Key images as the stored summaries do, and merge duplicate rows."""
    return replace(key_images_by_source(block), rows=block.rows.merge_duplicate_rows())
