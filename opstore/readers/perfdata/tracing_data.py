"""The names of tracepoints in perf's tracing data, which is a copy of their tracefs format files."""

import io
import re

from opstore.perf.transitions import SchedSwitchLayout

_MAGIC = b"\x17\x08\x44tracing"
_FORMAT_HEADER = re.compile(rb"name: (\S+)\nID: (\d{1,20})\n")
_SCHED_SWITCH_FIELDS = re.compile(rb"name: sched_switch\nID: \d+\nformat:\n((?:\t.*\n|\n)*)")
_FIELD = re.compile(rb" (\w+);\toffset:(\d{1,4});\tsize:([48]);")


def parse_sched_switch_layout(data: bytes) -> SchedSwitchLayout | None:
    """Return where sched:sched_switch has its fields, or None if `data` does not describe them."""
    match = _SCHED_SWITCH_FIELDS.search(data)
    fields = {
        name: (int(offset), int(size))
        for name, offset, size in _FIELD.findall(match[1] if match else b"")
    }
    if not fields.keys() >= {b"prev_pid", b"next_pid", b"prev_state"}:
        return None
    return SchedSwitchLayout(fields[b"prev_pid"][0], fields[b"next_pid"][0], *fields[b"prev_state"])


def parse_tracepoint_names(data: bytes) -> dict[int, str]:
    """Return `system:name` by tracepoint id. Counts do not need them, so truncation is no error.

    After the version, byte order, word size and page size come two named sections, the format files
    of the system `ftrace`, and then each other system's name and format files.
    """
    if not data.startswith(_MAGIC):
        return {}
    stream = io.BytesIO(data)

    def read_string() -> bytes:
        end = data.find(b"\0", stream.tell())
        return stream.read(end + 1 - stream.tell() if end >= 0 else -1)[:-1]

    def read_integer(size: int) -> int:
        return int.from_bytes(stream.read(size), "big" if is_big_endian else "little")

    def read_section() -> bytes:
        return stream.read(min(read_integer(8), len(data)))

    def read_system(system: bytes) -> None:
        for _ in range(read_integer(4)):
            if not (text := read_section()):
                break
            if match := _FORMAT_HEADER.match(text):
                names[int(match[2])] = (system + b":" + match[1]).decode(errors="surrogateescape")

    names: dict[int, str] = {}
    read_string()
    is_big_endian = stream.read(6).startswith(b"\1")
    for _ in ("header_page", "header_event"):
        read_string()
        read_section()
    read_system(b"ftrace")
    for _ in range(read_integer(4)):
        if not (system := read_string()):
            break
        read_system(system)
    return names
