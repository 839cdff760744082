"""Reads folded stacks: on each line the frames, outermost first, and then a count."""

import re
from array import array
from collections.abc import Iterator
lazy from decimal import Decimal

import numpy as np

from opstore.convert.presymbolized import PresymbolizedLocations
from opstore.errors import FormatError
from opstore.model.context import NO_ID, Context
from opstore.model.frame import UNKNOWN
from opstore.model.image import KERNEL
from opstore.model.metadata import Event
from opstore.model.runtime_names import format_python_name, is_script_path
from opstore.profile.arrays import Ints, intern_items
from opstore.profile.block import MAX_COUNT, Block
from opstore.readers.base import Probe, Reader
from opstore.readers.input import Input
from opstore.readers.text import (
    ComputingDict,
    TextReader,
    build_line_error,
    get_first_lines,
    is_comment,
)
lazy from opstore.model.frame import Frame
lazy from opstore.readers.weights import convert_weights

type _StackCounts = dict[tuple[str, str], int | Decimal]

EVENT = "samples"
_TRAILING_COUNT = re.compile(r"\s\d+(?:\.\d+(?:[eE][-+]?\d+)?)?$")
_DECIMAL_COUNT = re.compile(r"\d{1,19}\.\d{1,30}(?:[eE][-+]?\d\d?)?|\d[eE]-\d\d?")
_TWO_COUNTS = re.compile(r"\s(?:\d+\s+\d+(?:\.\d+)?|\d+\.\d+\s+\d+\.\d+)$")
_LABEL = re.compile(r"(?:(?:Grand |Sub)?[Tt]otal|TOTAL|Sum|SUM)s?(?: [\w ]+)?$|\w[\w .-]*:(?:\s|$)")
_SIGNATURE = re.compile(r'::|\S[(<]|^[-+]?[\[<]|[)\]>"]$')
# async-profiler marks kernel, compiled, inlined, interpreted and C1-compiled frames.
_FRAME_TYPE_SUFFIXES = ("_[k]", "_[j]", "_[i]", "_[0]", "_[1]")
_PY_SPY_FRAME = re.compile(r"(.+?) \((.+?(?=:\d)|.+\.pyx?|<.+>)(?::(\d{1,9}))?\)")
# The standard library's `profiling.sampling` writes FILE:FUNCTION:LINE, beneath the thread's id.
_SAMPLING_FRAME = re.compile(r"(.+\.pyw?|<[^:]+>|[\w-]+):([\w.<>]+):(?:(\d{1,9})|-1|None)")
_THREAD_ROOT = re.compile(r"tid:(\d{1,18});")
# A session never stores command arguments.
_PY_SPY_COMMAND = re.compile(r'\b(process \d+):".*?"(?=;|$)')


def is_stack(line: str) -> bool:
    """Return whether `line` is a folded stack, allowing for one truncated before its count."""
    return bool(_TRAILING_COUNT.search(line[-32:])) or line.count(";") > 100


def _is_prose(name: str) -> bool:
    """Return whether `name` is a number or several words, and no function signature."""
    return name.isdecimal() or (len(name.split(None, 1)) > 1 and not _SIGNATURE.search(name))


def _is_function_stack(line: str) -> bool:
    return is_stack(line) and (";" in line or not _is_prose(line.rsplit(None, 1)[0]))


def detect_reader(probe: Probe) -> Reader | None:
    """Return a reader if `probe.line` is a stack of several frames, or most lines are stacks."""
    is_folded = is_stack(probe.line) and (
        ";" in probe.line or 2 * sum(map(_is_function_stack, probe.lines)) >= len(probe.lines)
    )
    return FoldedReader(probe.source) if is_folded else None


def _is_differential(lines: list[str]) -> bool:
    """Return whether the stacks in `lines` have two counts. The last line may be truncated."""
    stacks = [line for line in lines if ";" in line]
    return bool(stacks) and all(_TWO_COUNTS.search(line[-64:]) for line in stacks[:-1] or stacks)


def _create_frame(function: str, path: str, line: str | None) -> Frame:
    """Native frames keep their names, since their paths are those of any inlined code."""
    is_python = is_script_path(path) or "." not in path
    return format_python_name(function, path) if is_python else function, path, int(line or 0)


class _TitleCheck:
    """Distinguishes titles, footers and messages that end in a number from one-frame stacks.

    A label (`Total`, `Error: x`) is suspect on any line, and prose before the first stack or after
    the last. A suspect is a stack only if it is also the outermost frame of a deeper stack.
    """

    def __init__(self) -> None:
        self.roots: set[str] = set()
        self.last_stack_line_number = 0
        self.has_decimal_stacks = False
        self.decimal_lines: dict[str, tuple[int, str]] = {}
        """Single frames with a decimal point in their count: suspect if no deeper stack has one."""
        self._suspects: dict[str, tuple[int, str]] = {}
        self._inner_prose: dict[str, tuple[int, str]] = {}

    def add_single_frame(self, name: str, line_number: int, line: str) -> None:
        """Classify a line whose only frame is `name`."""
        if _LABEL.match(name):
            self._suspects.setdefault(name, (line_number, line))
        elif not _is_prose(name):
            self.last_stack_line_number = line_number
        elif self.last_stack_line_number:
            self._inner_prose[name] = line_number, line
        else:
            self._suspects.setdefault(name, (line_number, line))

    def check_suspects(self) -> None:
        """Raise `FormatError` for the first line that is not a stack."""
        footers = [
            item for item in self._inner_prose.items() if item[1][0] > self.last_stack_line_number
        ]
        suspects = [*self._suspects.items(), *footers]
        if self.roots and not self.has_decimal_stacks:
            suspects += self.decimal_lines.items()
        if lines := [line for name, line in suspects if name not in self.roots]:
            error = build_line_error(*min(lines), "a stack, but a title, footer or message")
            raise FormatError(f"{error}. Delete it, or put `;` after the name if it is a frame")


class FoldedReader(TextReader):
    """Reads folded stacks. Subclasses override `read_stacks` and `parse_frame`."""

    separator = ";"
    batch_characters = 96 << 20

    def __init__(self, source: Input) -> None:
        super().__init__(source)
        self.metadata = self.metadata._replace(calls="stacks")
        self._has_fractions = self._has_integer_blocks = False

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield a block of summed stacks for about every `batch_characters` of distinct text."""
        counts: _StackCounts = {}
        buffered_size = 0
        for event, stack, count in self.read_stacks():
            if (key := (event, stack)) not in counts:
                buffered_size += len(stack) + 200
            counts[key] = counts.get(key, 0) + count
            if buffered_size > self.batch_characters:
                yield 0, self._build_block(counts)
                counts, buffered_size = {}, 0
        if counts:
            yield 0, self._build_block(counts)

    def read_stacks(self) -> Iterator[tuple[str, str, int | Decimal]]:
        """Yield an event, frames joined by `separator`, and a count."""
        is_differential = _is_differential(get_first_lines(self.source.prefix) or [])
        expected = f"a stack followed by {'two counts' if is_differential else 'a number'}"
        if is_differential:
            self.note_omission("it is differential, and only each line's second count was read")
        title_check = _TitleCheck()
        for line_number, line in self.iter_numbered_lines():
            if is_comment(line):
                continue
            *frames, count_text = line.rsplit(None, 1)
            stack = "".join(frames).strip()
            is_integer = count_text.isdecimal() and len(count_text) < 20
            if not (is_integer or _DECIMAL_COUNT.fullmatch(count_text)):
                raise build_line_error(line_number, line, expected)
            if is_differential:
                *frames, first_count_text = stack.rsplit(None, 1) or [""]
                if not (first_count_text.isdecimal() or _DECIMAL_COUNT.fullmatch(first_count_text)):
                    raise build_line_error(line_number, line, expected)
                stack = "".join(frames)
            if (root_length := stack.find(";")) < 0:
                title_check.add_single_frame(stack, line_number, line)
                if not is_integer:
                    title_check.decimal_lines.setdefault(stack, (line_number, line))
            else:
                title_check.has_decimal_stacks |= not is_integer
                title_check.roots.add(stack[:root_length].rstrip())
                title_check.last_stack_line_number = line_number
                stack = stack.removesuffix(";")
            if ':"' in stack:
                stack = _PY_SPY_COMMAND.sub(r"\1", stack)
            if count := int(count_text) if is_integer else Decimal(count_text):
                self._has_fractions |= not is_integer and bool(
                    count % 1 if count < MAX_COUNT else 0
                )
                yield EVENT, stack, count
        title_check.check_suspects()

    def parse_frame(self, text: str) -> tuple[str, Frame]:
        """Return the image name and the frame that `text` denotes."""
        if text.endswith(_FRAME_TYPE_SUFFIXES):
            return KERNEL if text.endswith("_[k]") else UNKNOWN, (text[:-4], "", 0)
        if len(text) < 2000 and (match := _PY_SPY_FRAME.fullmatch(text)):
            return UNKNOWN, _create_frame(match[1], match[2], match[3])
        if len(text) < 2000 and (match := _SAMPLING_FRAME.fullmatch(text)):
            return UNKNOWN, _create_frame(match[2], match[1], match[3])
        return UNKNOWN, (text, "", 0)

    def _build_block(self, counts: _StackCounts) -> Block:
        if (total := sum(counts.values())) >= MAX_COUNT:
            raise FormatError(f"the counts add up to {total}, over the limit of 2^63")
        presymbolized = PresymbolizedLocations()
        location_by_frame = ComputingDict[tuple[str, "Frame"], int](
            lambda image_and_frame: presymbolized.add_location(
                image_and_frame[0], image_and_frame[1:]
            )
        )
        location_by_text = ComputingDict[str, int](
            lambda text: location_by_frame[self.parse_frame(text.strip())]
        )
        locations, depths = array("i"), array("i")
        tids = array("q")
        for _, stack in counts:
            thread_root = _THREAD_ROOT.match(stack)
            tids.append(int(thread_root[1]) if thread_root else NO_ID)
            frames = stack.split(self.separator)[bool(thread_root) :]
            locations.extend(map(location_by_text.__getitem__, reversed(frames)))
            depths.append(len(frames))
        event_names, event_ids = intern_items(name for name, _ in counts)
        events = [Event(name, "count") for name in event_names]
        samples: Ints
        period: Ints
        if not self._has_fractions:
            samples = period = np.fromiter(map(int, counts.values()), np.int64)
            self._has_integer_blocks = True
        elif self._has_integer_blocks:
            raise FormatError(
                f"its first fractional count follows {self.batch_characters >> 20} MB of whole "
                "counts. Move a line with a fractional count to the top"
            )
        else:
            event, samples, period = convert_weights(np.fromiter(counts.values(), float), True)
            events = [event]
        distinct_tids, context_ids = np.unique(np.array(tids), return_inverse=True)
        contexts = [Context(tid=tid) for tid in distinct_tids.tolist()]
        return presymbolized.build_block(
            events,
            np.array(locations),
            np.array(depths),
            samples,
            period,
            event_ids,
            contexts,
            context_ids,
        )
