"""OpenTelemetry's ProfilesData. The library encodes the small tables, numpy the rest."""

from itertools import groupby
from typing import Any

import numpy as np
from opentelemetry.proto.profiles.v1development.profiles_pb2 import Line, Location, Sample, Stack

from opstore.encoding.schema import load_json
from opstore.export.events import list_sampled_events, require_samples
from opstore.export.parts import ExportBlock, iter_export_blocks, iter_stack_batches
from opstore.model.context import NO_CONTEXT, Context
from opstore.model.image import Image
from opstore.model.metadata import Event
from opstore.profile.arrays import Ints, compute_run_starts
from opstore.profile.block import Block
from opstore.proto.otlp import (
    ATTRIBUTE_BY_CONTEXT_FIELD,
    BUILD_ID_ATTRIBUTE,
    HOST_ATTRIBUTE,
    build_profiles_class,
)
from opstore.proto.wire_writer import (
    ByteRows,
    encode_delimited_field,
    encode_number_field,
    encode_varints,
    join_columns,
)
from opstore.query.addresses import get_location_addresses
from opstore.store.files import open_output_file
from opstore.table import escape_control_characters
from opstore.version import __version__
lazy from opstore.query.execution import QueryExecution
lazy from opstore.store.session import Session

_ProfilesData = build_profiles_class("Sample", "Stack", "Location")
_MAX_ADDRESS, _MAX_NANOSECONDS = 2**64 - 1, 2**62


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write a resource for each session, with two profiles per event: sample counts, then periods."""
    list_sampled_events(execution)
    with open_output_file(path, force) as file:
        encoder = _Encoder()
        for session, blocks in groupby(iter_export_blocks(execution), lambda block: block.session):
            encoder.start_session(session, *execution.profile.get_selected_period(session))
            for block in blocks:
                encoder.add_block(block)
        file.write(encoder.serialize_message())


def _split_rows(rows: ByteRows) -> list[bytes]:
    starts, data = compute_run_starts(rows.sizes), rows.data.tobytes()
    slices = map(slice, starts.tolist(), (starts + rows.sizes).tolist(), strict=True)
    return list(map(data.__getitem__, slices))


class _Encoder:
    def __init__(self) -> None:
        self._message = _ProfilesData()
        # Entry 0 of each table stands for no value.
        self._dictionary = dictionary = self._message.dictionary
        for table in (
            dictionary.mapping_table,
            dictionary.function_table,
            dictionary.link_table,
            dictionary.attribute_table,
        ):
            table.add()
        self._strings = {"": 0}
        self._locations, self._stacks = {b"": 0}, {b"": 0}
        self._functions = {("", ""): 0}
        self._mappings: dict[tuple[str, str, str], int] = {}
        self._attributes: dict[tuple[str, str], int] = {}
        self._profiles: dict[Event, tuple[Any, Any]] = {}
        self._scope: Any = None
        self._time_fields: dict[str, int] = {}

    def start_session(self, session: Session, started: float, seconds: float) -> None:
        """Add the resource that the following blocks belong to."""
        resource = self._message.resource_profiles.add()
        if host := session.metadata.host:
            attribute = resource.resource.attributes.add(key=HOST_ATTRIBUTE)
            attribute.value.string_value = escape_control_characters(host)
        self._scope = resource.scope_profiles.add()
        self._scope.scope.name, self._scope.scope.version = "opstore", __version__
        self._profiles = {}
        self._time_fields = {
            name: min(max(round(value * 1e9), 0), _MAX_NANOSECONDS)
            for name, value in (("time_unix_nano", started), ("duration_nano", seconds))
        }

    def add_block(self, export_block: ExportBlock) -> None:
        """Add the samples, stacks and locations of a block."""
        block = export_block.block
        rows, stack_ids = (
            block.rows,
            self._intern_stacks(block, self._intern_locations(export_block)),
        )
        attributes = ByteRows.from_strings(list(map(self._encode_context, block.contexts)))
        for event_id in np.unique(rows.event).tolist():
            selected = np.flatnonzero(rows.event == event_id)
            identities = join_columns(
                encode_number_field(Sample.STACK_INDEX_FIELD_NUMBER, stack_ids[selected]),
                attributes.take_rows(rows.context[selected]),
            )
            profiles = self._get_profiles(block.events[event_id])
            for profile, values in zip(profiles, (rows.samples, rows.period), strict=True):
                encoded = encode_delimited_field(
                    Sample.VALUES_FIELD_NUMBER, encode_varints(values[selected])
                )
                profile.samples.extend(_split_rows(join_columns(identities, encoded)))

    def serialize_message(self) -> bytes:
        """Complete the dictionary, and return the message."""
        require_samples(len(self._stacks) - 1)
        self._dictionary.location_table.extend(self._locations)
        self._dictionary.stack_table.extend(self._stacks)
        for name, file in list(self._functions)[1:]:
            self._dictionary.function_table.add(
                name_strindex=self._intern_string(name), filename_strindex=self._intern_string(file)
            )
        self._dictionary.string_table.extend(self._strings)
        return bytes(self._message.SerializeToString())

    def _get_profiles(self, event: Event) -> tuple[Any, Any]:
        if event not in self._profiles:
            count_name = f"{event.name}_samples"
            self._profiles[event] = (
                self._add_profile(count_name, "count"),
                self._add_profile(*event),
            )
        return self._profiles[event]

    def _add_profile(self, name: str, unit: str) -> Any:
        profile = self._scope.profiles.add(**self._time_fields)
        profile.sample_type.type_strindex = self._intern_string(name)
        profile.sample_type.unit_strindex = self._intern_string(unit)
        return profile

    def _intern_string(self, text: str) -> int:
        return self._strings.setdefault(escape_control_characters(text), len(self._strings))

    def _intern_attribute(self, key: str, values: list[Any]) -> int:
        if (identity := (key, repr(values))) not in self._attributes:
            self._attributes[identity] = len(self._attributes) + 1
            attribute = self._dictionary.attribute_table.add(key_strindex=self._intern_string(key))
            for value in values:
                target = (
                    attribute.value
                    if len(values) == 1
                    else attribute.value.array_value.values.add()
                )
                match value:
                    case [int(number), str(unit)] if abs(number) < 2**63:
                        target.int_value, attribute.unit_strindex = (
                            number,
                            self._intern_string(unit),
                        )
                    case _:
                        target.string_value = escape_control_characters(str(value))
        return self._attributes[identity]

    def _encode_context(self, context: Context) -> bytes:
        labels = load_json(context.labels.encode()) if context.labels else {}
        for field, key in ATTRIBUTE_BY_CONTEXT_FIELD.items():
            if (value := getattr(context, field)) != getattr(NO_CONTEXT, field):
                labels[key] = [[value, ""]] if isinstance(value, int) else value
        indexes = [
            self._intern_attribute(key, values if isinstance(values, list) else [values])
            for key, values in labels.items()
        ]
        return Sample(attribute_indices=indexes).SerializeToString()

    def _intern_mapping(self, image: Image) -> int:
        """Map the whole file at address 0, so that an address is a file offset."""
        if (key := (image.name, image.build, image.build_id)) not in self._mappings:
            self._mappings[key] = len(self._mappings) + 1
            mapping = self._dictionary.mapping_table.add(
                memory_limit=_MAX_ADDRESS, filename_strindex=self._intern_string(image.name)
            )
            if image.build_id:
                mapping.attribute_indices.append(
                    self._intern_attribute(BUILD_ID_ATTRIBUTE, [image.build_id])
                )
        return self._mappings[key]

    def _intern_locations(self, export_block: ExportBlock) -> Ints:
        block, frames = export_block.block, export_block.frames
        addresses = np.zeros(len(block.location_offset), np.uint64)
        if export_block.has_offsets:
            is_file = np.array([image.kind == "file" for image in block.images])[
                block.location_image
            ]
            addresses = np.where(
                is_file, block.location_offset.astype(np.uint64), get_location_addresses(block)
            )
        mappings = np.array([self._intern_mapping(image) for image in block.images])
        functions = np.array(
            [self._functions.setdefault(key, len(self._functions)) for key in frames.functions]
        )
        lines = encode_delimited_field(
            Location.LINES_FIELD_NUMBER,
            encode_number_field(Line.FUNCTION_INDEX_FIELD_NUMBER, functions[frames.function]),
            encode_number_field(Line.LINE_FIELD_NUMBER, frames.line),
        )
        encoded = join_columns(
            encode_number_field(
                Location.MAPPING_INDEX_FIELD_NUMBER, mappings[block.location_image]
            ),
            encode_number_field(Location.ADDRESS_FIELD_NUMBER, addresses),
            lines.join_runs(frames.counts),
        )
        return _intern_rows(self._locations, encoded)

    def _intern_stacks(self, block: Block, location_ids: Ints) -> Ints:
        """Return the stack index of each row of `block`."""
        _, first_rows, node_ids = np.unique(block.rows.node, return_index=True, return_inverse=True)
        stack_ids: list[Ints] = []
        for _, locations, depths in iter_stack_batches(block, block.rows.filter_rows(first_rows)):
            if len(depths):
                indexes = encode_varints(location_ids[locations]).join_runs(depths)
                encoded = encode_delimited_field(Stack.LOCATION_INDICES_FIELD_NUMBER, indexes)
                stack_ids.append(_intern_rows(self._stacks, encoded))
        ids_by_node: Ints = np.concatenate(stack_ids)
        return ids_by_node[node_ids]


def _intern_rows(table: dict[bytes, int], rows: ByteRows) -> Ints:
    """Return the index of each of `rows` in `table`, to which new ones are added."""
    return np.array([table.setdefault(row, len(table)) for row in _split_rows(rows)], np.int32)
