"""Reads OpenTelemetry profiles: their tables through opentelemetry-proto, and samples as arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.profiles.v1development.profiles_pb2 import ProfilesData, Sample

from opstore.errors import FormatError
from opstore.model.context import Context, format_label_values
from opstore.model.metadata import Event
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import Ints, compute_run_starts
from opstore.profile.block import MAX_COUNT, Block
from opstore.profile.timeline import build_timeline
from opstore.proto.otlp import HOST_ATTRIBUTE, build_profiles_class
from opstore.proto.wire_reader import Messages
from opstore.readers.base import Reader
from opstore.readers.otlp_dictionary import Dictionary, Labels, check_indexes
from opstore.readers.pprof import build_label_context, group_equal_runs, is_sample_count_type

_ProfilesData = build_profiles_class("Sample", "Stack")
_CHECKED_SAMPLES = 64
_MAX_TIME = 2**62
_OTHER_REVISION = (
    "it is a damaged OpenTelemetry profile, or of another revision than opentelemetry-proto"
)


@dataclass
class _Observations:
    """One profile's values. `stack_ids` and the later columns have a row for each."""

    event: Event
    contexts: list[Context]
    stack_ids: Ints
    context_ids: Ints
    values: Ints
    times: Ints | None

    def has_equal_rows(self, other: _Observations) -> bool:
        """Return whether `other` has values for the same stacks and contexts, in the same order."""
        return (
            np.array_equal(self.stack_ids, other.stack_ids)
            and np.array_equal(self.context_ids, other.context_ids)
            and self.contexts == other.contexts
        )


def _parse_message(message: Any) -> Any:
    try:
        if not isinstance(message, bytes | memoryview):
            parsed = json_format.ParseDict(message, ProfilesData(), ignore_unknown_fields=True)
            message = parsed.SerializeToString()
        data = _ProfilesData.FromString(message)
        # The format is in development, and its revisions give these numbers to other fields.
        for profile in _list_profiles(data):
            for sample in profile.samples[:_CHECKED_SAMPLES]:
                unknown_fields: Any = UnknownFieldSet(Sample.FromString(sample))
                if any(
                    field.field_number in Sample.DESCRIPTOR.fields_by_number
                    for field in unknown_fields
                ):
                    raise FormatError(_OTHER_REVISION)
    except (DecodeError, json_format.ParseError) as error:
        raise FormatError(f"{_OTHER_REVISION}: {error}") from error
    if data.resource_profiles and data.dictionary.string_table[:1] != [""]:
        raise FormatError(_OTHER_REVISION)
    return data


def _list_profiles(data: Any) -> list[Any]:
    scopes = (scope for resource in data.resource_profiles for scope in resource.scope_profiles)
    return [profile for scope in scopes for profile in scope.profiles]


def _decode_observations(profile: Any, dictionary: Dictionary, labels: Labels) -> _Observations:
    samples, strings = Messages.from_encoded(profile.samples), dictionary.strings
    values, value_counts = samples.decode_repeated_numbers(Sample.VALUES_FIELD_NUMBER)
    times, time_counts = samples.decode_repeated_fixed64(Sample.TIMESTAMPS_UNIX_NANO_FIELD_NUMBER)
    counts = np.maximum(value_counts, time_counts)
    is_invalid = (counts == 0) | ((value_counts != time_counts) & (value_counts * time_counts > 0))
    if is_invalid.any():
        row = is_invalid.argmax()
        raise FormatError(
            f"a sample has {value_counts[row]} values and {time_counts[row]} timestamps: {_OTHER_REVISION}"
        )
    all_values = np.ones(counts.sum(), np.int64)
    all_values[np.repeat(value_counts > 0, counts)] = values
    stack_ids = samples.decode_number(Sample.STACK_INDEX_FIELD_NUMBER)
    check_indexes(stack_ids, len(dictionary.depths), "stack")
    indexes, index_counts = samples.decode_repeated_numbers(Sample.ATTRIBUTE_INDICES_FIELD_NUMBER)
    groups = group_equal_runs(indexes.view(np.uint64), index_counts)
    starts = compute_run_starts(index_counts)[groups.first_rows]
    labels = labels | dictionary.decode_attributes(profile.attribute_indices)
    contexts = [
        build_label_context(labels | dictionary.decode_attributes(indexes[start:end].tolist()))
        for start, end in zip(starts, starts + index_counts[groups.first_rows], strict=True)
    ]
    name, unit = (
        strings[profile.sample_type.type_strindex],
        strings[profile.sample_type.unit_strindex],
    )
    has_times = time_counts.all() and times.min() > 0 and times.max() < _MAX_TIME
    return _Observations(
        Event(name or "samples", unit or "count"),
        contexts,
        np.repeat(stack_ids, counts),
        np.repeat(groups.get_group_ids(), counts),
        all_values,
        times if has_times else None,
    )


def _convert_values(
    profile: Any, rows: _Observations, dictionary: Dictionary
) -> tuple[Event, Ints, Ints]:
    """Return the event, sample counts and periods of a profile that is not paired with another."""
    period_type, strings, values = profile.period_type, dictionary.strings, rows.values
    period_event = Event(strings[period_type.type_strindex], strings[period_type.unit_strindex])
    if is_sample_count_type(*rows.event) and profile.period > 0 and all(period_event):
        if np.abs(values).sum(dtype=float) * profile.period >= MAX_COUNT:
            raise FormatError("its periods add up to more than the limit of 2^63")
        return period_event, values, values * profile.period
    if rows.event.unit == "count":
        return rows.event, values, values
    if rows.times is None and profile.period > 0 and period_event.unit == rows.event.unit:
        return rows.event, -(-values // profile.period), values
    return rows.event, np.sign(values), values


class OtlpReader(Reader):
    """Reads ProfilesData messages, each serialized or a JSON object."""

    def __init__(self, messages: list[Any], time_axis: TimeAxis | None) -> None:
        super().__init__()
        self._messages, self._time_axis = messages, time_axis
        self._hosts: set[str] = set()

    def get_clock_offset(self) -> int:
        """Return 0, since timestamps are wall-clock times."""
        return 0

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield a block for each profile, or for a pair of sample counts and their values."""
        messages = list(map(_parse_message, self._messages))
        self._messages.clear()
        spans = [
            (profile.time_unix_nano, profile.time_unix_nano + profile.duration_nano)
            for data in messages
            for profile in _list_profiles(data)
            if 0 < profile.time_unix_nano < _MAX_TIME - profile.duration_nano
        ]
        start, end = min(spans, default=(0, 0))[0], max((end for _, end in spans), default=0)
        self.metadata = self.metadata._replace(
            calls="stacks", started=start / 1e9, ended=end / 1e9, duration=(end - start) / 1e9
        )
        for data in messages:
            dictionary = Dictionary(data.dictionary, self.metadata.id, start)
            for resource in data.resource_profiles:
                labels = dictionary.decode_resource(resource.resource.attributes)
                self._hosts.add(format_label_values(labels.get(HOST_ATTRIBUTE, "")))
                for scope in resource.scope_profiles:
                    profiles = [profile for profile in scope.profiles if profile.samples]
                    for block in self._iter_scope_blocks(profiles, dictionary, labels, start):
                        yield 0, block
        if len(self._hosts) == 1:
            self.metadata = self.metadata._replace(host=self._hosts.pop())

    def _iter_scope_blocks(
        self, profiles: list[Any], dictionary: Dictionary, labels: Labels, start_time: int
    ) -> Iterator[Block]:
        pending = [
            (profile, _decode_observations(profile, dictionary, labels)) for profile in profiles
        ]
        while pending:
            profile, rows = pending.pop(0)
            next_rows = pending[0][1] if pending else rows
            # As in pprof, a sample count pairs with the next type.
            is_count, is_next_count = (
                is_sample_count_type(*item.event) for item in (rows, next_rows)
            )
            is_pair = not is_next_count or rows.event.name == f"{next_rows.event.name}_samples"
            if is_count and is_pair and rows.has_equal_rows(next_rows):
                event, samples, period = next_rows.event, rows.values, next_rows.values
                pending.pop(0)
            else:
                event, samples, period = _convert_values(profile, rows, dictionary)
            timeline = None
            if self._time_axis and rows.times is not None:
                earliest = int(rows.times.min())
                axis = self._time_axis._replace(clock_start=min(start_time or earliest, earliest))
                timeline = replace(build_timeline(axis, rows.times, period), samples=samples)
            yield dictionary.presymbolized.build_block(
                [event],
                dictionary.locations,
                dictionary.depths,
                samples,
                period,
                contexts=rows.contexts,
                context=rows.context_ids,
                timeline=timeline,
                stack_ids=rows.stack_ids,
            )
