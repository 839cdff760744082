"""The syntax of `perf script` lines, and the dialect that one file's `-F` fields give it.

A sample is a header (comm to event), the fields that precede the ip, the ip or a line for each
frame, and the fields that follow it. perf escapes nothing, but right-aligns the ip in 16 columns.
"""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice

from opstore.convert.image_names import get_image_name
from opstore.model.frame import UNKNOWN

INLINED = "inlined"
_GUEST = r"(?:VM: *\d+ +)?(?:VCPU:\d+ +)?"
_SHORTEST_COMM = r"(?:(?P<comm>\S.{0,63}?)\s++)??"
# A comm has up to 15 bytes, which may look like the fields after it.
_LONGEST_COMM = r"(?:(?P<comm>.{0,14}\S|\S.{15,63}?)\s++)?"
_TASK = r"(?:(?P<pid>-?\d{1,9})/)?(?P<tid>-?\d{1,9})\s++"
_CPU = r"(?:\[(?P<cpu>-?\d{1,9})\]\s++)"
_MISC = r"(?:[KUHGg][KUHGgMESp]{0,5}\s++)?"
_TIME_OF_DAY = r"(?:\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d+\s++)?"
_TIME = r"(?P<time>\d{1,12}\.\d+):(?:\s++|$)"
_PERIOD = r"(?:(?P<period>\d{1,18})\s++)?"
# Without an event, a number is the period only if an address or a cgroup follows it, or nothing.
_FINAL_PERIOD = r"(?:(?P<period>\d{1,18})(?:$|\s++(?=[0-9a-f]{4,}\b|/|0\s)))?"
_EVENT = r"(?!(?:insn|ilen|IPC):)(?P<event>[A-Za-z_]\S*):(?:\s++|$)"

_FRAME = re.compile(r"([0-9a-f]{1,16})(?:\s+|$)(.*)")
_IMAGE = re.compile(r"(?:^|\s)\(([/\[].*|[^()]*)\)$")
_OFFSET = re.compile(r"\+0x[0-9a-f]+$")
_PAGE_SIZE = r"(?:N/A|\d+[BKMG])"
_NAMED_ADDRESS = re.compile(rf"(?<! ) ++([0-9a-f]{{1,16}})(?= [^\s|/])(?! {_PAGE_SIZE}(?: |$))")
_IP_WIDTH = 17
_BRANCH_FLAGS = r"/[MP-]N?/[X-]/[A-]/\d"
_TAGGED_FIELD = rf"(?:ABI:\d|ilen: \d|insn:|IPC: |\S+{_BRANCH_FLAGS})"
_TRAILING_FIELDS = re.compile(
    rf" {_TAGGED_FIELD}|\t|(?:(?<! ) {{2,}}+[0-9a-f]+)?(?: +{_PAGE_SIZE}){{0,2}}$"
)
_FRAME_BEFORE_BRANCHES = re.compile(rf"(?=.*{_BRANCH_FLAGS}).*? \([/\[].*?\)(?= [^(])")
_SOURCE_LINE = re.compile(
    r"  (?=\S)(?:(?P<file>.*?):(?P<line>\d{1,9}|\?)(?: \(discriminator \d+\))?"
    r"|.*?\[[0-9a-f]+\]|.*?\+\d+)(?P<inlined> \(inlined\))?"
    rf"(?=\s*$|\s\s|\t| {_TAGGED_FIELD}| {_PAGE_SIZE}|.*{_BRANCH_FLAGS})"
)
_SOURCE_CODE = re.compile(r"\|\d++ *(?<=^.{9})(?: |$)")
_OTHER_RECORD = re.compile(r"(?:^|\s)PERF_RECORD_(?:AUX |[A-Z]{4})|\tmetric: ")
_AUXILIARY_LINE = re.compile(
    # The fields after a stack.
    rf" *+\t? ?{_TAGGED_FIELD}| .*{_BRANCH_FLAGS}"
    rf"|(?= ) *+(?:[0-9a-f]+|{_PAGE_SIZE})(?: {_PAGE_SIZE})*(?: \t IPC: .*)?\s*$"
    # disasm, brstackinsn and its messages.
    r"|(?: *|[ 0-9a-f]{16})\t\t|\t[0-9a-f]{16}\t|\t(?![0-9a-f]+ )\S.*:(?:\t.*)?$"
    r"|\t(?:block [0-9a-f]+-|cannot (?:resolve|fetch) |brstack does |mismatch of LBR|\.\.\. not )"
    # bpf-output.
    r"| +(?:BPF (?:output|string):|[0-9a-f]{4}: [0-9a-f]{2} )"
)
_MAX_DIALECT_LINES = 2000
_MAX_DIALECT_SAMPLES = 500


@dataclass(frozen=True)
class Dialect:
    """The fields that every sample of one file has."""

    header: re.Pattern[str]
    """Matches a stripped sample line up to its event."""
    has_images: bool
    has_source_lines: bool

    def match_sample(self, line: str) -> re.Match[str] | None:
        """Match the header of a sample line. Positions refer to the stripped line."""
        return self.header.match(line.strip()) if _is_sample_candidate(line) else None


@cache
def _compile_header(
    has_time: bool, has_task: bool, has_event: bool = True, has_period: bool = True
) -> re.Pattern[str]:
    comm = _LONGEST_COMM if has_time and has_task else _SHORTEST_COMM
    task = _TASK if has_task else ""
    cpu = _CPU + ("?" if has_time or has_task else "")
    time = _TIME if has_time else ""
    event = (_PERIOD if has_period else "") + _EVENT if has_event else _FINAL_PERIOD
    # Only the time distinguishes a thread named `# x` from a comment.
    start = r"(?!#\s.* : )" if has_time else r"(?!#\s)"
    return re.compile(f"{start}{_GUEST}{comm}{task}{cpu}{_MISC}{_TIME_OF_DAY}{time}{event}")


def _is_sample_candidate(line: str) -> bool:
    # A frame of JIT code can look like a header, but perf puts a tab before frames.
    return (
        ":" in line
        and not (line.startswith("\t") and _FRAME.match(line.lstrip()))
        and not is_other_record(line)
        and not _SOURCE_CODE.match(line)
    )


def detect_dialect(lines: list[str]) -> Dialect | None:
    """Return the dialect of the first samples in `lines`, or None if there is no sample."""
    texts = list(islice(map(str.strip, filter(_is_sample_candidate, lines)), _MAX_DIALECT_SAMPLES))
    if not (header := _select_header(texts)):
        return None
    first_index = next(index for index, line in enumerate(lines) if header.match(line.strip()))
    lines = lines[first_index : first_index + _MAX_DIALECT_LINES]
    other_lines = [line for line in lines if not header.match(line.strip())]
    frames = [frame for line in other_lines if (frame := split_frame(line.strip()))]
    return Dialect(
        header,
        has_images=any(image != UNKNOWN for _, _, image in frames),
        has_source_lines=any(map(parse_source_line, other_lines)),
    )


def _select_header(texts: list[str]) -> re.Pattern[str] | None:
    """Return the header pattern with the most fields that fits the samples among `texts`."""

    def list_matches(has_time: bool, has_event: bool) -> list[str]:
        with_task, without_task = (_compile_header(has_time, t, has_event) for t in (True, False))
        return [text for text in texts if with_task.match(text) or without_task.match(text)]

    fields = [(True, True), (True, False), (False, True)]
    matches = [list_matches(*entry) for entry in fields]
    max_count = max(map(len, matches))
    for (has_time, has_event), samples in zip(fields, matches, strict=True):
        if 2 * len(samples) > max_count:
            has_task = all(map(_compile_header(has_time, True, has_event).match, samples))
            header = _compile_header(has_time, has_task, has_event)
            # `worker 1 4711 cycles:` has no period, because perf pads a period to 10 columns.
            has_period = has_time or any(
                match["period"] and match.end("period") - _find_field_end(match, "period") > 10
                for match in filter(None, map(header.match, samples))
            )
            return _compile_header(has_time, has_task, has_event, has_period)
    return None


def _find_field_end(match: re.Match[str], next_group: str) -> int:
    return len(match.string[: match.start(next_group)].rstrip())


def is_other_record(line: str) -> bool:
    """Return whether `line` is a metric, or a record that a `--show-*-events` option prints."""
    return ("PERF_RECORD_" in line or "\tmetric: " in line) and bool(_OTHER_RECORD.search(line))


def is_auxiliary_line(line: str) -> bool:
    """Return whether `line` holds only fields that do not affect the counts."""
    return bool(_AUXILIARY_LINE.match(line) or _SOURCE_CODE.match(line))


def parse_source_line(line: str) -> tuple[str, int, bool] | None:
    """Return the file, line number and inlined flag of a `srcline` line, or None."""
    if not (match := _SOURCE_LINE.match(line)):
        return None
    line_number = int(match["line"]) if match["line"] not in (None, "?") else 0
    return match["file"] if line_number else "", line_number, bool(match["inlined"])


def split_frame(text: str) -> tuple[str, str, str] | None:
    """Return the address, symbol and image of a frame line, or None if it is not one."""
    if not (frame := _FRAME.fullmatch(text)):
        return None
    if not (image := _IMAGE.search(frame[2])):
        return frame[1], _OFFSET.sub("", frame[2]), UNKNOWN
    symbol = frame[2][: image.start()].rstrip()
    return frame[1], _OFFSET.sub("", symbol), _parse_image(image[1])


@lru_cache(1024)
def _parse_image(text: str) -> str:
    return get_image_name(_OFFSET.sub("", text))


def parse_sample_frame(header: re.Match[str]) -> tuple[str, str]:
    """Return the symbol and image of the ip that follows `header` on its line."""
    text = header.string
    return _parse_sample_fields(text[len(text[: header.end()].rstrip()) :])


@lru_cache(1 << 14)
def _parse_sample_fields(text: str) -> tuple[str, str]:
    start = len(text) - len(text.lstrip())
    # `addr` is printed like the ip, and before it.
    for address in _NAMED_ADDRESS.finditer(text):
        if len(address[0]) >= _IP_WIDTH:
            start = address.start(1)
    text = text[start:]
    if "\t" in text or not text.endswith(")"):
        if frame_match := _FRAME_BEFORE_BRANCHES.match(text):
            text = frame_match[0]
        elif trailing_match := _TRAILING_FIELDS.search(text):
            text = text[: trailing_match.start()].rstrip()
    _, symbol, image = split_frame(text) or ("", "", UNKNOWN)
    is_other_field = symbol.startswith(("|", "/")) or "  " in symbol
    return "" if is_other_field else symbol, image
