"""pprof's gzipped protobuf. The library encodes the small tables, numpy the samples and locations."""

from collections import Counter
from collections.abc import Iterator
from gzip import GzipFile

import numpy as np

from opstore.encoding.schema import load_json
from opstore.export.events import list_sampled_events, require_samples
from opstore.export.parts import (
    ExportBlock,
    iter_export_blocks,
    iter_stack_batches,
    lookup_start_lines,
)
from opstore.model.context import CONTEXT_FIELDS, NO_CONTEXT, Context
from opstore.model.image import Image
from opstore.profile.arrays import Addresses, GroupBy, Ints, sum_by_id
from opstore.proto import pprof
from opstore.proto.wire_writer import (
    ByteRows,
    encode_delimited_field,
    encode_number_field,
    encode_varints,
)
from opstore.query.addresses import get_location_addresses
from opstore.store.files import open_output_file
from opstore.table import escape_control_characters
lazy from opstore.query.execution import QueryExecution

# Field numbers, by the message that they are in.
_PROFILE_SAMPLE, _PROFILE_LOCATION = 2, 4
_SAMPLE_LOCATIONS, _SAMPLE_VALUES = 1, 2
_LOCATION_ID, _LOCATION_MAPPING, _LOCATION_ADDRESS, _LOCATION_LINE = 1, 2, 3, 4
_LINE_FUNCTION, _LINE_NUMBER = 1, 2
_MAX_ADDRESS, _MAX_NANOSECONDS = 2**64 - 1, 2**63 - 1


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write every selected event to `path` as one gzipped `Profile` message."""
    encoder = _Encoder(execution)
    with open_output_file(path, force) as file, GzipFile("", "wb", 1, file, mtime=0) as gzip_file:
        # Protobuf parsers merge concatenated messages.
        gzip_file.write(encoder.encode_header())
        for export_block in iter_export_blocks(execution):
            for rows in encoder.encode_block(export_block):
                gzip_file.write(rows.data.data)
        gzip_file.write(encoder.encode_tables())


class _Encoder:
    def __init__(self, execution: QueryExecution) -> None:
        self._execution = execution
        self._events = list_sampled_events(execution)
        self._strings = {"": 0}
        self._functions: dict[tuple[str, str, int], int] = {}
        self._mappings: dict[tuple[str, str, str, int, int, int], int] = {}
        self._samples_by_mapping: Counter[int] = Counter()
        self._location_count = 0

    def _intern_string(self, text: str) -> int:
        return self._strings.setdefault(escape_control_characters(text), len(self._strings))

    def encode_header(self) -> bytes:
        """Encode the time range and two sample types per event: sample count and summed period."""
        message = pprof.Profile()
        for event in self._events:
            is_only_event = len(self._events) == 1 and event.name != "samples"
            count_type = "samples" if is_only_event else f"{event.name}_samples"
            for name, unit in ((count_type, "count"), (event.name, event.unit)):
                message.sample_type.add(
                    type=self._intern_string(name), unit=self._intern_string(unit)
                )
        first_event, session_metadata = (
            self._events[0],
            [session.metadata for session in self._execution.profile.sessions],
        )
        message.period_type.CopyFrom(message.sample_type[1])
        defaults = {metadata.default_event for metadata in session_metadata}
        default_type = self._strings.get(defaults.pop()) if len(defaults) == 1 else None
        is_exported = any(entry.type == default_type for entry in message.sample_type)
        message.default_sample_type = default_type if is_exported else message.period_type.type
        message.period = first_event.period // max(first_event.samples, 1)
        profile = self._execution.profile
        periods = list(map(profile.get_selected_period, profile.sessions))
        message.time_nanos = _convert_to_nanoseconds(min(started for started, _ in periods))
        message.duration_nanos = _convert_to_nanoseconds(sum(seconds for _, seconds in periods))
        return bytes(message.SerializeToString())

    def encode_block(self, export_block: ExportBlock) -> Iterator[ByteRows]:
        """Encode the block's samples, then its locations."""
        block, first_id = export_block.block, self._location_count + 1
        self._location_count += len(block.location_offset)
        labels = ByteRows.from_strings([self._encode_labels(context) for context in block.contexts])
        index_by_event = {event.name: index for index, event in enumerate(self._events)}
        event_indices = np.array([index_by_event.get(event.name, 0) for event in block.events])
        for rows, locations, depths in iter_stack_batches(block, block.rows):
            values = np.zeros((len(rows), len(index_by_event), 2), np.int64)
            pairs = np.column_stack((rows.samples, rows.period))
            values[np.arange(len(rows)), event_indices[rows.event]] = pairs
            widths = np.full(len(rows), 2 * len(index_by_event))
            yield encode_delimited_field(
                _PROFILE_SAMPLE,
                encode_delimited_field(
                    _SAMPLE_LOCATIONS, encode_varints(locations + first_id).join_runs(depths)
                ),
                encode_delimited_field(
                    _SAMPLE_VALUES, encode_varints(values.ravel()).join_runs(widths)
                ),
                labels.take_rows(rows.context),
            )
        yield self._encode_locations(export_block, first_id)

    def _encode_labels(self, context: Context) -> bytes:
        fields = zip(CONTEXT_FIELDS[:-1], context, NO_CONTEXT, strict=False)
        labels = load_json(context.labels.encode()) if context.labels else {}
        for key, value, default in fields:
            if value != default:
                # Readers drop a zero that has no unit.
                labels[key] = [[value, "" if value else key]] if isinstance(value, int) else value
        sample = pprof.Profile().sample.add()
        for key, values in labels.items():
            for value in values if isinstance(values, list) else [values]:
                label = sample.label.add(key=self._intern_string(key))
                match value:
                    case [int(number), str(unit)] if abs(number) < 2**63:
                        label.num, label.num_unit = number, self._intern_string(unit)
                    case _:
                        label.str = self._intern_string(str(value))
        return bytes(sample.SerializeToString())

    def _encode_locations(self, export_block: ExportBlock, first_id: int) -> ByteRows:
        block, frames, function_ids = export_block.block, export_block.frames, self._functions
        location_count = len(block.location_offset)
        addresses = (
            get_location_addresses(block)
            if export_block.has_offsets
            else np.zeros(location_count, np.uint64)
        )
        samples = sum_by_id(block.get_leaf_locations(), block.rows.samples, location_count)
        mappings = np.empty(location_count, np.int64)
        for image, span in zip(block.images, block.get_image_spans(), strict=True):
            mappings[span] = self._assign_mapping_ids(image, addresses[span])
            if image.kind == "file" and ".so" not in image.name and span.start < span.stop:
                self._samples_by_mapping[int(mappings[span.start])] += int(samples[span].sum())
        start_lines = lookup_start_lines(self._execution, export_block)
        groups = GroupBy(frames.function, start_lines)
        keys = zip(
            frames.function[groups.first_rows].tolist(),
            start_lines[groups.first_rows].tolist(),
            strict=True,
        )
        functions = np.array(
            [
                function_ids.setdefault(
                    (*frames.functions[index], start_line), len(function_ids) + 1
                )
                for index, start_line in keys
            ]
        )
        lines = encode_delimited_field(
            _LOCATION_LINE,
            encode_number_field(_LINE_FUNCTION, functions[groups.get_group_ids()]),
            encode_number_field(_LINE_NUMBER, frames.line),
        )
        return encode_delimited_field(
            _PROFILE_LOCATION,
            encode_number_field(_LOCATION_ID, np.arange(first_id, first_id + location_count)),
            encode_number_field(_LOCATION_MAPPING, mappings),
            encode_number_field(_LOCATION_ADDRESS, addresses),
            lines.join_runs(frames.counts),
        )

    def _assign_mapping_ids(self, image: Image, addresses: Addresses) -> Ints:
        """Map each load segment at its link-time address, so that addresses are objdump's."""
        ids = np.zeros(len(addresses), np.int64)
        for offset, size, start in (*image.segments, (0, _MAX_ADDRESS, 0)):
            limit = min(start + size, _MAX_ADDRESS)
            in_segment = (
                (ids == 0) & (addresses >= start) & (addresses <= limit - (size < _MAX_ADDRESS))
            )
            if in_segment.any():
                key = (
                    image.name,
                    image.build,
                    image.build_id,
                    start,
                    limit,
                    offset,
                )
                ids[in_segment] = self._mappings.setdefault(key, len(self._mappings) + 1)
        return ids

    def encode_tables(self) -> bytes:
        """Encode the mappings, functions and strings. Call this after the last block."""
        require_samples(self._location_count)
        message, inline = pprof.Profile(), self._execution.profile.stack_filter.inline
        # Readers take the first mapping for the main program.
        for key, id in sorted(
            self._mappings.items(), key=lambda item: -self._samples_by_mapping[item[1]]
        ):
            name, _, build_id, start, limit, offset = key
            message.mapping.add(
                id=id,
                memory_start=start,
                memory_limit=limit,
                file_offset=offset,
                filename=self._intern_string(name),
                build_id=self._intern_string(build_id),
                has_functions=True,
                has_filenames=inline,
                has_line_numbers=inline,
                has_inline_frames=inline,
            )
        for (name, file, start_line), id in self._functions.items():
            message.function.add(
                id=id,
                name=self._intern_string(name),
                filename=self._intern_string(file),
                start_line=start_line,
            )
        message.string_table.extend(text.encode() for text in self._strings)
        return bytes(message.SerializeToString())


def _convert_to_nanoseconds(seconds: float) -> int:
    return min(max(round(seconds * 1e9), 0), _MAX_NANOSECONDS)
