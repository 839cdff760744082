"""Recognises OpenTelemetry profiles without opentelemetry-proto, which only their reader needs."""

import re
from importlib import import_module
from typing import Any

from opstore.errors import FormatError
from opstore.model.time_axis import TimeAxis
from opstore.readers.base import Probe, Reader

# Field 1, which starts with a message. pprof's field 1 starts with a number.
_MESSAGE_START = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x01-\x7f][\x0a\x12]")
_LENGTH_BYTES = 4


def create_otlp_reader(messages: list[Any], time_axis: TimeAxis | None) -> Reader:
    """Return the reader of `messages`, each of which is serialized or a JSON object."""
    try:
        module = import_module("opstore.readers.otlp")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("opentelemetry"):
            raise
        raise FormatError(
            "it is an OpenTelemetry profile, which needs a package. Run: pip install opentelemetry-proto"
        ) from None
    reader: Reader = module.OtlpReader(messages, time_axis)
    return reader


def detect_reader(probe: Probe) -> Reader | None:
    """Consume one message, or the length-prefixed ones of the Collector's file exporter."""
    source, time_axis = probe.source, probe.options.create_time_axis()
    if _MESSAGE_START.match(source.prefix):
        return create_otlp_reader([source.read_all()], time_axis)
    if source.prefix[0] >= 0x08 or not _MESSAGE_START.match(source.prefix, _LENGTH_BYTES):
        return None
    data, position, messages = memoryview(source.read_all()), 0, list[memoryview]()
    while position < len(data):
        start = position + _LENGTH_BYTES
        position = start + int.from_bytes(data[position:start])
        if position > len(data):
            raise FormatError(f"OpenTelemetry message {len(messages) + 1} is truncated")
        messages.append(data[start:position])
    return create_otlp_reader(messages, time_axis)
