"""Converting a foreign profile into symbolized, encoded session data."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing

from opstore.encoding.encode import EncodedSegment, encode_block
from opstore.errors import FormatError
from opstore.importer.identity import compute_input_id, compute_sample_checksum
from opstore.profile.block import Block
from opstore.profile.merge import BlockAccumulator
from opstore.readers.base import ReadOptions
from opstore.readers.detect import create_reader
from opstore.readers.input import Input
from opstore.readers.perfdata.reader import PerfReader
from opstore.store.session_data import SessionData
from opstore.symbolize.symbolizer import Symbolizer
lazy from opstore.store.blobs import BlobWriter


def convert_input(
    source: Input,
    options: ReadOptions,
    blob_writer: BlobWriter | None,
    is_live: bool,
    examined_sources: set[str] | None = None,
) -> dict[int, SessionData]:
    """Return the session data of each epoch that has samples, by epoch number.

    The paths at which source files were looked for are added to `examined_sources`.
    """
    reader = create_reader(source, options)
    reader.host.ended_at = reader.host.ended_at or source.modified_at
    accumulators: dict[int, BlockAccumulator] = defaultdict(BlockAccumulator)
    segments: dict[int, list[EncodedSegment]] = defaultdict(list)

    checksums: dict[int, int] = defaultdict(int)

    def encode_blocks(epoch: int, blocks: Iterable[Block]) -> None:
        for block in blocks:
            segments[epoch].append(
                encode_block(symbolizer.symbolize_block(block), with_address_ranges=is_live)
            )

    symbolizer = Symbolizer(
        reader.host,
        options.search_paths,
        blob_writer,
        needs_sources="sources" not in options.unused_details,
    )
    with closing(symbolizer):
        if isinstance(reader, PerfReader):
            reader.open_image_files = symbolizer.open_image_files
        for epoch, block in reader.read_blocks():
            symbolizer.prefetch_images(block.images)
            checksums[epoch] += compute_sample_checksum(block)
            encode_blocks(epoch, accumulators[epoch].add_block(block))
            for past_epoch in [number for number in accumulators if number < epoch - 2]:
                encode_blocks(past_epoch, accumulators.pop(past_epoch).drain_blocks())
        for epoch, accumulator in accumulators.items():
            encode_blocks(epoch, accumulator.drain_blocks())
    if examined_sources is not None:
        examined_sources |= symbolizer.files.examined_sources
    if (clock_offset := reader.get_clock_offset()) is not None:
        for epoch_segments in segments.values():
            epoch_segments[:] = [
                segment.with_start_date(clock_offset) for segment in epoch_segments
            ]
    epochs = {
        epoch: SessionData(reader.build_metadata(epoch), segments[epoch])
        for epoch in sorted(segments)
    }
    if not any(session_data.count_samples() for session_data in epochs.values()):
        raise FormatError("it holds no samples")
    for epoch, session_data in epochs.items():
        metadata = session_data.base_metadata
        input_id = compute_input_id(
            metadata,
            reader.host,
            reader.get_time_span(epoch),
            checksums[epoch],
        )
        session_data.base_metadata = metadata._replace(
            inputs=frozendict({input_id: session_data.count_samples()}),
            program=metadata.program or session_data.find_top_command(),
        )
    return epochs
