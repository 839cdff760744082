"""Reads an input as lines of text, in batches of bounded size."""

import codecs
import io
import re
from collections.abc import Callable, Iterator

from opstore.errors import FormatError
from opstore.readers.base import Reader
from opstore.readers.input import Input

_CHUNK_BYTES = 1 << 20
_MAX_LINE_LENGTH = 16 << 20
_BINARY = re.compile("[\0-\x08\x0e-\x19]")
_COMMENT = re.compile(r"\s*(#(\s|$)|$)")


class ComputingDict[Key, Value](dict[Key, Value]):
    """Caches `compute(key)`. `__getitem__` on a cached key runs no Python code."""

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: Key) -> Value:
        value = self[key] = self._compute(key)
        return value


def _create_decoder(prefix: bytes) -> io.IncrementalNewlineDecoder:
    is_utf16 = prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8-sig", "surrogateescape")
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)


def is_comment(line: str) -> bool:
    """Return whether `line` is a `#` comment or blank."""
    return bool(_COMMENT.match(line))


def get_first_lines(prefix: bytes) -> list[str] | None:
    """Return the stripped non-comment lines of `prefix`, or None if it is binary."""
    text = _create_decoder(prefix).decode(prefix)
    if _BINARY.search(text, 0, 1024):
        return None
    return [line.strip() for line in text.split("\n") if not is_comment(line)]


class TextReader(Reader):
    """A reader of lines. It notes a last line without a line terminator as possibly truncated."""

    def __init__(self, source: Input) -> None:
        super().__init__()
        self.source = source
        self.is_at_unterminated_line = False
        """Whether the current batch is the last line alone, and that has no line terminator."""
        self._note = self._truncation_note = ""

    def iter_line_batches(self) -> Iterator[tuple[int, list[str]]]:
        """Yield batches of lines, each with its first line number, counted from 1."""
        decoder, line_number, partial_line = _create_decoder(self.source.prefix), 1, ""
        is_final = False
        while not is_final:
            data = self.source.read(_CHUNK_BYTES)
            is_final = not data
            lines = (partial_line + decoder.decode(data, is_final)).split("\n")
            partial_line = lines.pop()
            yield line_number, lines
            line_number += len(lines)
            if len(partial_line) > _MAX_LINE_LENGTH:
                raise FormatError(
                    f"line {line_number} is longer than the limit of {_MAX_LINE_LENGTH >> 20} MB"
                )
        if not is_comment(partial_line):
            self.is_at_unterminated_line = True
            self.note_truncated_line(line_number, "has no line terminator, and may be truncated")
            yield line_number, [partial_line]

    def iter_numbered_lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line with its line number, counted from 1."""
        for first_line_number, lines in self.iter_line_batches():
            yield from enumerate(lines, first_line_number)

    def note_omission(self, note: str) -> None:
        """Report in `metadata.incomplete` what was not read. It replaces an earlier `note`."""
        self._note = note
        self._update_incomplete()

    def note_truncated_line(self, line_number: int, description: str) -> None:
        """Report in `metadata.incomplete` that the last line may be truncated."""
        self._truncation_note = f"line {line_number} {description}"
        self._update_incomplete()

    def _update_incomplete(self) -> None:
        notes = filter(None, (self._note, self._truncation_note))
        self.metadata = self.metadata._replace(incomplete="; ".join(notes))


def build_line_error(line_number: int, line: str, expected: str) -> FormatError:
    """Return an error that quotes `line` and states the `expected` syntax."""
    text = line.strip()
    excerpt = text if len(text) <= 80 else f"{text[:40]}...{text[-40:]}"
    return FormatError(f"line {line_number} is not {expected}: {excerpt!r}")
