"""Reads the maps that bpftrace prints: `@[`, a frame on each line, innermost first, and `]: N`."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

from opstore.errors import FormatError
from opstore.model.frame import UNKNOWN
from opstore.readers.base import Probe, Reader
from opstore.readers.folded import EVENT, FoldedReader
from opstore.readers.perfscript_syntax import detect_dialect, split_frame
from opstore.readers.text import build_line_error, is_comment
lazy from opstore.model.frame import Frame

_ENTRY_START = re.compile(r"(?:\^C)?@(\w*)\[(.*)")
_ENTRY_END = re.compile(r"(.*)\]:\s*(\d{1,19})")
_MESSAGE = re.compile(r"Attach(ing|ed) \d+ probes?\.*|\^C")
_OFFSET = re.compile(r"\+(\d+|0x[0-9a-f]+)$|^0x[0-9a-f]+$")
_LOST_EVENTS = re.compile(r"Lost \d+ events?")
_KEY_TOKEN = re.compile(r",(?=\s|$)|[(<\[]|[)\]]|(?<!-)>")
_MAX_ENTRY_LINES = 1 << 16
_MAX_DIALECT_ENTRIES = 4096


class _Entry(NamedTuple):
    line_number: int
    event: str
    keys: list[str]
    """The keys that are neither stacks nor empty."""
    separator_count: int
    frames: list[str]
    sample_count: int


def _split_keys(text: str) -> list[str]:
    """Split `text` at each `, ` outside brackets, or at all of them if brackets do not balance."""
    if "," not in text:
        return [text]
    depth, commas = 0, []
    for token in _KEY_TOKEN.finditer(text):
        if token[0] == ",":
            commas.append((token.start(), depth))
        else:
            depth += 1 if token[0] in "(<[" else -1
    ends = [position for position, comma_depth in commas if depth or comma_depth <= 0]
    return [text[start + 1 : end] for start, end in pairwise([-1, *ends, len(text)])]


def detect_reader(probe: Probe) -> Reader | None:
    """Return a reader if `probe.line` starts a map entry."""
    if not _ENTRY_START.match(probe.line):
        return None
    # In `perf script` text, a thread's name may start with `@[`.
    is_map = any(map(_ENTRY_END.fullmatch, probe.lines)) or not detect_dialect([probe.line])
    return BpftraceReader(probe.source) if is_map else None


class BpftraceReader(FoldedReader):
    """Each map is an event. Keys that are not stacks, such as comm, become the outermost frames."""

    separator = "\n"

    def read_stacks(self) -> Iterator[tuple[str, str, int]]:
        """Yield each map entry's event name, newline-separated frames and count.

        All entries of a map have the same number of keys, so any further comma is part of a key.
        """
        entries = self._read_entries()
        first_entries = list(islice(entries, _MAX_DIALECT_ENTRIES))
        separator_counts: dict[str, int] = {}
        for entry in sorted(first_entries, key=lambda entry: entry.separator_count):
            separator_counts.setdefault(entry.event, entry.separator_count)
        for entry in chain(first_entries, entries):
            keys = entry.keys
            expected_count = separator_counts.setdefault(entry.event, entry.separator_count)
            if surplus_count := entry.separator_count - expected_count:
                if surplus_count < 0 or len(keys) - surplus_count != 1:
                    raise FormatError(
                        f"the entry at line {entry.line_number} has {entry.separator_count + 1} "
                        f"comma-separated keys, but others in its map have {expected_count + 1}"
                    )
                keys = [", ".join(keys)]
            yield entry.event, "\n".join(keys + entry.frames[::-1]), entry.sample_count

    def _read_entries(self) -> Iterator[_Entry]:
        event, entry_line_number, separator_count = "", 0, 0
        has_indented_frames = False
        frames: list[str] = []
        keys: list[str] = []
        for line_number, line in self.iter_numbered_lines():
            text = line.strip()
            if start_match := _ENTRY_START.match(text):
                if entry_line_number:
                    break
                event, text, entry_line_number = (
                    start_match[1] or EVENT,
                    start_match[2],
                    line_number,
                )
            elif is_comment(text) or (not entry_line_number and _MESSAGE.fullmatch(text)):
                continue
            elif text.startswith("Lost ") and _LOST_EVENTS.fullmatch(text):
                self.note_omission(f"bpftrace reported {text!r} at line {line_number}")
                continue
            elif not entry_line_number:
                raise build_line_error(line_number, line, "an entry of a bpftrace map")
            end_match = _ENTRY_END.fullmatch(text) if "]:" in text else None
            if start_match or end_match or text.startswith(","):
                line_keys = _split_keys(end_match[1] if end_match else text)
                keys += filter(None, map(str.strip, line_keys))
                separator_count += len(line_keys) - 1
            elif has_indented_frames and not line[0].isspace():
                raise build_line_error(line_number, line, "an indented frame")
            else:
                has_indented_frames = line[0].isspace()
                frames.append(text)
            if end_match:
                count = int(end_match[2])
                yield _Entry(entry_line_number, event, keys, separator_count, frames, count)
                frames, keys, entry_line_number, separator_count = [], [], 0, 0
            elif line_number - entry_line_number > _MAX_ENTRY_LINES:
                break
        if entry_line_number:
            raise FormatError(f"the entry at line {entry_line_number} does not end in `]: COUNT`")

    def parse_frame(self, text: str) -> tuple[str, Frame]:
        """Return the image name and the frame for one stack line, without its offset."""
        # stack(perf) puts an address before the name, and for user code the image after it.
        frame_fields = split_frame(text) if text.find(" ") >= 4 else None
        _, name, image = frame_fields or ("", text, UNKNOWN)
        return image, (_OFFSET.sub("", name), "", 0)
