"""A segment: one stored block with its summaries, read part by part and without numpy."""

from functools import lru_cache
from itertools import accumulate
from operator import add, eq, mul
lazy from collections.abc import Callable, Collection, Sequence

from opstore.encoding.catalog import WORD, decode_events, decode_images, decode_time_axis
from opstore.encoding.columns import Part
from opstore.encoding.schema import (
    check_lengths,
    check_row_count,
    check_value_range,
    load_json,
    validate_json,
)
from opstore.errors import FormatError, translate_decode_errors
from opstore.model.context import Context
from opstore.table import take_values
lazy from opstore.encoding.decode import attach_timeline, decode_block
lazy from opstore.encoding.time_summary import TIME_SUMMARY_PARTS, decode_time_summary
lazy from opstore.model.image import Image
lazy from opstore.model.symbols import SymbolColumns
lazy from opstore.model.time_axis import TimeAxis
lazy from opstore.profile.block import Block
lazy from opstore.table import Columns

SUMMARY_KEYS = {
    "images": ("event", "context", "image"),
    "symbols": ("event", "symbol"),
    "commands": ("event", "context", "symbol"),
    "inclusive": ("event", "symbol"),
    "edges": ("event", "caller", "symbol"),
    "addresses": ("event", "symbol", "offset"),
}

_REREAD_PARTS = ("catalog", "contexts", "names")
_RECORDS_SCHEMA = [[(WORD, [(str, str, int)])]]
_JIT_LINES_SCHEMA = [{str: [(WORD, int)]}]


class Segment:
    """One stored block. `read` returns a part's bytes; invalid data raises `CorruptDataError`."""

    def __init__(self, path: str, parts: Collection[str], read: Callable[[str], bytes]) -> None:
        self.path = path
        self.parts = parts
        self.read = read
        self._parsed_parts: dict[str, Part] = {}
        self._symbol_table: SymbolColumns | None = None
        with translate_decode_errors(path):
            catalog = self.read_part("catalog")
            self.events = decode_events(catalog.decode_json("events"))
            self.images = list(_decode_image_list(catalog.decode_bytes("images", "json")))

    def read_part(self, name: str) -> Part:
        """Return the part `name`. Raises `FormatError`."""
        if name not in self.parts:
            raise FormatError(f"part `{name}` is missing")
        if name not in _REREAD_PARTS:
            return Part(self.read(name))
        if name not in self._parsed_parts:
            self._parsed_parts[name] = Part(self.read(name))
        return self._parsed_parts[name]

    def load_records(self) -> None:
        """Load the presymbolized frames and JIT lines of images. Reports by symbol need neither."""
        if "jit_lines" in self.parts and not any(image.lines for image in self.images):
            self._load_jit_lines()
        image_indexes = [
            index
            for index, image in enumerate(self.images)
            if image.kind == "records" and not image.records
        ]
        if image_indexes:
            with translate_decode_errors(self.path):
                tables = validate_json(
                    self.read_part("records").decode_json("records"), _RECORDS_SCHEMA, "records"
                )
                check_row_count("records", len(tables), len(image_indexes))
                for index, records in zip(image_indexes, tables, strict=True):
                    self.images[index] = self.images[index]._replace(records=records)

    def _load_jit_lines(self) -> None:
        image_indexes = [index for index, image in enumerate(self.images) if image.kind == "jit"]
        with translate_decode_errors(self.path):
            tables = self.read_part("jit_lines").decode_json("lines")
            validate_json(tables, _JIT_LINES_SCHEMA, "jit_lines")
            check_row_count("jit_lines", len(tables), len(image_indexes))
        for index, table in zip(image_indexes, tables, strict=True):
            lines = frozendict(
                (offset, (file, line)) for file in table for offset, line in table[file]
            )
            self.images[index] = self.images[index]._replace(lines=lines)

    def read_contexts(self) -> list[Context]:
        """Return the contexts, indexed by context id."""
        with translate_decode_errors(self.path):
            part = self.read_part("contexts")
            numbers = {name: part.decode_numbers(name) for name in ("pid", "tid", "cpu")}
            texts = {name: part.decode_texts(name) for name in ("comm", "cgroup", "labels")}
            check_lengths({**numbers, **texts})
            for name, column in numbers.items():
                check_value_range(name, 0, max(column, default=0), 1 << 63)
            pid, cpu = ([value - 1 for value in numbers[name]] for name in ("pid", "cpu"))
            tid = [t - 2 if t else p for p, t in zip(pid, numbers["tid"], strict=True)]
            comm, cgroup, labels = texts.values()
            for text in set(labels) - {""}:
                validate_json(load_json(text.encode(errors="surrogateescape")), dict, "labels")
            return list(map(Context._make, zip(comm, pid, tid, cpu, cgroup, labels, strict=True)))

    def read_symbols(self) -> SymbolColumns:
        """Return the symbol table, which is decoded once."""
        self._symbol_table = self._symbol_table or self._read_symbols()
        return self._symbol_table

    def _read_symbols(self) -> SymbolColumns:
        with translate_decode_errors(self.path):
            part = self.read_part("names")
            sizes = part.decode_numbers("size").tolist()
            gaps = part.decode_numbers("address_gap")
            check_row_count("address_gap", len(gaps), len(sizes))
            addresses = list(accumulate(map(add, gaps, [0, *sizes], strict=False)))
            if addresses and addresses[-1] >> 64:  # The gap to a lower address wraps around.
                addresses = [address & 0xFFFF_FFFF_FFFF_FFFF for address in addresses]
            symbols = SymbolColumns(
                part.decode_numbers("image").tolist(),
                addresses,
                sizes,
                part.decode_texts("name"),
            )
            check_lengths({"image": symbols.image, "size": sizes, "name": symbols.name})
            _check_ids("image", symbols.image, len(self.images), "images")
            return symbols

    def read_summary(self, kind: str, images: Sequence[bool]) -> Columns | None:
        """Return the stored summary `kind`, or None. It may omit unselected `images`."""
        if kind not in self.parts:
            return None
        return self.decode_summary(self.read(kind), kind)

    def decode_summary(self, data: bytes, kind: str) -> Columns:
        """Decode the summary part `data`, and validate its ids against this segment."""
        with translate_decode_errors(self.path):
            summary = decode_summary_columns(Part(data), kind)
            self._check_summary_ids(summary)
            return summary

    def read_time_axis(self) -> TimeAxis | None:
        """Return the axis of the stored intervals, or None if no sample has a time."""
        if "time_axis" not in self.parts:
            return None
        with translate_decode_errors(self.path):
            return decode_time_axis(self.read_part("time_axis").decode_json("axis"))

    def read_time_summary(self, kind: str, bin_by_interval: Sequence[int]) -> Columns | None:
        """Return the summary `kind` with a `bin` column, or None if none is stored by interval."""
        if TIME_SUMMARY_PARTS.get(kind) not in self.parts:
            return None
        with translate_decode_errors(self.path):
            summary = decode_time_summary(self.read_part(TIME_SUMMARY_PARTS[kind]), bin_by_interval)
            keys, image_count = summary.pop("key"), max(len(self.images), 1)
            if kind == "symbols":
                summary["symbol"] = keys
            else:
                summary["context"] = [key // image_count for key in keys]
                summary["image"] = [key % image_count for key in keys]
            self._check_summary_ids(summary)
            return summary

    def _check_summary_ids(self, summary: Columns) -> None:
        _check_ids("event", summary["event"], len(self.events), "events")
        if "image" in summary:
            _check_ids("image", summary["image"], len(self.images), "images")
        if "context" in summary:
            context_count = self.read_part("contexts").get_row_count("comm")
            _check_ids("context", summary["context"], context_count, "contexts")
        for name in {"symbol", "caller"} & summary.keys():
            _check_ids(name, summary[name], self._get_symbol_count(), "symbols")

    def _get_symbol_count(self) -> int:
        return self.read_part("names").get_row_count("name")

    def read_block(self, time_axis: TimeAxis | None = None) -> Block:
        """Decode and validate the block. With `time_axis`, it has its timeline on that axis."""
        self.load_records()
        with translate_decode_errors(self.path):
            block = decode_block(
                self.read_part,
                "arcs" in self.parts,
                self.events,
                self.images,
                self.read_contexts(),
                self.read_symbols(),
            )
            if time_axis and (stored_axis := self.read_time_axis()):
                return attach_timeline(block, self.read_part("times"), stored_axis, time_axis)
            return block


@lru_cache(maxsize=16)
def _decode_image_list(data: bytes) -> tuple[Image, ...]:
    """Return the images of a catalog. Consecutive epochs mostly have the same ones."""
    return tuple(decode_images(load_json(data)))


def _check_ids(name: str, ids: Sequence[int], count: int, table: str) -> None:
    max_id = len(ids) - 1 if isinstance(ids, range) else max(ids, default=-1)
    check_value_range(name, 0, max_id, count, table)


def _decode_ids(part: Part, name: str) -> Sequence[int]:
    """Return column `name`; symbols that are all in order, as with one event, as a `range`."""
    ids = part.decode_numbers(name)
    is_range = name == "symbol" and all(map(eq, ids, range(len(ids)), strict=True))
    return range(len(ids)) if is_range else ids.tolist()


def decode_summary_columns(part: Part, kind: str) -> Columns:
    """Return the keys and counts of a summary part of `kind`. Raises `FormatError`."""
    summary: Columns = {name: _decode_ids(part, name) for name in SUMMARY_KEYS[kind]}
    summary["samples"] = samples = part.decode_numbers("samples").tolist()
    check_lengths(summary)
    steps = part.decode_numbers("period_step").tolist()
    _check_ids("event", summary["event"], len(steps), "period steps")
    if len(steps) == 1:  # Equal periods share one object, which makes sorting them faster.
        period = list(map({n: n * steps[0] for n in set(samples)}.__getitem__, samples))
    else:
        period = list(map(mul, samples, take_values(steps, summary["event"]), strict=True))
    row_steps, corrections = part.decode_numbers("rest_row_step"), part.decode_numbers("rest")
    check_row_count("rest", len(corrections), len(row_steps))
    if row_steps:
        check_value_range("rest_row_step", 0, sum(row_steps), len(period))
        for row, correction in zip(accumulate(row_steps), corrections, strict=True):
            period[row] += correction >> 1 ^ -(correction & 1)
        check_value_range("period", min(period), 0, 1 << 63)
    return summary | {"period": period}
