"""Adds caller-supplied stack counts to a session."""

import operator
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress

import numpy as np

from opstore.api.reports import Path
from opstore.convert.presymbolized import PresymbolizedLocations
from opstore.encoding.encode import encode_block
from opstore.errors import FormatError, OpstoreError
from opstore.importer.identity import hash_anonymous_inputs
from opstore.importer.pipeline import add_session
from opstore.model.frame import UNKNOWN, Frame
from opstore.model.host import RecordingHost
from opstore.model.metadata import Event, SessionMetadata, generate_id
from opstore.store.blobs import BlobWriter
from opstore.store.directory import Store
from opstore.store.session_data import SessionData
from opstore.store.writer import StoreWriter
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.symbolize.symbolizer import Symbolizer

type Function = str | tuple[str, str, int]
"""A name; or a name, a source file and a line."""
_MAX_DURATION_SECONDS = 10**9


def _convert_integer(value: int, description: str, minimum: int) -> int:
    """Return `value`, which may be a numpy integer, as an `int` from `minimum` up to 2^63."""
    with suppress(TypeError):
        if minimum <= (integer := operator.index(value)) < 2**63:
            return integer
    raise OpstoreError(f"{description} is {value!r}, but must be an integer in [{minimum}, 2^63)")


def _check_text(value: str, description: str) -> str:
    """Return `value` if it is a `str` that a session can store."""
    with suppress(UnicodeEncodeError):
        if isinstance(value, str):
            value.encode(errors="surrogateescape")
            return value
    raise OpstoreError(f"{description} is {value!r}, but must be a str of valid Unicode")


def _convert_function(function: Function) -> Frame:
    match (function, "", 0) if isinstance(function, str) else function:
        case (name, file, line):
            return (
                _check_text(str(name), "a function's name"),
                _check_text(str(file), "a source file"),
                _convert_integer(line, f"the line of {name!r}", 0),
            )
    raise OpstoreError(f"the frame {function!r} is neither a name nor (name, file, line)")


def add(
    name: str,
    counts: Mapping[Sequence[Function], int] | Iterable[tuple[Sequence[Function], int]],
    *,
    event: str = "samples",
    unit: str = "count",
    period: int = 1,
    image: str = UNKNOWN,
    duration: float = 0,
    labels: Mapping[str, str] = {},
    store: Path | None = None,
) -> None:
    """Add `counts` to the live session `name`, creating it if necessary.

    Each stack starts at its outermost frame. An invalid argument raises `OpstoreError`, and
    leaves the session unchanged.
    """
    period = _convert_integer(period, "`period`", 1)
    for parameter, text in {"name": name, "event": event, "unit": unit, "image": image}.items():
        _check_text(text, f"`{parameter}`")
    if not 0 <= duration < _MAX_DURATION_SECONDS:
        raise OpstoreError(f"`duration` is {duration!r}, but must be in [0, 10^9) seconds")
    duration = float(duration)
    # As in `record`, a label's value is stored as its text.
    labels = {
        _check_text(key, "a label's key"): _check_text(str(value), f"the label {key}")
        for key, value in labels.items()
    }
    presymbolized, location_by_function = PresymbolizedLocations(), dict[Function, int]()
    locations, depths, samples = [], [], []
    for stack, count in counts.items() if isinstance(counts, Mapping) else counts:
        functions = [stack] if isinstance(stack, str) else list(stack) or [UNKNOWN]
        for function in reversed(functions):
            if function not in location_by_function:
                location_by_function[function] = presymbolized.add_location(
                    image, [_convert_function(function)]
                )
            locations.append(location_by_function[function])
        depths.append(len(functions))
        samples.append(_convert_integer(count, "a count", 0))
    if not any(samples):
        raise OpstoreError("there are no counts to add")
    try:
        periods = np.array([count * period for count in samples], np.int64)
        frames, lengths, sample_counts = (
            np.array(values, np.int64) for values in (locations, depths, samples)
        )
        block = presymbolized.build_block(
            [Event(event, unit)], frames, lengths, sample_counts, periods
        )
    except (FormatError, OverflowError) as error:
        raise OpstoreError(f"cannot add the counts: {error}") from error

    session_id, now = generate_id(), time.time()
    metadata = SessionMetadata(
        session_id,
        labels=frozendict(labels),
        host=os.uname().nodename,
        started=now - duration,
        ended=now,
        duration=duration,
        calls="stacks",
        inputs=frozendict({session_id: sum(samples)}),
    )
    with closing(Symbolizer(RecordingHost(), SymbolSearchPaths(), None)) as symbolizer:
        session_data = SessionData(metadata, [encode_block(symbolizer.symbolize_block(block))])
    with StoreWriter(Store(store)) as writer, closing(BlobWriter(writer)) as blob_writer:
        digests = hash_anonymous_inputs([session_data])
        add_session(writer, blob_writer, session_data, name, append=True, digests=digests)
