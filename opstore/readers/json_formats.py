"""Parses a JSON input, and chooses its reader by the document's keys."""

import re
lazy import json

from opstore.errors import FormatError
from opstore.readers.base import Probe, Reader
from opstore.readers.unsupported import build_refusal
lazy from opstore.readers.cpuprofile import CpuProfileReader, list_trace_profiles
lazy from opstore.readers.otlp_input import create_otlp_reader
lazy from opstore.readers.speedscope import SpeedscopeReader

_JSON_START = re.compile(r"""(?:\[\s*)?\{\s*"[^"]*"\s*:""")


def detect_reader(probe: Probe) -> Reader | None:
    """Consume an input that starts with a JSON object, and return its reader or raise `FormatError`."""
    if not _JSON_START.match("".join(probe.lines[:4])):
        return None
    data, time_axis = probe.source.read_all(), probe.options.create_time_axis()
    # The OpenTelemetry Collector's file exporter writes a document on each line.
    has_json_lines = probe.lines[0].startswith('{"resourceProfiles"') and data.count(
        b'\n{"resourceProfiles"'
    )
    try:
        document, *other_documents = map(
            json.loads, data.strip().splitlines() if has_json_lines else [data]
        )
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON: {error}") from error
    del data
    match document:
        case {"resourceProfiles": _} | {"resource_profiles": _}:
            return create_otlp_reader([document, *other_documents], time_axis)
        case {"nodes": list(), "startTime": _}:
            return CpuProfileReader([document], time_axis)
        case {"traceEvents": list(events)} | list(events):
            return CpuProfileReader(list_trace_profiles(events), time_axis)
        case {"shared": {"frames": list()}, "profiles": list()}:
            return SpeedscopeReader(document, time_axis)
        case {"meta": dict(), "threads": list()}:
            raise build_refusal(
                "a Firefox Profiler file",
                "Record again with `opstore record`, or with `--collapsed` in place of Python's `--gecko`",
            )
    raise FormatError("it is JSON, but not a profile that opstore knows")
