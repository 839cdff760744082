"""The options that several commands share. Each long name means one thing everywhere."""

import os
lazy from typing import Any

from opstore.cli.parser import Option
from opstore.errors import OpstoreError, UsageError
from opstore.render.formats import FORMATS
from opstore.units import parse_duration, parse_size, parse_time_range
lazy from opstore.cli.parser import Arguments


def parse_count(text: str) -> int:
    """Return a non-negative integer, or raise `ValueError`."""
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def parse_percent(text: str) -> float:
    """Return a non-negative percentage, with or without `%`, or raise `ValueError`."""
    if not 0 <= (value := float(text.removesuffix("%"))) < 1e9:
        raise ValueError(text)
    return value


def parse_positive_duration(text: str) -> float:
    """Return a duration above zero in seconds, or raise `ValueError`."""
    if not (seconds := parse_duration(text)):
        raise ValueError(text)
    return seconds


def parse_time_resolution(text: str) -> float:
    """Return a duration above zero in seconds, or 0 for `none`, or raise `ValueError`."""
    return 0 if text == "none" else parse_positive_duration(text)


def parse_key_value(text: str) -> tuple[str, str]:
    """Split `KEY=VALUE` at its first equals sign."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise UsageError(f"{text!r} is not KEY=VALUE")
    return key, value


def parse_directory(text: str) -> str:
    """Return the absolute path of a directory that exists."""
    if not os.path.isdir(text):
        raise OpstoreError(f"{text} is not a directory")
    return os.path.abspath(text)


STORE = Option("store", "the store (default: $OPSTORE_DIR, else the nearest opstore_data)", "DIR")
FORMAT = Option("format", f"{', '.join(FORMATS)}", "FORMAT", default="text", choices=FORMATS)
NAME = Option("name", "the session's name (default: PROGRAM-N)", "NAME")
LABEL = Option("label", "label the session", "KEY=VALUE", convert=parse_key_value, repeats=True)
OUTPUT = Option("output", "the file to write", "FILE", "o")
FORCE = Option("force", "replace the output file if it exists")
BY = Option(
    "by",
    "group by image, comm, pid, tid, cpu, cgroup, session, time or a label",
    "KEY,...",
    convert=lambda text: ["pid" if key == "tgid" else key for key in text.split(",")],
    default=["image"],
)
INCLUDE = Option(
    "include", "only this symbol, or glob", "SYMBOL", "i", repeats=True, aliases=["include-symbols"]
)
EXCLUDE = Option(
    "exclude", "not this symbol, or glob", "SYMBOL", "e", repeats=True, aliases=["exclude-symbols"]
)
TOP = Option("top", "show only the first N rows of each event", "N", convert=parse_count)
THRESHOLD = Option(
    "threshold", "show only rows of at least this share", "PERCENT", "t", parse_percent
)
RELATIVE = Option("relative", "give percentages of the matching rows, not of the whole sessions")
INCLUSIVE = Option("inclusive", "count what a symbol calls as well as its own cost")
NO_IDLE = Option("no-idle", "leave out the idle task's samples")
ALLOW_DUPLICATES = Option("allow-duplicates", "count a recording again each time that it is given")
SOURCE_ROOT = Option(
    "source-root",
    "read sources only beneath this directory (default: this project)",
    "DIR",
    convert=parse_directory,
    aliases=["search-dirs"],
)
MAX_SIZE = Option(
    "max-size",
    "remove the oldest sessions past this size, kept files included",
    "SIZE",
    convert=parse_size,
)
SOURCE_MAP = Option(
    "source-map",
    "read sources that were beneath OLD from NEW",
    "OLD=NEW",
    convert=parse_key_value,
    repeats=True,
)
EPOCH_EVERY = Option(
    "epoch-every",
    "cut into frozen sessions NAME-0001, ... of this length",
    "DURATION",
    convert=parse_positive_duration,
)
TIME_RESOLUTION = Option(
    "time-resolution",
    "keep counts by intervals of this length, or none (default: 10ms, doubled as needed)",
    "DURATION",
    convert=parse_time_resolution,
)
INTERVAL = Option(
    "interval", "with --by time, the length of a row", "DURATION", convert=parse_positive_duration
)
SEARCH_OPTIONS = [
    Option(
        "root",
        "look for recorded paths beneath this directory first",
        "DIR",
        convert=parse_directory,
    ),
    Option(
        "debug-dir",
        "look here for binaries and debug files",
        "DIR",
        convert=parse_directory,
        repeats=True,
        aliases=["image-path"],
    ),
    Option(
        "buildid-dir", "perf's build-id cache (default: ~/.debug)", "DIR", convert=parse_directory
    ),
    Option("kallsyms", "a copy of /proc/kallsyms from the kernel that ran", "FILE"),
    SOURCE_ROOT,
]
SELECTION_OPTIONS = [
    Option(
        "time",
        "only this part: seconds from the start, or perf's timestamps",
        "START,END",
        convert=parse_time_range,
    ),
    Option("focus", "only stacks that hold this symbol or image", "SYMBOL", repeats=True),
    Option("ignore", "no stacks that hold this symbol or image", "SYMBOL", repeats=True),
    Option("hide", "take this symbol or image out of stacks", "SYMBOL", repeats=True),
    Option(
        "hide-native",
        "charge native code to the Python, JavaScript or Java function that called it",
    ),
    Option("inline", "treat inlined functions as functions"),
    NO_IDLE,
    ALLOW_DUPLICATES,
    *SEARCH_OPTIONS,
    STORE,
]
ROW_LIMIT_OPTIONS = [TOP, THRESHOLD, RELATIVE, FORMAT]


def get_search_options(args: Arguments) -> dict[str, Any]:
    """Return the fields of a `Search` that were given."""
    names = ("root", "buildid_dir", "kallsyms", "source_root")
    values = {name: getattr(args, name, None) for name in names}
    values["debug_dirs"] = getattr(args, "debug_dir", None)
    return {name: value for name, value in values.items() if value}
