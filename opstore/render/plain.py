"""Tables for people who are not at a terminal: aligned text, and Markdown."""

from itertools import repeat
lazy from collections.abc import Iterator, Sequence
lazy from typing import TextIO

from opstore.render.batches import iter_batches, join_rows
from opstore.render.layout import format_sessions_line, iter_sections
from opstore.table import is_plain_text
lazy from opstore.render.batches import Cells
lazy from opstore.render.layout import Column, Section
lazy from opstore.table import Table

_MAX_PADDING = 60


def _iter_aligned_cells(column: Column, batches: Sequence[slice], is_last: bool) -> Iterator[Cells]:
    """Yield the heading, then the cells of each batch, padded to the width of `column`."""
    cells_by_batch = [column.heading, *map(column.format_rows, batches)]
    if is_last and not column.is_number:
        yield from cells_by_batch
        return
    widths = (len(c) if isinstance(c, str) else max(map(len, c)) for c in cells_by_batch)
    width, align = min(max(widths), _MAX_PADDING), str.rjust if column.is_number else str.ljust
    for cells in cells_by_batch:
        if isinstance(cells, str):
            yield align(cells, width)
        else:
            yield list(map(align, cells, repeat(width), strict=False))


def _iter_text_lines(section: Section) -> Iterator[str]:
    """Yield the line of headings, then the lines of each batch."""
    batches = list(iter_batches(section.row_count))
    columns = [_iter_aligned_cells(c, batches, c is section.columns[-1]) for c in section.columns]
    for rows in (slice(0, 1), *batches):
        cells = [piece for column in columns for piece in (next(column), "  ")][:-1]
        text = join_rows([*cells, "\n"], rows.stop - rows.start)
        last_cells = [cells[-1]] if isinstance(cells[-1], str) else cells[-1]
        if not all(last_cells) or " " in "".join(last_cells):
            text = "\n".join(map(str.rstrip, text.split("\n")))
        yield text


def write_text(table: Table, output: TextIO) -> None:
    """Write aligned columns, with titles as comment lines."""
    if table.sessions:
        output.write(f"# {format_sessions_line(table)}\n")
    for section in iter_sections(table):
        output.write(f"# {section.title}\n" if section.title else "")
        output.writelines(_iter_text_lines(section))
        output.write(f"{section.footer}\n" if section.footer else "")


def _quote_as_code(text: str) -> str:
    """Quote text so that Markdown finds no link, mention or markup in it."""
    fence = "`"
    while fence in text:
        fence += "`"
    padding = " " * (len(fence) > 1)
    return text and f"{fence}{padding}{text}{padding}{fence}".replace("|", "\\|")


def _format_markdown_heading(heading: str) -> str:
    return heading if heading.replace(" ", "").rstrip("%").isalnum() else _quote_as_code(heading)


def _format_markdown_cells(column: Column, rows: slice) -> list[Cells]:
    cells = column.format_rows(rows)
    if column.is_number:
        return [cells]
    if isinstance(cells, str):
        return [_quote_as_code(cells)]
    if all(cells) and is_plain_text(cells, b"`|"):
        return ["`", cells, "`"]
    return [list(map(_quote_as_code, cells))]


def _iter_markdown_lines(section: Section) -> Iterator[str]:
    headings = [_format_markdown_heading(column.heading) for column in section.columns]
    alignments = ["---:" if column.is_number else "---" for column in section.columns]
    yield f"| {' | '.join(headings)} |\n| {' | '.join(alignments)} |\n"
    for rows in iter_batches(section.row_count):
        cells: list[Cells] = ["|"]
        for column in section.columns:
            cells += [" ", *_format_markdown_cells(column, rows), " |"]
        yield join_rows([*cells, "\n"], rows.stop - rows.start)


def write_markdown(table: Table, output: TextIO) -> None:
    """Write a Markdown table for each event, with names as code spans."""
    if table.sessions:
        output.write(f"{_quote_as_code(format_sessions_line(table))}\n")
    for index, section in enumerate(iter_sections(table)):
        output.write("\n" if index or table.sessions else "")
        output.write(f"{_quote_as_code(section.title)}\n\n" if section.title else "")
        output.writelines(_iter_markdown_lines(section))
        output.write(f"\n{section.footer}\n" if section.footer else "")
