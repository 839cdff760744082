"""Parts of a listing. After each gap, the heading and the source line in effect are repeated."""

from collections.abc import Collection
from dataclasses import replace

from opstore.reports.annotate.listing import Costs, Line, Listing, compute_share

_MAX_LINES = 400
_CONTEXT_LINES = 4


def extract_inlined_code(listing: Listing, function: str) -> Listing:
    """Return the instructions of `listing` that were inlined from `function`."""
    indices = {
        index
        for index, line in enumerate(listing.lines)
        if any(frame[0] == function for frame in line.frames)
    }
    return _extract_lines(listing, indices, "gap")


def prune_listing(listing: Listing, totals: Costs) -> Listing:
    """Reduce a long listing to its hottest lines with context. A gap sums its lines' costs.

    The hottest instruction of each source line stays too, as the target of that line's link.
    """
    lines = listing.lines
    if len(lines) <= _MAX_LINES:
        return listing
    shares = [
        compute_share(line.self_costs, totals) + compute_share(line.inlined, totals)
        for line in lines
    ]
    indices: set[int] = set()
    linked_lines: set[tuple[str, int]] = set()
    for index in sorted(range(len(lines)), key=shares.__getitem__, reverse=True):
        source_lines = {frame[1:] for frame in lines[index].frames}
        if not shares[index] or len(indices) >= 2 * _MAX_LINES:
            break
        if len(indices) < _MAX_LINES:
            indices.update(range(index - _CONTEXT_LINES, index + _CONTEXT_LINES + 1))
        elif not source_lines <= linked_lines:
            indices.add(index)
        linked_lines |= source_lines
    return _extract_lines(listing, indices, "pruned")


def _extract_lines(listing: Listing, indices: Collection[int], gap_kind: str) -> Listing:
    """Keep the lines at `indices`. A gap of kind `pruned` has the count and cost of the others."""
    is_assembly = any(line.kind == "instruction" for line in listing.lines)
    context_kinds = ("heading", "source") if is_assembly else ("heading",)
    context: dict[str, Line] = {}
    pending_kinds: set[str] = set()
    lines: list[Line] = []
    for index, line in enumerate(listing.lines):
        if line.kind in context_kinds:
            context[line.kind] = line
            pending_kinds.add(line.kind)
        elif line.kind == "footer":
            lines.append(line)
        elif index in indices and line.kind != "pruned":
            lines += [context[kind] for kind in context_kinds if kind in pending_kinds]
            lines.append(line)
            pending_kinds.clear()
        else:
            pending_kinds.update(context)
            if not lines or lines[-1].kind != gap_kind:
                lines.append(Line(gap_kind))
            if gap_kind == "pruned" and line.kind != "gap":
                lines[-1].number += line.number if line.kind == "pruned" else 1
                for column, cost in line.self_costs.items():
                    lines[-1].self_costs.add(column, *cost)
    paths = {line.file for line in lines}
    return replace(
        listing, lines=lines, missing=[path for path in listing.missing if path in paths]
    )
