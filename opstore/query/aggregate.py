"""Aggregating a selection into rows, from stored summaries where possible."""

lazy from collections.abc import Iterable, Iterator, Sequence

from opstore.errors import NoMatchError, UsageError
from opstore.query.sample_filter import get_default_label, parse_sample_labels
from opstore.query.session_groups import get_session_value, group_sessions
from opstore.table import RowAccumulator, aggregate_rows, count_rows, filter_rows, take_values
lazy from opstore.encoding.segment import Segment
lazy from opstore.encoding.top_symbols import Remainder
lazy from opstore.model.context import CONTEXT_FIELDS
lazy from opstore.model.image import Image
lazy from opstore.model.symbols import SymbolColumns
lazy from opstore.profile.block import Block
lazy from opstore.profile.summaries import bin_intervals, summarize_block
lazy from opstore.profile.transform import prune_block
lazy from opstore.query.execution import QueryExecution
lazy from opstore.query.pruning import prune_summary
lazy from opstore.query.scan import Projection, scan_segments
lazy from opstore.query.time_filter import read_binned_summary
lazy from opstore.store.session import Session
lazy from opstore.table import Columns

_CONTEXT_KEYS = CONTEXT_FIELDS[:-1]
_RESERVED_COLUMNS = (
    *("samples", "percent", "period", "event", "unit"),
    *("symbol", "address", "file", "line", "frames"),
)


def get_column_name(key: str) -> str:
    """Return the column name of a --by `key`, prefixed if a label has a reserved name."""
    is_reserved = key in _RESERVED_COLUMNS or key.startswith(("build", "symbol_", "total_"))
    return f"label:{key}" if is_reserved else key


def query_rows(
    execution: QueryExecution,
    kind: str,
    by: Sequence[str] = ("image",),
    symbols: set[str] | None = None,
    inline: bool = True,
) -> Columns:
    """Return the summary `kind` of the selection, with names for ids and one row per key."""
    return Aggregator(execution, kind, by, symbols, inline).read_rows()


def query_top_rows(
    execution: QueryExecution, kind: str, by: Sequence[str], top: int | None
) -> tuple[Columns, dict[str, Remainder]]:
    """Return `query_rows` with at least each event's `top` costliest, and by event the remainder."""
    aggregator = Aggregator(execution, kind, by, None, inline=True)
    return aggregator.read_rows(top=top), aggregator.remainders


class Aggregator:
    """Computes one kind of summary of a selection, grouped by the keys in `by`.

    A segment's stored summary is used if it has the keys and filters that the query needs.
    Otherwise its sample rows are scanned and summarized. Ids are then replaced by names, and rows
    with equal keys are summed across segments.
    """

    def __init__(
        self,
        execution: QueryExecution,
        kind: str,
        by: Sequence[str],
        symbols: set[str] | None,
        inline: bool,
    ) -> None:
        _check_keys(execution.profile.sessions, by)
        self._execution, self._sample_filter = execution, execution.profile.sample_filter
        self._needs_blocks = (
            execution.profile.stack_filter.is_active or self._sample_filter.requires_blocks
        )
        self._kind, self._by, self._symbols = kind, by, symbols
        self._expand = (
            inline and execution.profile.stack_filter.inline and kind not in ("images", "addresses")
        )
        # These run Python code for each location, so merging the blocks first is faster.
        self._merge = self._expand or kind == "addresses"
        self._time_filter, self._time_step = self._sample_filter.time_filter, 0
        if "time" in by:
            self._time_filter = execution.profile.get_time_filter()
            self._time_step = self._time_filter.round_step(execution.profile.query.time_step)
            execution.diagnostics.warnings += self._time_filter.list_step_warnings(
                execution.profile.query.time_step
            )
        self.sources: dict[tuple[str, str], tuple[Session, Image]] = {}
        """The session and image for each value of the `symbol_source` column."""
        self.remainders: dict[str, Remainder] = {}

    def read_rows(self, with_offsets: bool = False, top: int | None = None) -> Columns:
        """Return one row per distinct key. `with_offsets` adds each address's image and offset.

        Rows that cannot be among an event's `top` costliest may be summed in `remainders` instead.
        """
        sessions, kind, by = self._execution.profile.sessions, self._kind, self._by
        accumulator = RowAccumulator()
        is_distinct = (
            kind != "images"
            and "image" in by
            and not (self._sample_filter.wall_clock_events or self._time_step)
        )
        if self._time_filter:  # Without any session, there would be no columns.
            sessions = tuple(filter(self._time_filter.has_selected_intervals, sessions)) or sessions
        for group in group_sessions(sessions, self._merge and not self._time_step, by):
            session = group[0]
            keys = [
                key
                for key in by
                if key in _CONTEXT_KEYS or (key in session.metadata.sample_labels and key != "time")
            ]
            is_filtered = self._sample_filter.filters_contexts or self._needs_blocks
            if kind == "images" and not (keys or is_filtered or self._time_filter):
                accumulator.add_rows(
                    self._apply_group_keys(
                        self._filter_by_event_and_image(session.read_totals()._asdict()), session
                    )
                )
                continue
            for source, summary in self._iter_summaries(group, keys):
                builds = {(image.name, image.build) for image in source.images}
                is_distinct &= not keys and len(builds) == len(source.images)
                if top and is_distinct and source.events and self._is_one_whole_summary():
                    summary, remainders = prune_summary(summary, top, len(source.events))
                    names = (event.name for event in source.events)
                    self.remainders = dict(zip(names, remainders, strict=True))
                rows = self._resolve_ids(session, source, summary, keys, with_offsets)
                accumulator.add_rows(
                    self._apply_group_keys(self._filter_by_event_and_image(rows), session)
                )
        self._execution.finish_scan()
        parts = accumulator.parts
        return parts[0] if len(parts) == 1 and is_distinct else aggregate_rows(parts)

    def _is_one_whole_summary(self) -> bool:
        """Return whether one segment's summary is neither added to nor filtered by name."""
        first, *others = self._execution.profile.sessions
        is_filtered = self._symbols is not None or self._sample_filter.images is not None
        return not (others or is_filtered) and len(first.read_index()) == 1

    def _iter_summaries(
        self, sessions: list[Session], keys: list[str]
    ) -> Iterator[tuple[Segment | Block, Columns]]:
        segments = (
            (session, segment) for session in sessions for segment in session.open_segments()
        )
        kind = "commands" if self._is_by_command(keys) else self._kind
        if kind != "commands" and self._needs_sample_rows(sessions, keys):
            yield from self._compute_summaries(sessions[0], segments, keys)
            return
        for session, segment in segments:
            if (summary := self._read_stored_summary(session, segment, kind)) is None:
                yield from self._compute_summaries(sessions[0], [(session, segment)], keys)
            else:
                yield segment, summary

    def _read_stored_summary(self, session: Session, segment: Segment, kind: str) -> Columns | None:
        if not self._time_filter:
            return segment.read_summary(kind, self._mark_selected_images(segment))
        bins = self._time_filter.assign_bins(session, self._time_step)
        return read_binned_summary(session, segment, kind, bins)

    def _is_by_command(self, keys: list[str]) -> bool:
        """Return whether these are symbols that are grouped or selected by `comm` alone."""
        if self._kind != "symbols" or self._needs_blocks or self._expand or self._time_filter:
            return False
        return {*keys, *self._sample_filter.list_context_fields()} == {"comm"}

    def _needs_sample_rows(self, sessions: list[Session], keys: list[str]) -> bool:
        if self._needs_blocks or self._expand:
            return True
        if keys or self._sample_filter.filters_contexts:
            return self._kind != "images"
        if self._kind != "addresses":
            return False
        if self._time_filter:
            return True
        # Only live sessions store address summaries, and many are slower to sum than a scan.
        is_subset = self._symbols is not None or self._sample_filter.images is not None
        first, *others = sessions
        return (
            bool(others) or first.state != "live" or (len(first.read_index()) > 1 and not is_subset)
        )

    def _compute_summaries(
        self, session: Session, segments: Iterable[tuple[Session, Segment]], keys: list[str]
    ) -> Iterator[tuple[Block, Columns]]:
        fields = [key if key in _CONTEXT_KEYS else "labels" for key in keys]
        projection = Projection(
            fields, self._expand, by_image=self._kind not in ("inclusive", "edges")
        )
        if self._kind == "addresses":
            projection = Projection(fields, self._expand, stacks=False, symbols=self._symbols)
        by_time = bool(self._time_step)
        projection = projection._replace(times=by_time)
        for block in scan_segments(self._execution, session, segments, projection, self._merge):
            # A narrow selection leaves most of the tree unused, and these summaries sort all of it.
            if not projection.by_image and len(block.rows) * 8 < len(block.tree):
                block = prune_block(block)
            summary = summarize_block(block, self._kind, bool(keys), by_time)
            if by_time and self._time_filter:
                summary = bin_intervals(
                    summary, self._time_filter.assign_bins(session, self._time_step)
                )
            yield block, {name: ids.tolist() for name, ids in summary.items()}

    def _mark_selected_images(self, segment: Segment) -> list[bool]:
        names = self._sample_filter.images
        images = [names is None or image.name in names for image in segment.images]
        if self._kind != "addresses" or self._symbols is None:
            return images
        symbols = segment.read_symbols()
        pairs = zip(symbols.image, symbols.name, strict=True)
        image_indexes = {index for index, name in pairs if name in self._symbols}
        return [selected and index in image_indexes for index, selected in enumerate(images)]

    def _resolve_ids(
        self,
        session: Session,
        source: Segment | Block,
        summary: Columns,
        keys: list[str],
        with_offsets: bool,
    ) -> Columns:
        symbols = SymbolColumns((), (), (), ())
        if "symbol" in summary:
            symbols = (
                source.read_symbols() if isinstance(source, Segment) else source.symbols.columns
            )
            summary = self._filter_by_symbol(summary, symbols.name)
        rows: Columns = {}
        if "context" in summary:
            contexts = source.read_contexts() if isinstance(source, Segment) else source.contexts
            if self._sample_filter.filters_contexts and isinstance(source, Segment):
                selected = self._sample_filter.match_contexts(session, contexts)
                summary = filter_rows(summary, take_values(selected, summary["context"]))
            for key in keys:
                if key in _CONTEXT_KEYS:
                    values = [context[CONTEXT_FIELDS.index(key)] for context in contexts]
                else:
                    default = get_default_label(session, key)
                    values = [
                        parse_sample_labels(context.labels).get(key, default)
                        for context in contexts
                    ]
                rows[get_column_name(key)] = take_values(values, summary["context"])
        if self._time_step:
            rows["time"] = summary["bin"]
        events = [event.name for event in source.events]
        rows["event"] = (
            events * count_rows(summary)
            if len(events) == 1
            else take_values(events, summary["event"])
        )
        names, builds = (
            [image.name for image in source.images],
            [image.build for image in source.images],
        )
        image_ids = summary.get("image", ())
        if "caller" in summary:
            callers = take_values(symbols.image, summary["caller"])
            rows["caller_image"], rows["caller_build"] = (
                take_values(names, callers),
                take_values(builds, callers),
            )
            rows["caller"] = take_values(symbols.name, summary["caller"])
            rows["caller_address"] = take_values(symbols.address, summary["caller"])
        if "symbol" in summary:
            image_ids = take_values(symbols.image, summary["symbol"])
            rows["symbol"] = take_values(symbols.name, summary["symbol"])
            rows["symbol_address"] = take_values(symbols.address, summary["symbol"])
        rows["image"], rows["build"] = take_values(names, image_ids), take_values(builds, image_ids)
        if "offset" in summary:
            images = take_values(source.images, image_ids)
            rows["address"] = list(
                map(Image.get_link_address, images, summary["offset"], strict=True)
            )
        if with_offsets:
            new_sources = {(image.name, image.key): (session, image) for image in source.images}
            self.sources = new_sources | self.sources
            for image in source.images:
                if image.lines:  # A segment has the lines of its own locations only.
                    owner, known = self.sources[image_key := (image.name, image.key)]
                    self.sources[image_key] = owner, known._replace(lines=image.lines | known.lines)
            rows["symbol_source"] = take_values(
                [(image.name, image.key) for image in source.images], image_ids
            )
            rows["symbol_offset"] = summary["offset"]
        return rows | {"samples": summary["samples"], "period": summary["period"]}

    def _filter_by_symbol(self, summary: Columns, names: Sequence[str]) -> Columns:
        if self._symbols is None:
            return summary
        selected = [name in self._symbols for name in names]
        mask = take_values(selected, summary["symbol"])
        if "caller" in summary:
            mask = [
                is_selected or selected[caller]
                for is_selected, caller in zip(mask, summary["caller"], strict=True)
            ]
        return filter_rows(summary, mask)

    def _filter_by_event_and_image(self, rows: Columns) -> Columns:
        # A selected symbol's callers and callees may be in any image.
        images = None if self._kind == "edges" else self._sample_filter.images
        for name, selected in (("event", self._sample_filter.events), ("image", images)):
            if selected is not None:
                rows = filter_rows(rows, [value in selected for value in rows[name]])
        if self._sample_filter.wall_clock_events:
            rows["event"] = list(map(self._sample_filter.get_reported_name, rows["event"]))
        return rows

    def _apply_group_keys(self, rows: Columns, session: Session) -> Columns:
        for key in self._by:
            if key != "image" and get_column_name(key) not in rows:
                value = get_session_value(session, key) or get_default_label(session, key)
                rows[get_column_name(key)] = [value] * len(rows["event"])
        if "image" not in self._by:
            for name in ("image", "build", "symbol_address"):
                rows.pop(name, None)
        return rows


def _check_keys(sessions: Sequence[Session], by: Sequence[str]) -> None:
    if len(set(by)) < len(by):
        raise UsageError(f"--by names a key twice: {','.join(by)}")
    builtin_keys = ["image", "session", "time", *_CONTEXT_KEYS]
    for key in by:
        if key not in builtin_keys:
            labels = {
                key
                for session in sessions
                for key in (*session.metadata.labels, *session.metadata.sample_labels)
            }
            if key not in labels:
                raise NoMatchError.from_candidates("key or label", key, [*builtin_keys, *labels])
