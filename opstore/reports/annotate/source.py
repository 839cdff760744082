"""Source with counts in the margin: the hot regions of each symbol, or whole files."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from opstore.reports.annotate.listing import AnnotationTargets, Costs, Line, Listing
from opstore.reports.annotate.missing_sources import has_source_text, summarize_library_files
from opstore.reports.annotate.project_lines import find_project_frame
from opstore.reports.annotate.source_text import SourceText, SourceTextLoader
from opstore.reports.lines import NO_LINES, query_source_rows
from opstore.table import Table

CONTEXT_LINES = 3


class _SourceFiles:
    """The lines with cost in each file. Builds share a file only if its text is the same."""

    def __init__(self, targets: AnnotationTargets, source_loader: SourceTextLoader) -> None:
        self._targets = targets
        self._source_loader = source_loader
        self.lines: dict[tuple[str, int], dict[int, Line]] = {}
        self.texts: dict[tuple[str, int], SourceText] = {}
        self.library_costs: dict[str, Costs] = defaultdict(Costs)
        """By library file, the cost that was charged to calling lines instead."""
        self._versions: dict[tuple[str, str, str], tuple[str, int]] = {}

    def add_row(self, row: dict[str, Any]) -> None:
        frames, is_project_file = row["frames"], self._source_loader.is_project_file
        if project_index := find_project_frame(frames, is_project_file):
            self.library_costs[frames[0][1]].add_row(row)
        positions = [(path, number) for _, path, number in frames[project_index:]]
        # The symbol's own file comes first. A line that a chain repeats is charged once.
        for position in dict.fromkeys(reversed(positions)):
            path, number = position
            if position == positions[0] or path == frames[-1][1] or is_project_file(path):
                lines = self.lines[self._get_version(row, path)]
                line = lines.get(number) or lines.setdefault(number, Line("source", "", *position))
                (line.self_costs if position == positions[0] else line.inlined).add_row(row)

    def _get_version(self, row: dict[str, Any], path: str) -> tuple[str, int]:
        if (key := (row["image"], row["build"], path)) not in self._versions:
            text = self._source_loader.load_text(*self._targets.images[key[:2]], path)
            version = (path, hash(text) if text.lines else hash(key))
            self._versions[key], self.texts[version] = version, text
            self.lines.setdefault(version, {})
        return self._versions[key]

    def iter_lines(self, version: tuple[str, int], context: int | None) -> Iterator[Line]:
        path, text, sampled_lines = version[0], self.texts[version], self.lines[version]
        all_numbers = range(1, len(text.lines) + 1)
        context_numbers = (
            all_numbers
            if context is None
            else (n + delta for n in sampled_lines if n for delta in range(-context, context + 1))
        )
        previous = None
        for number in sorted({*sampled_lines, *(n for n in context_numbers if n in all_numbers)}):
            if previous and number > previous + 1 and text.lines:
                yield Line("gap")
            line = sampled_lines.get(number) or Line("source", "", path, number)
            line.text = text.get_line(number) if number else "(no line)"
            previous = number
            yield line


def _iter_target_rows(targets: AnnotationTargets) -> Iterator[dict[str, Any]]:
    rows = Table(query_source_rows(targets.execution, targets.by, targets.symbols))
    return filter(targets.includes_row, rows)


def build_source_listings(
    targets: AnnotationTargets, source_loader: SourceTextLoader, context: int = CONTEXT_LINES
) -> list[Listing]:
    """Return a listing for each target: its sampled lines, and `context` lines around each.

    Listings with source text come first. Otherwise the order is that of `targets`.
    """
    rows_by_symbol: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for row in _iter_target_rows(targets):
        rows_by_symbol[row["image"], row["symbol"]].append(row)
    listings = []
    for key in sorted(rows_by_symbol, key=targets.rank.__getitem__):
        groups = _split_static_functions(rows_by_symbol[key])
        for path, rows in groups.items():
            listings.append(build_source_listing(targets, source_loader, rows, context))
            listings[-1].qualifier = f"in {path}" if path and len(groups) > 1 else ""
    return sorted(listings, key=lambda listing: not has_source_text(listing.lines))


def _split_static_functions(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Group one symbol's `rows` by their function's file, if a build has several such functions."""
    paths: dict[tuple[str, int], str] = {}
    for row in rows:
        function = row["build"], row["symbol_address"]
        paths[function] = paths.get(function) or row["frames"][-1][1]
    if len(paths) == len({build for build, _ in paths}):
        return {"": rows}
    groups = defaultdict(list)
    for row in rows:
        groups[paths[row["build"], row["symbol_address"]]].append(row)
    return groups


def build_source_listing(
    targets: AnnotationTargets,
    source_loader: SourceTextLoader,
    rows: list[dict[str, Any]],
    context: int = CONTEXT_LINES,
) -> Listing:
    """Return one listing of `rows`, which are from `query_source_rows` and not empty."""
    groups: dict[str, _SourceFiles] = defaultdict(lambda: _SourceFiles(targets, source_loader))
    for row in rows:
        groups[row["frames"][-1][1]].add_row(row)
    listing = Listing(rows[0]["symbol"], rows[0]["image"])
    sections = [(files, version) for files in groups.values() for version in files.texts]
    # Files with text come first, and samples without a file last.
    sections.sort(key=lambda section: (not section[0].texts[section[1]].lines, not section[1][0]))
    for files, version in sections:
        path = version[0]
        if path or listing.lines:
            listing.lines.append(Line("heading", path or "(no file)"))
        listing.lines += files.iter_lines(version, context)
        listing.add_source_warning(path, files.texts[version])
    listing.lines += summarize_library_files(
        [entry for files in groups.values() for entry in files.library_costs.items()],
        listing.compute_totals(),
    )
    if not any(line.file for line in listing.lines):
        listing.warnings.append(f"{listing.image} has no lines for this symbol: {NO_LINES}")
    return listing


def build_file_listings(
    targets: AnnotationTargets, source_loader: SourceTextLoader
) -> list[Listing]:
    """Return a listing of each entire file whose text is available. Its `symbol` is the path."""
    files = _SourceFiles(targets, source_loader)
    for row in _iter_target_rows(targets):
        files.add_row(row)
    listings = []
    for version, text in files.texts.items():
        if text.lines:
            warnings = [text.warning] if text.warning else []
            listings.append(
                Listing(version[0], "", list(files.iter_lines(version, None)), warnings)
            )
    return listings
