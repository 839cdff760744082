"""The rows of the benchmark's tables, and the targets that they are judged by."""

from typing import NamedTuple


class Row(NamedTuple):
    """One row of a table. A group's first row is the header."""

    cells: tuple[str, ...]
    is_perf_faster: bool = False


class Target(NamedTuple):
    """Limits on a comparison. A ratio is the peer's time or size over opstore's."""

    min_ratio: float | None = None
    max_slowdown: float | None = None
    """The largest allowed inverse of the ratio."""
    max_peak_mb: float | None = None

    def format_outcome(self, ratio: float, peak_mb: float = 0) -> str:
        """Return the limits as a cell, with each one that is missed marked."""
        outcomes = []
        if self.min_ratio:
            outcomes.append(format_outcome(f"{self.min_ratio:g}x", ratio >= self.min_ratio))
        if self.max_slowdown:
            is_met = 1 / ratio <= self.max_slowdown
            outcomes.append(format_outcome(f"{self.max_slowdown:g}x as long", is_met))
        if self.max_peak_mb:
            outcomes.append(format_outcome(f"{self.max_peak_mb:g} MB", peak_mb <= self.max_peak_mb))
        return ", ".join(outcomes)


NO_TARGET = Target()
COMPARISON_HEADER = Row(("job: peer", "opstore", "peer", "ratio", "target"))


def format_outcome(target: str, is_met: bool) -> str:
    """Return the text of `target`, marked if it is missed."""
    return target if is_met else f"**{target} missed**"


def format_milliseconds(seconds: float) -> str:
    """Return `seconds` in milliseconds, with the unit."""
    return f"{seconds * 1000:,.0f} ms"


def format_time_ratio(ratio: float) -> str:
    """Return how much faster or slower opstore is, given the peer's time over its own."""
    return f"{ratio:.1f}x faster" if ratio >= 1 else f"{1 / ratio:.1f}x as long"


def build_latency_row(label: str, seconds: float, max_seconds: float | None = None) -> Row:
    """Return the row of a time that has no peer."""
    target = ""
    if max_seconds:
        target = format_outcome(format_milliseconds(max_seconds), seconds <= max_seconds)
    return Row((label, format_milliseconds(seconds), "", "", target))


def compare_sizes(label: str, opstore_bytes: int, peer_bytes: int, target: Target) -> Row:
    """Return the row of two sizes and their ratio."""
    ratio = peer_bytes / opstore_bytes
    sizes = (f"{size / 1e3:,.0f} kB" for size in (opstore_bytes, peer_bytes))
    ratio_text = f"{ratio:.1f}x smaller" if ratio >= 1 else f"{1 / ratio:.1f}x as large"
    target_text = target.format_outcome(ratio).replace("as long", "as large")
    return Row((label, *sizes, ratio_text, target_text))


def format_table(rows: list[Row]) -> str:
    """Return `rows` as a Markdown table."""
    header, *body = (row.cells for row in rows)
    lines = (header, ("---",) * len(header), *body)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
