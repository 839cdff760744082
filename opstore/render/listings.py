"""Listings as text: plain, highlighted and paged, or as a tree of annotated files."""

import os
from collections.abc import Callable, Iterator
from typing import TextIO
lazy from functools import cache

lazy from pygments.lexers import find_lexer_class_for_filename

from opstore.model.metadata import DURATION_EVENTS
from opstore.reports.annotate.listing import Costs, Line, Listing
from opstore.store.files import check_overwrite, open_output_file
from opstore.table import escape_control_characters
from opstore.units import format_amount
lazy from opstore.render.terminal import write_lines

Pieces = list[tuple[str, str]]
"""A line, as pieces of text with their styles."""
_CELL, _DURATION_CELL = 16, 18
_TOKEN_STYLES = {"Comment": "dim", "Keyword": "magenta", "String": "green", "Number": "cyan"}


def _format_unstyled(line: Line) -> Pieces:
    return [(escape_control_characters(line.text), "")]


def _format_cell(event: str, samples: int, period: int) -> str:
    return format_amount(event, samples, period) if event in DURATION_EVENTS else str(samples)


def _format_lines(
    listing: Listing,
    event_totals: Costs,
    highlight_source: Callable[[Line], Pieces] = _format_unstyled,
) -> Iterator[Pieces]:
    """Percentages in the margin are of the listing's own total."""
    totals, columns = listing.compute_totals(), sorted(event_totals)
    has_inlined = any(line.inlined for line in listing.lines)
    yield [
        (escape_control_characters(listing.symbol), "bold"),
        (escape_control_characters(f"  {listing.image}  {listing.qualifier}".rstrip()), "cyan"),
    ]
    for column in columns:
        samples, period = totals.get(column, (0, 0))
        share = period / (event_totals[column][1] or 1)
        summary = f"{format_amount(column[0], samples, period)}, {share:.2%} of the total"
        yield [
            (escape_control_characters(f"{' in '.join(filter(None, column))}: {summary}"), "dim")
        ]
    for warning in listing.list_warnings():
        yield [(escape_control_characters(f"warning: {warning}"), "bold yellow")]
    titles = [
        session if len({c[0] for c in columns}) == 1 and session else f"{event} {session}".rstrip()
        for event, session in columns
    ]
    has_durations = any(event in DURATION_EVENTS for event, _ in columns)
    width = max(_DURATION_CELL if has_durations else _CELL, *(len(title) + 2 for title in titles))
    yield [
        (
            escape_control_characters(
                "".join(t.rjust(width) + "+inlined".rjust(10) * has_inlined for t in titles)
            ),
            "dim",
        )
    ]

    blank = " " * ((width + 10 * has_inlined) * len(columns))
    for line in listing.lines:
        if line.kind in ("heading", "gap", "footer"):
            yield [
                (
                    f"{blank}  {escape_control_characters(line.text) or '   ...'}",
                    "cyan" if line.kind == "heading" else "dim",
                )
            ]
            continue
        pieces = [] if line.self_costs or line.inlined else [(blank, "")]
        for column in () if pieces else columns:
            samples, period = line.self_costs.get(column, (0, 0))
            share = 100 * period / (totals.get(column, (0, 0))[1] or 1)
            style = "bold red" if share >= 10 else "yellow" if share >= 1 else ""
            cell = f"{_format_cell(column[0], samples, period)} {share:6.2f}%"
            pieces.append(((cell if samples or period else "").rjust(width), style))
            if has_inlined:
                cost = line.inlined.get(column)
                cell = f"+{_format_cell(column[0], *cost)}" if cost else ""
                pieces.append((cell.rjust(10), "blue"))
        if line.kind == "source":
            yield [*pieces, (f"  {line.number or '':>6}  ", "dim"), *highlight_source(line)]
        elif line.kind == "pruned":
            yield [*pieces, (f"  {'...':>6}  {line.number} more lines without source", "dim")]
        else:
            comment = line.comment and escape_control_characters(f"  # {line.comment}")
            yield [
                *pieces,
                (f"  {line.address:>8x}: ", "dim"),
                (f"{line.loop} ", "yellow"),
                *_format_unstyled(line),
                *([(comment, "dim")] if comment else []),
            ]
    yield []


def format_plain_listing(listing: Listing, event_totals: Costs) -> str:
    """Return one listing as text, with percentages of `event_totals`."""
    return "".join(
        [
            "".join([text for text, _ in line]).rstrip() + "\n"
            for line in _format_lines(listing, event_totals)
        ]
    )


def write_listings(
    listings: list[Listing], event_totals: Costs, title: str, output: TextIO
) -> None:
    """Write listings as plain text, or highlighted and paged on a terminal."""
    if not output.isatty():
        output.write(f"# {title}\n")
        output.writelines(format_plain_listing(listing, event_totals) for listing in listings)
        return
    lines = [
        [(title, "dim")],
        *(
            line
            for entry in listings
            for line in _format_lines(entry, event_totals, _create_highlighter())
        ),
    ]
    write_lines(lines, output, is_paged=True)


def format_highlighted_lines(
    listing: Listing, event_totals: Costs
) -> tuple[list[Pieces], list[Pieces]]:
    """Return the heading of `listing`, and one line for each of its lines."""
    *lines, _ = _format_lines(listing, event_totals, _create_highlighter())
    heading_count = len(lines) - len(listing.lines)
    return lines[:heading_count], lines[heading_count:]


def _create_highlighter() -> Callable[[Line], Pieces]:
    @cache
    def find_lexer(path: str) -> object:
        lexer_match = find_lexer_class_for_filename(os.path.basename(path))
        return lexer_match and lexer_match(ensurenl=False)

    def highlight_source(line: Line) -> Pieces:
        if not (lexer := find_lexer(line.file)):
            return _format_unstyled(line)
        tokens = lexer.get_tokens(escape_control_characters(line.text))  # type: ignore[attr-defined]
        return [
            (text, next((_TOKEN_STYLES[k] for k in kind if k in _TOKEN_STYLES), ""))
            for kind, text in tokens
        ]

    return highlight_source


def write_files(
    listings: list[Listing], event_totals: Costs, directory: str, force: bool
) -> list[str]:
    """Write each file beneath the directory at its own path, as OProfile does."""
    texts: dict[str, str] = {}
    for listing in listings:
        path = directory.rstrip("/") + os.path.normpath(f"/{listing.symbol.lstrip('/')}")
        check_overwrite(path, force)
        texts[path] = texts.get(path, "") + format_plain_listing(listing, event_totals)
    for path, text in texts.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open_output_file(path, force) as file:
            file.write(text.encode())
    return list(texts)
