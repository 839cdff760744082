"""Encoding a symbolized block for storage: its parts, its summaries and its totals."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np

from opstore.encoding.catalog import encode_image
from opstore.encoding.column_arrays import compute_period_steps, delta_encode_groups
from opstore.encoding.columns import encode_part
from opstore.encoding.decode import FAR_STEP, MIN_PARALLEL_NODE_COUNT, order_by_row_count
from opstore.encoding.schema import load_json
from opstore.encoding.time_codec import encode_axis_part, encode_time_summary, encode_timeline
from opstore.encoding.time_summary import TIME_SUMMARY_PARTS
from opstore.encoding.top_symbols import MIN_SYMBOL_COUNT, encode_top_symbols
from opstore.encoding.tree_codec import encode_tree, encode_zigzag
from opstore.model.context import CONTEXT_FIELDS
from opstore.model.frame import UNKNOWN
from opstore.model.image import ANON, Image
from opstore.model.metadata import OFF_CPU_EVENT, EventTotal, ImageTotals
from opstore.model.record import Record
from opstore.model.symbols import SymbolColumns
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import Ints, intern_items, mark_run_starts, sum_by_id
from opstore.profile.block import Block, SampleRows
from opstore.profile.merge import estimate_row_count
from opstore.profile.summaries import InclusiveAggregator, Summary, summarize_block
from opstore.table import aggregate_rows, take_values, transpose_rows
from opstore.worker_pool import Task, WorkerPool
lazy from opstore.table import Columns

MAX_RANGE_OFFSETS = 16384
# Of the symbols that run the bytecode of CPython and V8.
_INTERPRETER_PREFIXES = ("_PyEval_EvalFrame", "_TAIL_CALL_", "Builtins_")
_ENTRY_POINTS = {"main", "_start", "start_thread", "__libc_start_call_main", "runtime.main"}


class AddressRange(Record):
    """The counts of consecutive sampled offsets of one image: one entry of the B-tree."""

    event: str
    image: tuple[str, str]
    first_offset: int
    data: bytes


class EncodedSegment(Record):
    """The stored parts of one block, and what it adds to the session's header."""

    parts: dict[str, bytes]
    address_ranges: list[AddressRange]
    totals: ImageTotals
    events: list[EventTotal]
    counters: dict[str, int]
    sample_labels: list[str]
    estimated_row_count: int
    top_command: tuple[int, str]
    """The highest sample count of a command, and its name."""
    time_axis: TimeAxis | None

    def with_start_date(self, clock_offset: int) -> EncodedSegment:
        """Return the segment dated by `clock_offset`: wall-clock time less the recording's clock."""
        if not (axis := self.time_axis):
            return self
        axis = axis._replace(start=axis.clock_start + clock_offset)
        return self._replace(
            parts=self.parts | {"time_axis": encode_axis_part(axis)}, time_axis=axis
        )


def encode_block(block: Block, with_address_ranges: bool = True) -> EncodedSegment:
    """Encode a symbolized `block`. Only live sessions need `with_address_ranges`."""
    with closing(WorkerPool(1)) as pool:
        timeline = block.rows.timeline
        is_large = len(block.tree) + len(timeline or ()) > MIN_PARALLEL_NODE_COUNT

        def defer_task[Result](function: Callable[[], Result]) -> Callable[[], Result]:
            task = Task(function)
            if is_large:
                pool.submit_task(task)
            return task.get_result

        time_parts = {name: defer_task(encode) for name, encode in _list_time_encoders(block)}
        get_sample_parts = defer_task(lambda: _encode_sample_parts(block))
        summaries = {
            "images": summarize_block(block, "images", by_context=True),
            "symbols": summarize_block(block, "symbols"),
        }
        get_counters = defer_task(
            partial(_compute_counters, block, summaries["images"], summaries["symbols"])
        )
        if block.tree.depth > 1:
            aggregator = InclusiveAggregator(block)
            get_inclusive = defer_task(
                lambda: aggregator.sum_inclusive(block.symbols.symbol_id_by_location)
            )
            summaries["edges"] = aggregator.sum_edges(block.symbols.symbol_id_by_location)
        parts = _encode_dictionary_parts(block)
        if with_address_ranges:
            summaries["commands"] = summarize_block(block, "commands")
        address_ranges = _encode_address_ranges(block) if with_address_ranges else []
        if block.tree.depth > 1:
            summaries["inclusive"] = get_inclusive()
        if len(summaries["symbols"]["symbol"]) >= MIN_SYMBOL_COUNT:
            parts["top_symbols"] = encode_top_symbols(block, summaries["symbols"])
        parts |= {kind: _encode_summary(summary) for kind, summary in summaries.items()}
        # The worker takes tasks from the front, so this thread takes them from the back.
        sample_parts = get_sample_parts()
        parts |= {
            name: get_part() for name, get_part in reversed(time_parts.items())
        } | sample_parts
    totals = _sum_image_totals(block, summaries["images"])
    labels = {context.labels for context in block.contexts} - {""}
    label_keys = {key for text in labels for key in load_json(text.encode())}
    if OFF_CPU_EVENT in block.events:  # Even with no wait, the samples are in the state `running`.
        label_keys.add("state")
    return EncodedSegment(
        parts,
        address_ranges,
        totals,
        _sum_event_totals(block, summaries["images"]),
        get_counters(),
        sorted(label_keys),
        estimate_row_count(block),
        _find_top_command(block, summaries["images"]),
        None if timeline is None else timeline.axis,
    )


def _list_time_encoders(block: Block) -> list[tuple[str, Callable[[], bytes]]]:
    if (timeline := block.rows.timeline) is None:
        return []
    return [
        *(
            (name, partial(encode_time_summary, block, timeline, kind))
            for kind, name in TIME_SUMMARY_PARTS.items()
        ),
        ("times", partial(encode_timeline, block.rows, timeline, len(block.contexts))),
        ("time_axis", partial(encode_axis_part, timeline.axis)),
    ]


def _find_top_command(block: Block, summary: Summary) -> tuple[int, str]:
    commands, ids = intern_items(context.comm for context in block.contexts)
    samples = sum_by_id(ids[summary["context"]], summary["samples"], len(commands))
    return max(zip(samples.tolist(), commands, strict=True), default=(0, ""))


def _encode_dictionary_parts(block: Block) -> dict[str, bytes]:
    contexts = transpose_rows(CONTEXT_FIELDS, block.contexts)
    pid, tid, cpu = (np.array(contexts[name], np.int64) for name in ("pid", "tid", "cpu"))
    symbols = block.symbols.columns
    images = list(map(encode_image, block.images))
    events = [event._asdict() for event in block.events]
    records = [image.records for image in block.images if image.kind == "records"]
    lines = [_encode_jit_lines(image) for image in block.images if image.kind == "jit"]
    return {
        **({"jit_lines": encode_part(values={"lines": lines})} if any(lines) else {}),
        **({"records": encode_part(values={"records": records})} if records else {}),
        "catalog": encode_part(
            values={"events": events, "squares": block.sum_squared_periods, "images": images}
        ),
        "contexts": encode_part(
            {"pid": pid + 1, "tid": np.where(tid == pid, 0, tid + 2), "cpu": cpu + 1},
            {name: contexts[name] for name in ("comm", "cgroup", "labels")},
        ),
        "names": encode_part(
            {"image": symbols.image, "size": symbols.size}
            | {"address_gap": _compute_address_gaps(symbols)}
            | {
                "location_step": encode_zigzag(
                    np.diff(block.symbols.symbol_id_by_location, prepend=0)
                )
            },
            {"name": symbols.name},
        ),
    }


def _compute_address_gaps(symbols: SymbolColumns) -> Ints:
    """Return how far each symbol starts past the end of the one before, modulo 2^64."""
    addresses, sizes = (np.array(column, np.uint64) for column in (symbols.address, symbols.size))
    addresses[1:] -= (addresses + sizes)[:-1]
    return addresses


def _encode_sample_parts(block: Block) -> dict[str, bytes]:
    steps = delta_encode_groups(block.location_offset, block.location_image)
    locations = {
        "per_image": np.bincount(block.location_image, minlength=len(block.images)),
        "offset_step": np.minimum(steps, FAR_STEP),
        "far_step": steps[steps >= FAR_STEP],
    }
    parts = {
        "locations": encode_part(locations),
        "tree": encode_part(encode_tree(block.tree, len(block.location_offset))),
        "facts": _encode_sample_rows(block.rows),
    }
    if len(block.arcs):
        parts["arcs"] = _encode_sample_rows(block.arcs)
    return parts


def _encode_sample_rows(rows: SampleRows) -> bytes:
    starts = np.flatnonzero(mark_run_starts(rows.event, rows.node))
    event, row_counts = rows.event[starts], np.diff(starts, append=len(rows))
    columns = {
        "event": event,
        "node_step": delta_encode_groups(rows.node[starts], event),
        "rows": row_counts,
    }
    order, group_starts, _ = order_by_row_count(row_counts)
    context = rows.context[order]
    is_continuation = np.ones(len(rows), bool)
    is_continuation[group_starts] = False
    columns["first_context"] = context[group_starts]
    columns["context_step"] = np.diff(context, prepend=np.int32(0))[is_continuation]
    counts = _encode_count_columns(rows.event, rows.samples, rows.period)
    counts["samples"] = rows.samples[order]
    return encode_part(columns | counts | {"cut": rows.is_truncated})


def _encode_count_columns(event: Ints, samples: Ints, period: Ints) -> dict[str, Ints]:
    """Encode periods as a median step per sample, plus a remainder in the rows that differ."""
    steps = compute_period_steps(event, samples, period)
    remainder = period - samples * (steps[event] if len(steps) > 1 else steps)
    rows = np.flatnonzero(remainder)
    return {
        "samples": samples,
        "period_step": steps,
        "rest_row_step": np.diff(rows, prepend=0),
        "rest": encode_zigzag(remainder[rows]),
    }


def _encode_summary(summary: Summary) -> bytes:
    keys = {name: column for name, column in summary.items() if name != "period"}
    return encode_part(
        keys | _encode_count_columns(summary["event"], summary["samples"], summary["period"])
    )


def _encode_address_ranges(block: Block) -> list[AddressRange]:
    summary = summarize_block(block, "addresses")
    image = np.array(block.symbols.columns.image, np.int32)[summary["symbol"]]
    is_start = mark_run_starts(summary["event"], image)
    is_start[::MAX_RANGE_OFFSETS] = True
    starts = np.flatnonzero(is_start).tolist()
    address_ranges = []
    for start, end in zip(starts, [*starts[1:], len(image)], strict=False):
        range_image = block.images[image[start]]
        address_ranges.append(
            AddressRange(
                block.events[summary["event"][start]].name,
                (range_image.name, range_image.build),
                int(summary["offset"][start]),
                _encode_summary({name: column[start:end] for name, column in summary.items()}),
            )
        )
    return address_ranges


def _sum_image_totals(block: Block, by_image: Summary) -> ImageTotals:
    # `by_image` has a row for each thread too, so sum those in bulk first.
    keys = by_image["event"].astype(np.int64) * len(block.images) + by_image["image"]
    _, rows, ids = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(rows)
    events, images = (by_image[name][rows[order]].tolist() for name in ("event", "image"))
    columns: Columns = {
        "event": take_values([event.name for event in block.events], events),
        "image": take_values([image.name for image in block.images], images),
        "build": take_values([image.build for image in block.images], images),
        "samples": sum_by_id(ids, by_image["samples"], len(rows))[order].tolist(),
        "period": sum_by_id(ids, by_image["period"], len(rows))[order].tolist(),
    }
    return ImageTotals(**aggregate_rows([columns]))


def _sum_event_totals(block: Block, summary: Summary) -> list[EventTotal]:
    return [
        EventTotal(
            *event,
            int(summary["samples"][rows].sum()),
            int(summary["period"][rows].sum()),
            block.sum_squared_periods[index],
        )
        for index, event in enumerate(block.events)
        if (rows := summary["event"] == index).any()
    ]


def _compute_counters(block: Block, by_image: Summary, by_symbol: Summary) -> dict[str, int]:
    def count_samples(summary: Summary, key: str, is_selected: list[bool]) -> int:
        return int(summary["samples"][np.array(is_selected, bool)[summary[key]]].sum())

    names = block.symbols.columns.name
    return {
        "idle": count_samples(
            by_image, "context", [context.pid == 0 for context in block.contexts]
        ),
        "unmapped": count_samples(
            by_image, "image", [image.kind == "unknown" for image in block.images]
        ),
        "unnamed": count_samples(by_symbol, "symbol", [name == UNKNOWN for name in names]),
        "unnamed_runtime": count_samples(by_symbol, "symbol", _mark_unnamed_runtime_symbols(block)),
        "cut": int(block.rows.samples[block.rows.is_truncated != 0].sum()),
        "broken": _count_broken_stacks(block)
        if block.tree.depth > 1 and not len(block.arcs)
        else 0,
    }


def _mark_unnamed_runtime_symbols(block: Block) -> list[bool]:
    """Mark unnamed JIT code and, if no JIT code has a name, all symbols of an interpreter's image."""
    symbols = list(zip(block.symbols.columns.image, block.symbols.columns.name, strict=True))
    jit_images = {index for index, image in enumerate(block.images) if image.name == ANON}
    interpreters = {image for image, name in symbols if name.startswith(_INTERPRETER_PREFIXES)}
    if interpreters and any(image in jit_images and name != UNKNOWN for image, name in symbols):
        interpreters.clear()
    return [
        image in interpreters or (image in jit_images and name == UNKNOWN)
        for image, name in symbols
    ]


def _count_broken_stacks(block: Block) -> int:
    """Count the samples with no entry point in their stack, and one frame or an unmapped one."""
    tree, rows = block.tree, block.rows
    kinds = np.array([image.kind for image in block.images])
    is_entry = np.array([name in _ENTRY_POINTS for name in block.symbols.columns.name])
    is_suspect = tree.mark_descendants((kinds == "unknown")[block.location_image][tree.location])
    roots = tree.list_levels()[0]
    is_suspect[roots] |= (kinds == "file")[block.location_image][tree.location[roots]]
    is_broken = is_suspect & ~tree.mark_descendants(
        is_entry[block.symbols.symbol_id_by_location][tree.location]
    )
    return int(rows.samples[is_broken[rows.node] & (rows.is_truncated == 0)].sum())


def _encode_jit_lines(image: Image) -> dict[str, list[tuple[int, int]]]:
    entries_by_file: dict[str, list[tuple[int, int]]] = {}
    for offset, (file, line) in sorted(image.lines.items()):
        entries_by_file.setdefault(file, []).append((offset, line))
    return entries_by_file
