"""Short summaries of the files of a source listing that have no text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opstore.reports.annotate.listing import Costs, Line, Listing, compute_share

_MAX_LIBRARY_FILES = 3
_MAX_LINES_WITHOUT_TEXT = 5


def summarize_library_files(
    file_costs: Sequence[tuple[str, Costs]], totals: Costs
) -> Iterator[Line]:
    """Yield a footer for each event: the share of `totals` in `file_costs`, and the hottest files."""
    for event in sorted({event for event, _ in totals}):
        total_period = sum(cost[1] for (name, _), cost in totals.items() if name == event)
        periods = Counter[str]()
        for path, costs in file_costs:
            periods[path] += sum(cost[1] for (name, _), cost in costs.items() if name == event)
        if not (periods := +periods):
            continue
        yield Line(
            "footer",
            f"{periods.total() / total_period:.2%} of this function's {event} is inlined library "
            "code, counted at the calling lines:",
        )
        entries = sorted(periods.items(), key=lambda entry: (-entry[1], entry[0]))
        if len(omitted := entries[_MAX_LIBRARY_FILES:]) > 1:
            remainder = f"{len(omitted)} more files", sum(period for _, period in omitted)
            entries[_MAX_LIBRARY_FILES:] = [remainder]
        for path, period in entries:
            yield Line("footer", f"{period / total_period:8.2%}  {path or '(no file)'}")


def prune_missing_sources(listing: Listing) -> Listing:
    """Return a source listing with only the hottest of its lines without text, and the others' sum."""
    sections: list[list[Line]] = []
    for line in listing.lines:
        if line.kind in ("heading", "footer") or not sections:
            sections.append([])
        sections[-1].append(line)
    candidates = [
        line
        for section in sections
        if not has_source_text(section)
        for line in section
        if line.file
    ]
    totals = listing.compute_totals()
    candidates.sort(key=lambda line: -compute_share(line.self_costs, totals))
    if len(omitted := candidates[_MAX_LINES_WITHOUT_TEXT:]) < 2:
        return listing
    pruned = Line("pruned", number=len(omitted))
    for line in omitted:
        for column, cost in line.self_costs.items():
            pruned.self_costs.add(column, *cost)
    omitted_ids = set(map(id, omitted))
    lines: list[Line] = []
    for section in sections:
        remaining = [line for line in section if id(line) not in omitted_ids]
        lines += remaining if remaining[-1].kind != "heading" else ()
    index = max(index for index, line in enumerate(lines) if line.file)
    return replace(listing, lines=[*lines[: index + 1], pruned, *lines[index + 1 :]])


def has_source_text(lines: Sequence[Line]) -> bool:
    """Return whether any of `lines` is a numbered source line with text."""
    return any(line.kind == "source" and line.number and line.text for line in lines)
