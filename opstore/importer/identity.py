"""Ids for a foreign profile that are the same each time it is read."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from zlib import crc32

import numpy as np

from opstore.encoding.catalog import encode_event_total
from opstore.encoding.schema import dump_json
from opstore.model.host import RecordingHost
from opstore.model.input_ids import format_input_id
from opstore.model.metadata import SessionMetadata
from opstore.profile.block import Block
from opstore.readers.perfdata.header import BYTE_ORDERS
from opstore.store.session_data import SessionData

_ID_DIGITS = 16
_MULTIPLIER = 0x2545F4914F6CDD1D
_END_BYTES = 1 << 22
_READ_BYTES = 1 << 16


def compute_sample_checksum(block: Block) -> int:
    """Return a sum over the samples of an unsymbolized `block`, whatever their order or batching.

    It uses no detail that `ReadOptions.unused_details` can omit.
    """
    rows = block.rows
    image_hashes = np.array([crc32(os.fsencode(image.name)) for image in block.images], np.int64)
    location_hashes = image_hashes[block.location_image] * _MULTIPLIER + block.location_offset
    hashes = location_hashes[block.get_leaf_locations()]
    return int(np.dot(hashes, rows.samples + rows.period))


def compute_input_id(
    metadata: SessionMetadata, host: RecordingHost, time_span: tuple[int, int] | None, checksum: int
) -> str:
    """Return the id of some samples, from their content if they have times and else at random.

    `time_span` has the timestamps of the first and last, if the reader knows them. Equal counts
    with no times at all are no evidence of one recording.
    """
    checksum_text = f"{checksum % 2**64:016x}"
    if time_span:
        recording = _hash_values(metadata.host, host.first_time, host.last_time)
        return format_input_id(recording, *time_span, checksum_text)
    if metadata.started or metadata.duration:
        return _hash_values(metadata.host, metadata.started, metadata.duration, checksum_text)
    return metadata.id


def hash_anonymous_inputs(inputs: Iterable[SessionData]) -> dict[str, str]:
    """Return a digest of the counts of each of the new `inputs` that has a random id, by that id."""
    return {
        data.base_metadata.id: _hash_counts(data)
        for data in inputs
        if data.base_metadata.id in data.base_metadata.inputs
    }


def coalesce_inputs(
    metadata: SessionMetadata, digests: Mapping[str, str], session_name: str, session_id: str
) -> SessionMetadata:
    """Return `metadata` with one id for the inputs with equal `digests` that a session receives.

    A repeated input then raises a count in the header, instead of adding an id. The id depends on
    the session, since equal counts in two sessions are different samples.
    """
    inputs: Counter[str] = Counter()
    for input_id, sample_count in metadata.inputs.items():
        digest = digests.get(input_id) if input_id != session_id else None
        key = _hash_values(session_name, session_id, digest) if digest else input_id
        inputs[key] += sample_count
    return metadata._replace(inputs=frozendict(inputs))


def _hash_values(*values: object) -> str:
    return hashlib.sha256(dump_json(values)).hexdigest()[:_ID_DIGITS]


def compute_content_id(path: str, session_data: SessionData) -> str:
    """Return an id from the file's bytes, since its counts depend on the available binaries."""
    digest = _hash_file(path) if os.path.isfile(path) else _hash_counts(session_data)
    return digest[:_ID_DIGITS]


def _hash_file(path: str) -> str:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= 2 * _END_BYTES or file.peek()[:8] not in BYTE_ORDERS:
            return hashlib.file_digest(file, "sha256").hexdigest()
        # Hashing all of a long recording would slow reports, and the times at its ends identify it.
        digest = hashlib.sha256(str(size).encode())
        for start in (0, size - _END_BYTES):
            for offset in range(start, start + _END_BYTES, _READ_BYTES):
                digest.update(os.pread(file.fileno(), _READ_BYTES, offset))
    return digest.hexdigest()


def _hash_counts(session_data: SessionData) -> str:
    """Hash the encoded counts, for an input whose bytes cannot be read again."""
    metadata = session_data.base_metadata
    digest = hashlib.sha256(repr((metadata.host, metadata.duration)).encode())
    for segment in session_data.segments:
        # Parquet datasets store this id, so the hashed text keeps the form of the stored JSON.
        events = [encode_event_total(event) for event in segment.events]
        digest.update(repr((events, segment.totals.image)).encode())
        for name, data in segment.parts.items():
            # The keys of some images are random, and a conversion may omit times.
            if name != "catalog" and not name.startswith(("time", "top_")):
                digest.update(data)
    return digest.hexdigest()
