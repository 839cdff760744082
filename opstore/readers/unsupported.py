"""Recognises the formats that opstore does not read, to refuse each by name."""

import re

from opstore.errors import FormatError
from opstore.readers.base import Probe

_SPEEDSCOPE_CONVERSION = "Open it at speedscope.app, press Export, and import that file"
# A marshalled dict whose first key is a tuple of three. The high bit marks a shared object.
_PSTATS_MAGIC = re.compile(rb"[{\xfb][)\xa9]\x03")
_CALLGRIND_HEADER = re.compile(r"(?:version|creator|pid|cmd|part|desc|positions|events): ")


def build_refusal(format_name: str, remedy: str) -> FormatError:
    """Return the error for a file that is `format_name`, which has an article."""
    return FormatError(f"it is {format_name}, which opstore does not read. {remedy}")


def detect_reader(probe: Probe) -> None:
    """Raise `FormatError` if the input is a JFR, pstats or callgrind file."""
    prefix = probe.source.prefix
    if prefix.startswith(b"FLR\0"):
        raise build_refusal("a Java Flight Recorder (JFR) file", _SPEEDSCOPE_CONVERSION)
    if _PSTATS_MAGIC.match(prefix):
        raise build_refusal(
            "a Python pstats file",
            "It has no stacks. Record again with `python -m profiling.sampling run --collapsed SCRIPT`",
        )
    if _CALLGRIND_HEADER.match(probe.line) and any(
        line.startswith("events: ") for line in probe.lines
    ):
        raise build_refusal(
            "a callgrind file",
            f"It has no stacks, but speedscope estimates them. {_SPEEDSCOPE_CONVERSION}",
        )
