"""The tables that the profiles of one OpenTelemetry message share."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from opentelemetry.proto.profiles.v1development.profiles_pb2 import Stack

from opstore.convert.presymbolized import PresymbolizedLocations, create_mapped_image
from opstore.errors import FormatError
from opstore.model.context import LabelValue, format_label_values
from opstore.model.frame import UNKNOWN
from opstore.model.image import Image
from opstore.profile.arrays import Ints, compute_run_starts
from opstore.proto.otlp import ATTRIBUTE_BY_CONTEXT_FIELD, BUILD_ID_ATTRIBUTE
from opstore.proto.wire_reader import Messages
from opstore.readers.pprof import IdTable

type Labels = dict[str, list[LabelValue]]

_CONTEXT_FIELD_BY_ATTRIBUTE = {key: field for field, key in ATTRIBUTE_BY_CONTEXT_FIELD.items()}
# A session never stores command arguments or the environment.
_OMITTED_PREFIXES = ("process.command", "process.environment_variable", "container.command")


def check_indexes(indexes: Ints, table_size: int, entry_type: str) -> Ints:
    """Return `indexes`, or raise `FormatError` if one is outside its table."""
    if len(invalid_indexes := indexes[(indexes < 0) | (indexes >= table_size)]):
        raise FormatError(f"it lacks the {entry_type} {invalid_indexes[0]}")
    return indexes


class Dictionary:
    """A decoded ProfilesDictionary. `locations` and `depths` are its stacks, none of them empty."""

    def __init__(self, message: Any, default_image_key: str, mapped_at: int) -> None:
        self._message = message
        self.strings = IdTable("string", enumerate(message.string_table))
        self._attributes = IdTable("attribute", enumerate(message.attribute_table))
        self.presymbolized = PresymbolizedLocations()
        self._add_locations(default_image_key, mapped_at)
        stacks = Messages.from_encoded(message.stack_table)
        locations, depths = stacks.decode_repeated_numbers(Stack.LOCATION_INDICES_FIELD_NUMBER)
        location_count = len(message.location_table)
        check_indexes(locations, location_count, "location")
        self.locations = np.insert(
            locations, compute_run_starts(depths)[depths == 0], location_count
        )
        self.depths = np.maximum(depths, 1)

    def decode_attributes(self, indexes: Iterable[int]) -> Labels:
        """Return the attributes at `indexes` of the attribute table, as labels."""
        entries = (self._attributes[index] for index in indexes)
        return self._build_labels(
            (self.strings[entry.key_strindex], entry.value, self.strings[entry.unit_strindex])
            for entry in entries
        )

    def decode_resource(self, attributes: Sequence[Any]) -> Labels:
        """Return a resource's `attributes` as labels."""
        return self._build_labels(
            (entry.key or self.strings[entry.key_strindex], entry.value, "") for entry in attributes
        )

    def _build_labels(self, entries: Iterable[tuple[str, Any, str]]) -> Labels:
        return {
            _CONTEXT_FIELD_BY_ATTRIBUTE.get(key, key): values
            for key, value, unit in entries
            if key
            and not key.startswith(_OMITTED_PREFIXES)
            and (values := self._decode_value(value, unit))
        }

    def _decode_value(self, value: Any, unit: str) -> list[LabelValue]:
        match value.WhichOneof("value"):
            case "string_value":
                return [value.string_value]
            case "string_value_strindex":
                return [self.strings[value.string_value_strindex]]
            case "int_value":
                return [[value.int_value, unit]]
            case "bool_value" | "double_value" as field_name:
                return [json.dumps(getattr(value, field_name))]
            case "bytes_value":
                return [value.bytes_value.hex()]
            case "array_value":
                return [
                    item
                    for entry in value.array_value.values
                    for item in self._decode_value(entry, unit)
                ]
        return []

    def _add_locations(self, default_image_key: str, mapped_at: int) -> None:
        """Add the table's locations, then one for empty stacks."""
        message, strings = self._message, self.strings
        functions = IdTable("function", [(0, ("", ""))])
        for index, function in enumerate(message.function_table):
            name = strings[function.name_strindex or function.system_name_strindex]
            functions[index] = name, strings[function.filename_strindex]
        mappings = IdTable("mapping", [(0, (Image(UNKNOWN, "unknown"), 0))])
        for index, mapping in enumerate(message.mapping_table):
            if path := strings[mapping.filename_strindex]:
                labels = self.decode_attributes(mapping.attribute_indices)
                build_id = format_label_values(labels.get(BUILD_ID_ATTRIBUTE, ""))
                image = create_mapped_image(path, build_id, default_image_key, mapped_at)
                mappings[index] = image, mapping.memory_start - mapping.file_offset
            else:
                mappings[index] = Image(UNKNOWN, "unknown"), 0
        named_mappings = {entry.mapping_index for entry in message.location_table if entry.lines}
        for entry in message.location_table:
            image, bias = mappings[entry.mapping_index]
            frames = [(*functions[line.function_index], line.line) for line in entry.lines]
            has_names = entry.mapping_index in named_mappings
            self.presymbolized.add_mapped_location(
                image, entry.address - bias, entry.address, frames if has_names else None
            )
        self.presymbolized.add_location(UNKNOWN, [])
