"""Parquet rows for query engines. docs/fleets.md gives the schema, which only ever gains columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from opstore.export.dataset import FOOTER_KEY, Dataset, Footer, hash_repr
from opstore.export.events import require_samples
from opstore.export.parts import ExportBlock, iter_export_blocks, iter_stack_batches
from opstore.profile.arrays import Ints, append_value, compute_run_starts, intern_items
from opstore.query.sample_filter import parse_sample_labels
from opstore.query.scan import scan_blocks
from opstore.query.selector import SAMPLE_TAGS
from opstore.store.time_range import get_start_time
from opstore.table import escape_control_characters
lazy from opstore.model.metadata import SessionMetadata
lazy from opstore.query.execution import QueryExecution
lazy from opstore.query.profile import Profile
lazy from opstore.store.session import Session

_TEXT = pa.dictionary(pa.int32(), pa.string())
"""In the file, this is a plain string."""
_LABELS = pa.map_(pa.string(), pa.string())
_COLUMNS: dict[str, pa.DataType] = {
    "session": _TEXT,
    "session_id": _TEXT,
    "labels": _LABELS,
    "time": pa.timestamp("us", "UTC"),
    "duration": pa.float64(),
    "event": _TEXT,
    "unit": _TEXT,
    "comm": _TEXT,
    "build_id": _TEXT,
    "image": _TEXT,
    "symbol": _TEXT,
    "offset": pa.int64(),
    "stack": pa.list_(_TEXT),
    "samples": pa.int64(),
    "period": pa.int64(),
}
_SCHEMA = pa.schema(_COLUMNS)
_DIGEST_TAGS = ("image", "image-exclude", "event", "comm", "pid", "tgid", "tid", "cpu", "cgroup")
"""The tags that have a fixed position in the footer's selection digest."""


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Add one file per session to the dataset at `path`, skipping samples already in it."""
    dataset = Dataset(path, force)
    if (
        execution.profile.stack_filter.is_active
    ):  # Detect an unmatched pattern before any file is written.
        require_samples(sum(len(block.rows) for _, block in scan_blocks(execution, expand=True)))
    skipped_sessions, written_count = [], 0
    for session in execution.profile.sessions:
        footer, session_start = _build_footer(execution, session), get_start_time(session)
        start, duration = execution.profile.get_selected_period(session)
        target = dataset.get_target_path(session.metadata.host, session_start, footer)
        is_in_place = session.name == session.path
        if (
            replaced := dataset.find_replaced_files(session.name, footer, target, is_in_place)
        ) is None:
            skipped_sessions.append(session.name)
            continue
        tables = (
            table
            for export_block in iter_export_blocks(execution.restrict_to_session(session))
            for table in _iter_tables(export_block, footer.id, start or session_start, duration)
        )
        if (first_table := next(tables, None)) is None:
            continue
        with (
            dataset.add_file(footer, target, replaced) as file,
            pq.ParquetWriter(file, _SCHEMA, compression="zstd", store_schema=False) as writer,
        ):
            for table in chain([first_table], tables):
                writer.write_table(table)
            writer.add_key_value_metadata({FOOTER_KEY: footer.encode_json()})
        written_count += 1
    require_samples(written_count or skipped_sessions)
    if skipped_sessions:
        description = (
            ", ".join(skipped_sessions)
            if len(skipped_sessions) < 6
            else f"{len(skipped_sessions):,} sessions"
        )
        execution.diagnostics.warnings.append(f"{path} already holds the samples of {description}")


def _encode_sample_selection(profile: Profile, metadata: SessionMetadata) -> tuple[object, ...]:
    """Return the filters that apply to one session, as built-in values in a stored layout.

    Existing datasets hold the digest of this value. A new filter must be appended, and only when
    it is set, so that their digests still match.
    """
    selection, stack_filter = profile.selection, profile.stack_filter
    patterns = {tag: sorted(selection.tags[tag]) for tag in SAMPLE_TAGS if tag in selection.tags}
    return (
        [patterns.get(tag, []) for tag in _DIGEST_TAGS],
        sorted(pair for pair in selection.list_labels() if pair[0] in metadata.sample_labels),
        bool(metadata.counters.get("idle")) and profile.sample_filter.filters_contexts,
        (stack_filter.focus, stack_filter.ignore, stack_filter.hide, stack_filter.inline),
        *sorted(item for item in patterns.items() if item[0] not in _DIGEST_TAGS),
        *([("time", *profile.query.time_range)] if profile.query.time_range else []),
        *["hide-native"] * stack_filter.hide_native,
    )


def _build_footer(execution: QueryExecution, session: Session) -> Footer:
    metadata = session.metadata
    selection_digest = hash_repr(_encode_sample_selection(execution.profile, metadata))
    # The header of a file read in place differs each time, as some of its image keys are random.
    state = metadata.counters if session.name == session.path else session.header
    inputs = dict(metadata.inputs) or {metadata.id: 0}
    if session.name == session.path:
        # Datasets know a file that was read in place by the id of its bytes, wherever it lies.
        timed_inputs = {
            key: count for key, count in inputs.items() if not key.startswith(metadata.id)
        }
        inputs = timed_inputs | {metadata.id: sum(inputs.values())}
    return Footer(metadata.id, inputs, selection_digest, hash_repr((session.name, state)))


def _encode_text_column(values: Sequence[str], ids: Ints) -> pa.Array[Any]:
    distinct, id_map = intern_items(map(escape_control_characters, values))
    return pa.DictionaryArray.from_arrays(id_map[ids], pa.array(distinct, pa.string()))


def _iter_tables(
    export_block: ExportBlock, session_id: str, started: float, duration: float
) -> Iterator[pa.Table]:
    block, frames, metadata = export_block.block, export_block.frames, export_block.session.metadata
    # Processes, threads and CPUs are summed: their ids are not comparable across a fleet.
    contexts, context_ids = intern_items(
        (context.comm, context.labels) for context in block.contexts
    )
    merged_rows = replace(
        block.rows,
        context=context_ids[block.rows.context],
        is_truncated=np.zeros_like(block.rows.is_truncated),
    ).merge_duplicate_rows()
    label_sets = (metadata.labels | parse_sample_labels(text) for _, text in contexts)
    labels = pa.array(
        [
            list(
                {
                    escape_control_characters(key): escape_control_characters(str(value))
                    for key, value in label_set.items()
                }.items()
            )
            for label_set in label_sets
        ],
        _LABELS,
    )
    names = [name for name, _ in frames.functions]
    # Offsets of presymbolized locations are record indices, not file offsets.
    has_file_offsets = np.array(
        [export_block.has_offsets and not image.records for image in block.images]
    )
    for rows, locations, depths in iter_stack_batches(block, merged_rows):
        leaves, zero_ids = block.tree.location[rows.node], np.zeros(len(rows), np.int32)
        images = block.location_image[leaves]
        lengths = np.add.reduceat(frames.counts[locations], compute_run_starts(depths))
        functions = frames.get_function_ids(locations)
        bounds = append_value(compute_run_starts(lengths), len(functions)).astype(np.int32)
        columns: dict[str, Any] = {
            "session": _encode_text_column([export_block.session.name], zero_ids),
            "session_id": _encode_text_column([session_id], zero_ids),
            "labels": labels.take(rows.context),
            "time": np.full(len(rows), round(started * 1e6)),
            "duration": np.full(len(rows), float(duration)),
            "event": _encode_text_column([event.name for event in block.events], rows.event),
            "unit": _encode_text_column([event.unit for event in block.events], rows.event),
            "comm": _encode_text_column([comm for comm, _ in contexts], rows.context),
            "build_id": _encode_text_column([image.build_id for image in block.images], images),
            "image": _encode_text_column([image.name for image in block.images], images),
            "symbol": _encode_text_column(names, functions[bounds[:-1]]),
            "offset": pa.array(block.location_offset[leaves], mask=~has_file_offsets[images]),
            "stack": pa.ListArray.from_arrays(
                pa.array(bounds, pa.int32()), _encode_text_column(names, functions)
            ),
            "samples": rows.samples,
            "period": rows.period,
        }
        yield pa.table(columns, _SCHEMA)
