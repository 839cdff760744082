"""Reads what `perf script` prints: a line for each sample, then a line for each of its frames."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from opstore.convert.presymbolized import PresymbolizedLocations
from opstore.model.context import NO_ID, Context
from opstore.model.frame import UNKNOWN
from opstore.model.metadata import Event
from opstore.model.time_axis import TimeAxis
from opstore.profile.arrays import Ints, intern_items
from opstore.profile.block import Block
from opstore.profile.timeline import Timeline, build_timeline
from opstore.readers.base import Probe, Reader
from opstore.readers.folded import is_stack
from opstore.readers.input import Input
from opstore.readers.perfscript_frames import LocationTable
from opstore.readers.perfscript_syntax import (
    INLINED,
    Dialect,
    detect_dialect,
    is_auxiliary_line,
    is_other_record,
    parse_sample_frame,
    parse_source_line,
    split_frame,
)
from opstore.readers.text import TextReader, build_line_error, is_comment

_LOST_RECORD = re.compile(r"PERF_RECORD_LOST lost (\d{1,15})$")
_FINAL_IMAGE = re.compile(r" \([/\[].*\)\s*$")
_MODIFIERS = re.compile(r"(.+?)(?::|(?<=/))([ukhIGHpPSDWebR]+)")
_METADATA_FIELD_BY_HEADER: dict[str, Literal["host", "kernel", "arch", "cpu"]] = {
    "hostname": "host",
    "os release": "kernel",
    "arch": "arch",
    "cpudesc": "cpu",
}
_MAX_SECONDS = 4e9
_CALL_FRAME, _INLINED_FRAME, _SOURCE_LINE, _INLINED_SOURCE_LINE = range(4)
# A line's code is a frame index, `_IGNORED_LINE`, or `_FIRST_SAMPLE` minus a sample index.
_IGNORED_LINE, _FIRST_SAMPLE = -1, -2


class _InvalidLineError(Exception):
    """Carries a line that is neither a sample nor a frame to the caller, which has its number."""


def detect_reader(probe: Probe) -> Reader | None:
    """Return a reader if `probe.line` starts a record and is not also a folded stack."""
    line = probe.line
    is_record = is_other_record(line) or detect_dialect([line])
    is_folded = ";" in line[15:] and is_stack(line)
    return (
        PerfScriptReader(probe.source, probe.options.create_time_axis())
        if is_record and not is_folded
        else None
    )


def _parse_event(printed_name: str, has_period: bool) -> Event:
    """Return the event, named as the perf.data reader would name it."""
    name = printed_name
    if match := _MODIFIERS.fullmatch(printed_name):
        name, privilege_levels = match[1], set(match[2]) & set("uk")
        if len(privilege_levels) == 1:
            name += ("" if name.endswith("/") else ":") + privilege_levels.pop()
    is_clock = name.startswith(("cpu-clock", "task-clock"))
    unit = "nanoseconds" if is_clock else "cycles" if "cycles" in name else "count"
    return Event(name, unit if has_period else "count")


class _LineBatch(dict[str, int]):
    """Maps lines to codes. Each frame is parsed once, as is each sample minus its timestamp."""

    def __init__(self, reader: PerfScriptReader) -> None:
        self._reader = reader
        self._locations = LocationTable()
        self._code_by_untimed_line: dict[tuple[str, str], int] = {}
        self._frames: list[tuple[int, int, int]] = []
        """Location, address and kind of each distinct frame or source line."""
        self._samples: list[tuple[str, Context, int, int]] = []
        """Event, context, period or -1, and the location on the sample line."""
        self._codes: list[Ints] = []
        self._time_texts: list[str] = []
        self.times: list[Ints] = []
        """For each call of `add_lines`, the timestamps of its samples in ns."""
        self.line_count = 0

    def add_lines(self, first_line_number: int, lines: list[str]) -> None:
        """Append `lines`, or raise `FormatError` with the number of the first invalid one."""
        try:
            codes = np.fromiter(map(self.__getitem__, lines), np.int32, len(lines))
        except _InvalidLineError as error:
            line, expected = error.args[0], "a sample or a frame as perf script prints them"
            raise build_line_error(first_line_number + lines.index(line), line, expected) from None
        self._codes.append(codes[codes != _IGNORED_LINE])
        self.line_count += len(lines)
        seconds = np.array(self._time_texts, float)
        self.times.append(np.rint(np.minimum(seconds, _MAX_SECONDS) * 1e9).astype(np.int64))
        self._time_texts.clear()

    def drop_last_sample(self) -> None:
        """Remove the last sample and its frames."""
        codes = np.concatenate([*self._codes, np.zeros(0, np.int32)])
        self._codes = [codes[: np.flatnonzero(codes < 0).max(initial=0)]]

    def has_stacks(self) -> bool:
        """Return whether any frame line was parsed."""
        return any(kind == _CALL_FRAME for _, _, kind in self._frames)

    def count_distinct_lines(self) -> int:
        """Return the number of distinct frames and samples parsed so far."""
        return len(self._frames) + len(self._samples)

    def __missing__(self, line: str) -> int:
        head, _, tail = line.partition(": ")
        task, _, time = head.rpartition(" ")
        is_timed = "." in time and len(time) < 24 and time.replace(".", "", 1).isdecimal()
        if is_timed and (code := self._code_by_untimed_line.get((task, tail))):
            self._time_texts.append(time)
            return code
        dialect = self._reader.dialect
        if dialect and (header := dialect.match_sample(line)):
            fields = header.groupdict()
            code = self._add_sample(fields, *parse_sample_frame(header))
            if sample_time := fields.get("time"):
                self._time_texts.append(sample_time)
            if sample_time == time:
                self._code_by_untimed_line[task, tail] = code
            if sample_time:  # Not cached, because each occurrence adds a time.
                return code
        elif is_other_record(line):
            # Not cached, because each occurrence counts.
            if lost_match := _LOST_RECORD.search(line.rstrip()):
                self._reader.add_lost_samples(int(lost_match[1]))
            return _IGNORED_LINE
        else:
            code = self._parse_line(line, dialect)
        self[line] = code
        return code

    def _parse_line(self, line: str, dialect: Dialect | None) -> int:
        """Return the code of a line that starts no record."""
        text = line.strip()
        if is_comment(text):
            header_name, _, value = text[1:].partition(" : ")
            if field := _METADATA_FIELD_BY_HEADER.get(header_name.strip()):
                changes: dict[str, Any] = {field: value.strip()}
                self._reader.metadata = self._reader.metadata._replace(**changes)
            return _IGNORED_LINE
        if is_auxiliary_line(line):
            return _IGNORED_LINE
        if not (dialect and self._samples):
            raise _InvalidLineError(line)
        if source_line := parse_source_line(line):
            file, line_number, is_inlined = source_line
            location = self._locations.intern_location("", ("", file, line_number))
            self._frames.append((location, 0, _INLINED_SOURCE_LINE if is_inlined else _SOURCE_LINE))
            return len(self._frames) - 1
        frame = split_frame(text)
        # With `srcline`, an inlined frame has no image.
        may_omit_image = not dialect.has_images or (dialect.has_source_lines and line[0] == "\t")
        if not (frame and (text.endswith(")") or (may_omit_image and line[0].isspace()))):
            raise _InvalidLineError(line)
        address, symbol, image = frame
        kind = _INLINED_FRAME if image == INLINED else _CALL_FRAME
        location = self._locations.intern_location(UNKNOWN if kind else image, (symbol, "", 0))
        self._frames.append((location, int(address, 16) % 2**63, kind))
        return len(self._frames) - 1

    def _add_sample(self, fields: dict[str, str | None], symbol: str, image: str) -> int:
        pid, tid, cpu = (max(int(fields.get(key) or NO_ID), NO_ID) for key in ("pid", "tid", "cpu"))
        context = Context(fields["comm"] or "", pid, tid, cpu)
        event, period = fields.get("event") or "samples", int(fields.get("period") or -1)
        location = self._locations.intern_location(image, (symbol, "", 0))
        self._samples.append((event, context, period, location))
        return _FIRST_SAMPLE + 1 - len(self._samples)

    def build_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield the batch as one block in epoch 0, or nothing if it has no samples."""
        if not any(map(len, self._codes)):
            return
        event_names, sample_contexts, periods, sample_locations = zip(*self._samples, strict=True)
        codes, locations = self._resolve_locations(sample_locations)
        starts = np.flatnonzero(codes < 0)
        sample_ids = _FIRST_SAMPLE - codes[starts]
        depths = np.diff(starts, append=len(codes)) - 1
        if depths.any():
            self._reader.metadata = self._reader.metadata._replace(calls="stacks")
        event_keys, event_ids = intern_items(
            zip(event_names, (entry >= 0 for entry in periods), strict=True)
        )
        contexts, context_ids = intern_items(sample_contexts)
        presymbolized = PresymbolizedLocations()
        period = np.abs(np.array(periods, np.int64))[sample_ids]
        locations = np.delete(locations, starts[depths > 0])
        yield (
            0,
            presymbolized.build_block(
                [_parse_event(*entry) for entry in event_keys],
                self._locations.export_locations(locations, presymbolized),
                np.maximum(depths, 1),
                np.ones(len(sample_ids), np.int64),
                period,
                event_ids[sample_ids],
                contexts,
                context_ids[sample_ids],
                self._reader.build_timeline(np.concatenate(self.times)[: len(period)], period),
            ),
        )

    def _resolve_locations(self, sample_locations: tuple[int, ...]) -> tuple[Ints, Ints]:
        """Return the code and location of each sample line and each physical frame.

        A source line is merged into the line before it, and an inlined frame into the frame after
        it if that has the same address.
        """
        # Negative codes index from the end, which has a row for each sample line.
        table = np.zeros((len(self._frames) + len(sample_locations) + 1, 3), np.int64)
        table[: len(self._frames)] = np.array(self._frames, np.int64).reshape(-1, 3)
        table[len(self._frames) : -1, 0] = sample_locations[::-1]
        table[len(self._frames) :, 1] = -1
        codes = np.concatenate(self._codes)
        locations = table[:, 0].astype(np.int32)[codes]
        if not table[:, 2].any():
            return codes, locations
        kinds = table[:, 2].astype(np.int8)[codes]
        if len(rows := np.flatnonzero(is_source_line := kinds >= _SOURCE_LINE)):
            locations[rows - 1] = self._locations.attach_source_lines(
                locations[rows - 1], locations[rows]
            )
            kinds[rows[kinds[rows] == _INLINED_SOURCE_LINE] - 1] = _INLINED_FRAME
            codes, locations, kinds = (row[~is_source_line] for row in (codes, locations, kinds))
        rows = np.flatnonzero((kinds[:-1] == _INLINED_FRAME) & (codes[:-1] >= 0))
        is_merged = np.zeros(len(codes), bool)
        is_merged[rows] = table[codes[rows], 1] == table[codes[rows + 1], 1]
        self._locations.merge_inlined_frames(locations, is_merged)
        return codes[~is_merged], locations[~is_merged]


class PerfScriptReader(TextReader):
    """Reads `perf script` output in batches of bounded size."""

    batch_lines = 4_000_000
    batch_distinct_lines = 400_000

    def __init__(self, source: Input, time_axis: TimeAxis | None = None) -> None:
        super().__init__(source)
        self._time_axis = time_axis
        self.dialect: Dialect | None = None
        self._time_range: list[int] = []

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield one block for each batch. Batches are split only at the start of a sample."""
        batch = _LineBatch(self)
        for first_line_number, lines in self.iter_line_batches():
            if self.is_at_unterminated_line and not _is_complete_line(lines[0]):
                is_frame = lines[0][0] == " " and split_frame(lines[0].strip())
                if lines[0][0] == "\t" or (is_frame and batch.has_stacks()):
                    batch.drop_last_sample()
                self.note_truncated_line(
                    first_line_number, "is truncated, so its sample is omitted"
                )
                break
            self.dialect = dialect = self.dialect or detect_dialect(lines)
            if dialect and (
                batch.line_count > self.batch_lines
                or batch.count_distinct_lines() > self.batch_distinct_lines
            ):
                starts = (index for index, line in enumerate(lines) if dialect.match_sample(line))
                if (start := next(starts, None)) is not None:
                    self._feed_batch(batch, first_line_number, lines[:start])
                    yield from batch.build_blocks()
                    batch, first_line_number, lines = (
                        _LineBatch(self),
                        first_line_number + start,
                        lines[start:],
                    )
            self._feed_batch(batch, first_line_number, lines)
        yield from batch.build_blocks()

    def add_lost_samples(self, count: int) -> None:
        """Add `count` to the `lost` counter."""
        lost_count = self.metadata.counters.get("lost", 0) + count
        self.metadata = self.metadata._replace(counters=frozendict(lost=lost_count))

    def _feed_batch(self, batch: _LineBatch, first_line_number: int, lines: list[str]) -> None:
        batch.add_lines(first_line_number, lines)
        if len(times := batch.times[-1]):
            bounds = [*self._time_range, int(times.min()), int(times.max())]
            self._time_range = [min(bounds), max(bounds)]
            duration = round((max(bounds) - min(bounds)) / 1e9, 6)
            self.metadata = self.metadata._replace(duration=duration)

    def build_timeline(self, times: Ints, period: Ints) -> Timeline | None:
        """Return the timeline of a batch's samples, or None unless each has a timestamp."""
        # perf prints samples in order, so other values are the differences of `--deltatime`.
        is_ordered = np.count_nonzero(np.diff(times) < 0) <= max(len(times) // 10, 1)
        if not (self._time_axis and len(times) == len(period) and is_ordered):
            return None
        return build_timeline(
            self._time_axis._replace(clock_start=self._time_range[0]), times, period
        )


def _is_complete_line(line: str) -> bool:
    """Return whether `line` ends with an image, or is a sample that ends with its event."""
    if dialect := detect_dialect([line]):
        header = dialect.match_sample(line)
        if header and header.end() == len(header.string):
            return "event" in header.groupdict()
    return bool(_FINAL_IMAGE.search(line))
