"""Reads a pprof profile: its tables through the protobuf library, and its samples as arrays."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from opstore.convert.presymbolized import PresymbolizedLocations, create_mapped_image
from opstore.errors import FormatError
from opstore.model.context import NO_ID, Context, LabelValue, format_label_values
from opstore.model.frame import UNKNOWN
from opstore.model.image import Image
from opstore.model.metadata import Event
from opstore.profile.arrays import GroupBy, Ints, compute_run_starts, expand_ranges
from opstore.profile.block import Block
from opstore.proto.pprof import build_profile_class
from opstore.proto.wire_reader import Messages
from opstore.readers.base import Probe, Reader
from opstore.readers.input import Input

_Profile = build_profile_class(raw_message="Sample")
_PROFILE_TAGS = b"\x0a\x12\x1a\x22\x2a\x32\x38\x40\x48\x50\x5a\x60\x68\x6a\x70\x78"
_LOCATION_IDS, _VALUES, _LABELS = 1, 2, 3
_KEY, _TEXT, _NUMBER, _UNIT = 1, 2, 3, 4
_MAX_BYTES = 2**31 - 1  # The protobuf message size limit.
_SAMPLE_COUNT = re.compile(r"(.+[_ :-])?samples?")


def is_sample_count_type(name: str, unit: str) -> bool:
    """Return whether the sample type with this `name` and `unit` counts samples."""
    return unit == "count" and bool(_SAMPLE_COUNT.fullmatch(name))


class IdTable[Value](dict[int, Value]):
    """One of the profile's tables. Looking up an undefined id raises `FormatError`."""

    def __init__(self, entry_type: str, entries: Iterable[tuple[int, Value]] = ()) -> None:
        super().__init__(entries)
        self._entry_type = entry_type

    def __missing__(self, entry_id: int) -> Value:
        raise FormatError(f"it lacks the {self._entry_type} {entry_id}")


def detect_reader(probe: Probe) -> Reader | None:
    """Return a reader if the input's first byte is the tag of a Profile field."""
    return PprofReader(probe.source) if probe.source.prefix[0] in _PROFILE_TAGS else None


class PprofReader(Reader):
    """Reads a pprof profile. Each sample type other than a sample count is an event."""

    batch_samples = 200_000

    def __init__(self, source: Input) -> None:
        super().__init__()
        self._source = source
        self._presymbolized = PresymbolizedLocations()
        self._profile: Any = None
        self._strings = IdTable[str]("string")
        self._omitted_indexes: set[int] = set()

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield one block for every `batch_samples` samples, all in epoch 0."""
        self._profile = profile = self._parse_profile()
        self._strings = IdTable("string", enumerate(map(os.fsdecode, profile.string_table)))
        start_time, duration = (
            max(profile.time_nanos, 0) / 1e9,
            max(profile.duration_nanos, 0) / 1e9,
        )
        self.metadata = self.metadata._replace(
            started=start_time,
            ended=start_time and start_time + duration,
            duration=duration,
            calls="stacks",
            # With no stated default, pprof shows the last sample type.
            default_event=self._strings[
                profile.default_sample_type or profile.sample_type[-1].type
            ],
        )
        if profile.mapping:
            program = os.path.basename(self._strings[profile.mapping[0].filename])
            self.metadata = self.metadata._replace(program=program)
        location_ids = self._add_locations()
        batches = [
            Messages.from_encoded(profile.sample[start : start + self.batch_samples])
            for start in range(0, len(profile.sample), self.batch_samples)
        ]
        batch_values = list(map(self._decode_values, batches))
        self._omit_negative_types(batch_values)
        while batches:
            yield 0, self._build_block(batches.pop(0), batch_values.pop(0), location_ids)

    def _parse_profile(self) -> Any:
        data = bytearray()
        while len(data) <= _MAX_BYTES and (chunk := self._source.read(1 << 22)):
            data += chunk
        if len(data) > _MAX_BYTES:
            raise FormatError("it is larger than pprof's limit of 2 GB")
        try:
            profile = _Profile.FromString(memoryview(data))
        except DecodeError:
            profile = _Profile()
        if profile.string_table[:1] != [b""] or not profile.sample_type:
            raise FormatError("it is not a profile that opstore knows, or is a damaged pprof file")
        return profile

    def _add_locations(self) -> Ints:
        """Add the profile's locations, then one for empty stacks. Return the pprof ids."""
        profile, strings, presymbolized = self._profile, self._strings, self._presymbolized
        functions = IdTable("function", [(0, ("", ""))])
        for function in profile.function:
            name = strings[function.name or function.system_name]
            functions[function.id] = name, strings[function.filename]
        images = IdTable("mapping", [(0, Image(UNKNOWN, "unknown"))])
        images.update(
            (mapping_id.id, self._build_image(mapping_id)) for mapping_id in profile.mapping
        )
        biases = {
            mapping.id: mapping.memory_start - mapping.file_offset for mapping in profile.mapping
        }
        locations = [
            (
                entry.id,
                entry.mapping_id,
                entry.address,
                [(*functions[line.function_id], line.line) for line in entry.line],
            )
            for entry in profile.location
        ]
        symbolized_mapping_ids = {mapping_id for _, mapping_id, _, frames in locations if frames}
        for _, mapping_id, address, frames in locations:
            image, offset = images[mapping_id], address - biases.get(mapping_id, 0)
            has_names = mapping_id in symbolized_mapping_ids
            presymbolized.add_mapped_location(image, offset, address, frames if has_names else None)
        presymbolized.add_location(UNKNOWN, [])
        return np.array([entry[0] for entry in locations], np.uint64).view(np.int64)

    def _build_image(self, mapping: Any) -> Image:
        path, build_id = self._strings[mapping.filename], self._strings[mapping.build_id]
        mapped_at = max(self._profile.time_nanos, 0)
        return create_mapped_image(path, build_id, self.metadata.id, mapped_at)

    def _decode_values(self, samples: Messages) -> Ints:
        """Return a matrix with a row for each sample type and a column for each sample."""
        values, value_counts = samples.decode_repeated_numbers(_VALUES)
        type_count = len(self._profile.sample_type)
        if len(invalid_counts := value_counts[value_counts != type_count]):
            raise FormatError(
                f"a sample has {invalid_counts[0]} values, "
                f"not one value for each of the {type_count} sample types"
            )
        return values.reshape(-1, type_count).T

    def _omit_negative_types(self, batch_values: list[Ints]) -> None:
        """Omit the sample types that have a negative value, unless all have one."""
        names = [self._strings[entry.type] for entry in self._profile.sample_type]
        negative_indexes = {
            index
            for values in batch_values
            for index in np.flatnonzero(values.min(axis=1) < 0).tolist()
        }
        if 0 < len(negative_indexes) < len(names):
            self._omitted_indexes = negative_indexes
            omitted_names = [names[index] for index in sorted(negative_indexes)]
            note = f"sample types with negative values were omitted: {', '.join(omitted_names)}"
            self.metadata = self.metadata._replace(incomplete=note)
            if self.metadata.default_event in omitted_names:
                self.metadata = self.metadata._replace(default_event="")

    def _build_block(self, samples: Messages, values: Ints, location_ids: Ints) -> Block:
        referenced_ids, depths = samples.decode_repeated_numbers(_LOCATION_IDS)
        locations = np.insert(
            _find_location_indexes(referenced_ids, location_ids),
            compute_run_starts(depths)[depths == 0],
            len(location_ids),
        )
        depths = np.maximum(depths, 1)
        events, sample_counts, periods = zip(*self._iter_event_values(values), strict=True)
        sample_matrix, period_matrix = np.stack(sample_counts), np.stack(periods)
        event_ids, rows = np.nonzero(sample_matrix | period_matrix)
        if not np.array_equal(rows, np.arange(len(depths))):
            locations = locations[expand_ranges(compute_run_starts(depths)[rows], depths[rows])]
        contexts, context_ids = self._decode_contexts(samples)
        return self._presymbolized.build_block(
            list(events),
            locations,
            depths[rows],
            sample_matrix[event_ids, rows],
            period_matrix[event_ids, rows],
            event_ids,
            contexts,
            context_ids[rows],
        )

    def _iter_event_values(self, values: Ints) -> Iterator[tuple[Event, Ints, Ints]]:
        """Yield each event with its sample counts and periods. A count pairs with the next type."""
        profile, strings = self._profile, self._strings
        types = [(strings[entry.type], strings[entry.unit]) for entry in profile.sample_type]
        for index in self._omitted_indexes:
            types[index] = ("", "")
        is_sample_count = [is_sample_count_type(name, unit) for name, unit in types]
        for index, (name, unit) in enumerate(types):
            if index in self._omitted_indexes:
                continue
            is_paired = is_sample_count[index : index + 2] == [True, False]
            if is_paired and index + 1 not in self._omitted_indexes:
                continue
            previous_index = index - 1
            follows_count = is_sample_count[previous_index] or (
                types[previous_index][1] == "count" and unit != "count"
            )
            if index and not is_sample_count[index] and follows_count:
                samples = values[previous_index]
            elif unit == "count":
                samples = values[index]
            elif profile.period > 0 and strings[profile.period_type.unit] == unit:
                samples = -(-values[index] // profile.period)
            else:
                samples = np.sign(values[index])
            yield Event(name or "samples", unit or "count"), samples, values[index]

    def _decode_contexts(self, samples: Messages) -> tuple[list[Context], Ints]:
        labels, counts = samples.decode_messages(_LABELS)
        columns = [labels.decode_number(field) for field in (_KEY, _TEXT, _NUMBER, _UNIT)]
        label_ids = GroupBy(*(column.view(np.uint64) for column in columns)).get_group_ids()
        starts, groups = compute_run_starts(counts), group_equal_runs(label_ids, counts)
        label_table = np.stack(columns, axis=1)
        spans = zip(
            starts[groups.first_rows].tolist(), counts[groups.first_rows].tolist(), strict=True
        )
        return [
            self._build_context(label_table[start : start + count].tolist())
            for start, count in spans
        ], groups.get_group_ids()

    def _build_context(self, rows: list[list[int]]) -> Context:
        values: dict[str, list[LabelValue]] = {}
        for key, text, number, unit in rows:
            value: LabelValue = self._strings[text] if text else [number, self._strings[unit]]
            values.setdefault(self._strings[key], []).append(value)
        return build_label_context(values)


def build_label_context(values: dict[str, list[LabelValue]]) -> Context:
    """Return the context with these labels. Those named like its fields become the fields."""
    labels = {name: format_label_values(entries) for name, entries in values.items()}
    pid, tid, cpu = (
        int(labels.pop(name)) if re.fullmatch(r"\d{1,9}", labels.get(name, "")) else NO_ID
        for name in ("pid", "tid", "cpu")
    )
    comm, cgroup = labels.pop("comm", ""), labels.pop("cgroup", "")
    typed_labels = {
        name: values[name] if any(isinstance(value, list) for value in values[name]) else text
        for name, text in labels.items()
    }
    label_text = json.dumps(typed_labels, sort_keys=True) if labels else ""
    return Context(comm, pid, tid, cpu, cgroup, label_text)


def group_equal_runs(ids: Ints, counts: Ints) -> GroupBy:
    """Group the consecutive runs of `ids`, whose lengths are `counts`, by their content."""
    # Each iteration refines the groups by one more element.
    starts, rows = compute_run_starts(counts), np.flatnonzero(counts)
    prefix_ids = np.zeros(len(counts), np.int64)
    for index in range(int(counts.max())):
        rows = rows[counts[rows] > index]
        prefix_ids[rows] = GroupBy(prefix_ids[rows], ids[starts[rows] + index]).get_group_ids()
    return GroupBy(counts, prefix_ids)


def _find_location_indexes(referenced_ids: Ints, location_ids: Ints) -> Ints:
    """Return the index in `location_ids` of each of `referenced_ids`."""
    if np.array_equal(
        location_ids, np.arange(1, len(location_ids) + 1)
    ):  # The usual, sequential ids.
        indexes = referenced_ids - 1
        is_known = (indexes >= 0) & (indexes < len(location_ids))
    else:
        order = np.argsort(location_ids)
        indexes = order[
            np.searchsorted(location_ids[order], referenced_ids).clip(max=len(location_ids) - 1)
        ]
        is_known = location_ids[indexes] == referenced_ids
    if not is_known.all():
        raise FormatError(f"it lacks the location {referenced_ids[~is_known][0]}")
    return indexes
