"""Durations, sizes and times, as people type and read them."""

import time
lazy from datetime import date, datetime, timedelta

from opstore.errors import UsageError
from opstore.model.metadata import DURATION_EVENTS
from opstore.model.time_axis import TimeRange

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800, "": 1}
_BYTES = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40, "": 1}


def _parse_scaled_number(text: str, scales: dict[str, float] | dict[str, int]) -> float | None:
    suffix = next(suffix for suffix in scales if text.endswith(suffix))
    try:
        value = float(text.removesuffix(suffix)) * scales[suffix]
    except ValueError:
        return None
    return value if 0 <= value < 1e18 else None


def parse_duration(text: str) -> float:
    """Return the seconds in a number with an optional unit, such as `90d`."""
    if (seconds := _parse_scaled_number(text, _SECONDS)) is None:
        raise UsageError(f"{text!r} is not a duration such as 500ms, 30s, 10m, 2h or 7d")
    return seconds


def parse_time_range(text: str) -> TimeRange:
    """Return the range `START,END`, in which either duration may be left out."""
    bounds = [parse_duration(bound) if bound else None for bound in text.split(",")]
    if len(bounds) != 2 or (bounds[1] is not None and (bounds[0] or 0) >= bounds[1]):
        raise UsageError("--time takes START,END in that order, and either may be left out")
    return TimeRange(bounds[0], bounds[1])


def parse_retention_period(text: str) -> float:
    """Return a duration in seconds. The unit is required, since a bare number could mean days."""
    seconds = parse_duration(text)
    if not text[-1].isalpha():
        raise UsageError(
            f"the retention period {text!r} needs a unit: s, m, h, d or w, as in {text}d"
        )
    return seconds


def parse_size(text: str) -> int:
    """Return the bytes in a number with an optional unit, such as `64K`."""
    if (
        size := _parse_scaled_number(text.lower().removesuffix("b").removesuffix("i"), _BYTES)
    ) is None:
        raise UsageError(f"{text!r} is not a size such as 500M or 2G")
    return int(size)


def parse_time(text: str, end_of_day: bool = False) -> float:
    """Read a date, a date and time (local unless it has a zone), or a duration meaning so long ago."""
    if text[-1:].isalpha() and (seconds := _parse_scaled_number(text, _SECONDS)) is not None:
        return time.time() - seconds
    days_ago = {"today": 0, "yesterday": 1}.get(text)
    text = text if days_ago is None else str(date.today() - timedelta(days_ago))
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(
            f"{text!r} is not a time such as 2h, 2027-01-31 or 2027-01-31T14:00"
        ) from None
    return (timestamp + timedelta(end_of_day and len(text) <= 10)).timestamp()


def format_time(seconds: float) -> str:
    """Return a Unix time as local ISO 8601, or an empty string for 0."""
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(seconds)) if seconds else ""


def format_interval(nanoseconds: int) -> str:
    """Return a length of time with no rounding that a reader would notice, such as `160 ms`."""
    return (
        f"{nanoseconds / 1e6:g} ms"
        if nanoseconds < 10**9
        else f"{round(nanoseconds / 1e9, 6):.12g} s"
    )


def format_time_range(start: float, end: float) -> str:
    """Return a range of seconds, with as many digits as `--time` needs to select it again."""
    return f"{round(start, 6):.12g} s to {round(end, 6):.12g} s"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural if need be."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_size(size: float) -> str:
    """Return `size` bytes in binary units."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_cost(period: float, unit: str) -> str:
    """Return `period` in a readable multiple of `unit`."""
    if unit != "nanoseconds":
        return f"{period:,.0f}" if unit == "count" else f"{period:,.0f} {unit}"
    return f"{period / 1e9:.2f} s" if abs(period) >= 1e9 else f"{period / 1e6:.1f} ms"


def format_amount(event: str, samples: int, period: int) -> str:
    """Return the sample count, or the time for an event whose samples are waits."""
    if event in DURATION_EVENTS:
        return format_cost(period, "nanoseconds")
    return format_count(samples, "sample")


def format_total(event: str, samples: int, period: int, unit: str) -> str:
    """Return `format_amount`, followed by `period` unless that is the same."""
    amount = format_amount(event, samples, period)
    return amount if event in DURATION_EVENTS else f"{amount}, {format_cost(period, unit)}"
