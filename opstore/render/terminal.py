"""Tables on a terminal: coloured, with bars, and fitted to its width."""

import os
import re
import sys
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from opstore.model.column import ColumnSpec
from opstore.model.runtime_names import split_script_name
from opstore.render.layout import Column, Section, format_sessions_line, iter_sections
from opstore.table import Table

_BAR_WIDTH = 10
_MIN_WIDTH_FOR_BARS = 70
_MIN_TREE_WIDTH = 70
_EIGHTHS = " ▏▎▍▌▋▊▉"
_GAP = "  "
_STYLE_BY_ROLE = {"image": "cyan", "file": "cyan", "build": "dim", "identifier": "bold"}
_VERDICTS = {"slower": "bold red", "faster": "bold green", "same": "dim"}
_MIN_COLUMN_WIDTH = len("[unknown]")


def get_heat_style(percent: float) -> str:
    """Return the rich style for a share of `percent`."""
    return "bold red" if percent >= 10 else "yellow" if percent >= 1 else ""


def shorten_symbol(name: str, width: int) -> str:
    """Drop template arguments from the innermost out, then parameters, until a C++ name fits.

    A Python or JavaScript name loses the leading directories of its file instead.
    """
    if len(name) <= width:
        return name
    if match := re.fullmatch(r"(\s*(?:<- |-> |\d+> ))(.+)|( +)(.+)", name):
        prefix = match[1] or match[3]  # The indentation and arrow of a tree or a call graph.
        return prefix + shorten_symbol(name[len(prefix) :], width - len(prefix))
    if parts := split_script_name(name):
        function, path, position = parts
        components = path.split("/")
        for first_index in range(1, len(components)):
            if (
                len(name := f"{function} (…/{'/'.join(components[first_index:])}{position})")
                <= width
            ):
                break
        return name
    if match := re.fullmatch(r"[\w.~-]+(?:/[\w.~-]+)*/(\w+\..+)", name):
        return f"…/{match[1]}"  # A Go package's path.
    for brackets, levels in (("<>", (2, 1, 0)), ("()", (0,))):
        for level in levels:
            name = _collapse_brackets(name, brackets, level)
            if len(name) <= width:
                return name
    return name


def _collapse_brackets(name: str, brackets: str, level: int) -> str:
    characters, depth = [], 0
    for index, character in enumerate(name):
        is_operator = name.endswith(("operator", "operator<", "operator>", "-"), 0, index)
        if character == brackets[1] and depth and not is_operator:
            depth -= 1
        if depth <= level:
            characters.append(character)
        if character == brackets[0] and not is_operator:
            depth += 1
            if depth == level + 1 and name[index + 1 : index + 2] != brackets[1]:
                characters.append("…")
    return "".join(characters)


def _fit_cell(column: Column, cell: str, width: int) -> str:
    if column.spec.role == "symbol":
        cell = shorten_symbol(cell, width)
    if cell_len(cell) > width:
        keeps_suffix = column.spec.role in ("image", "file", "time")
        cell = "…" + cell[-(width - 1) :] if keeps_suffix else set_cell_size(cell, width - 1) + "…"
    return cell.rjust(width) if column.is_number else set_cell_size(cell, width)


def _format_bar(share: float) -> str:
    full, part = divmod(round(min(share, 1) * _BAR_WIDTH * 8), 8)
    return ("█" * full + _EIGHTHS[part])[:_BAR_WIDTH].ljust(_BAR_WIDTH)


def _compute_widths(columns: list[Column], max_width: int) -> list[int]:
    """Take from the widest columns of text first."""
    widths = [max(map(cell_len, [column.heading, *column.cells])) for column in columns]
    shrinkable = [
        n
        for n, column in enumerate(columns)
        if not column.is_number and column.spec.role != "identifier"
    ]
    while shrinkable and (excess := sum(widths) + len(_GAP) * (len(widths) - 1) - max_width) > 0:
        widest = max(
            shrinkable, key=lambda n: widths[n] // (3 if columns[n].spec.role == "symbol" else 1)
        )
        if widths[widest] <= _MIN_COLUMN_WIDTH:
            shrinkable.remove(widest)
        else:
            widths[widest] -= min(excess, max(1, widths[widest] // 16))
    return widths


def _drop_redundant_columns(columns: list[Column], max_width: int) -> list[Column]:
    """Fit a list of sessions by leaving out what is empty, or else the same for all of them."""
    constant_columns = [
        c for c in columns if c.spec.role == "description" and len(set(c.cells)) == 1
    ]
    empty = [c for c in columns if c.cells and not any(c.cells)]
    for redundant in empty + [column for column in constant_columns if column not in empty]:
        if sum(_compute_widths(columns, sys.maxsize)) + len(_GAP) * (len(columns) - 1) > max_width:
            columns = [column for column in columns if column is not redundant]
    return columns


def _get_cell_style(spec: ColumnSpec, value: object) -> str:
    if spec.unit == "percent" and isinstance(value, float):
        return get_heat_style(value)
    if spec.role == "verdict":
        return _VERDICTS.get(str(value), "")
    return "dim" if spec.type == "address" else _STYLE_BY_ROLE.get(spec.role, "")


def _find_bar_column(columns: list[Column]) -> Column | None:
    rates = [column for column in columns if column.spec.role == "rate"]
    return next(iter(rates + [column for column in columns if column.spec.unit == "percent"]), None)


def _fit_tree_columns(columns: list[Column], max_width: int) -> list[Column]:
    """Leave out sample counts, then images, while names are too long. Limit deep indentation."""
    symbols = next(column for column in columns if column.spec.role == "symbol")
    counts = [
        c for c in columns if c.spec.role in ("self", "inclusive") and c.spec.unit != "percent"
    ]
    for redundant in (counts, [column for column in columns if column.spec.role == "image"]):
        other_widths = _compute_widths([c for c in columns if c is not symbols], sys.maxsize)
        symbol_width = max_width - sum(other_widths) - len(_GAP) * len(other_widths)
        if symbol_width < min(max(map(cell_len, symbols.cells), default=0), _MIN_TREE_WIDTH):
            columns = [column for column in columns if column not in redundant]
    max_indent = max_width // 4
    depths = [len(cell) - len(cell.lstrip(" ")) for cell in symbols.cells]
    symbols.cells = [
        cell if depth <= max_indent else f"{depth}> ".rjust(max_indent) + cell[depth:]
        for cell, depth in zip(symbols.cells, depths, strict=True)
    ]
    return columns


def format_section_lines(section: Section, width: int) -> list[list[tuple[str, str]]]:
    """Return the title if any, the column headings, a line for each row, and the footer if any."""
    columns = section.columns
    by_role = {column.spec.role: column for column in columns}
    if "description" in by_role:
        columns = _drop_redundant_columns(columns, width)
    if "symbol" in by_role and (image := by_role.get("image")):
        short = {path: path.rpartition("/")[2] for path in image.cells}
        if len(set(short.values())) == len(short):
            image.cells = [short[path] for path in image.cells]
    if section.is_tree:
        columns = _fit_tree_columns(columns, width)
    min_width = _MIN_WIDTH_FOR_BARS + _MIN_TREE_WIDTH * section.is_tree
    bar_column = _find_bar_column(columns) if width >= min_width else None
    widths = _compute_widths(columns, width - (_BAR_WIDTH + 1 if bar_column else 0))
    largest = max(filter(None, bar_column.values), default=1) if bar_column else 1
    lines = [[(section.title, "bold")]] if section.title else []
    for row in range(-1, len(columns[0].cells)):
        line = []
        for column, size in zip(columns, widths, strict=True):
            style = "dim" if row < 0 else _get_cell_style(column.spec, column.values[row])
            line.append(
                (_fit_cell(column, column.heading if row < 0 else column.cells[row], size), style)
            )
            if column is bar_column:
                line.append(
                    (
                        " " + _format_bar(0 if row < 0 else (column.values[row] or 0) / largest),
                        style or "blue",
                    )
                )
            line.append((_GAP, ""))
        lines.append([*line[:-2], (line[-2][0].rstrip(), line[-2][1])])
    return (
        [*lines, [(f"{section.footer} (--top N shows more)"[:width], "dim")]]
        if section.footer
        else lines
    )


def build_segments(lines: list[list[tuple[str, str]]]) -> Segments:
    """Text goes to rich as segments, never as markup, so a name cannot style anything."""
    pieces = (piece for line in lines for piece in (*line, ("\n", "")))
    return Segments(
        [Segment(text, Style.parse(style) if style else None) for text, style in pieces]
    )


def format_table_lines(table: Table, width: int) -> list[list[tuple[str, str]]]:
    """Return lines of (text, style) pairs that fit in `width` cells."""
    lines = [[(format_sessions_line(table), "dim")]] if table.sessions else []
    for index, section in enumerate(iter_sections(table)):
        lines += [[]] * bool(index) + format_section_lines(section, width)
    return lines


def write_terminal(table: Table, output: TextIO) -> None:
    """Write `table` in colour, fitted to the terminal."""
    lines = format_table_lines(table, Console(file=output).width)
    write_lines(lines, output, is_paged="depth" in table.columns)


def write_lines(lines: list[list[tuple[str, str]]], output: TextIO, is_paged: bool = False) -> None:
    """Write lines of (text, style) pairs; with `is_paged`, through a pager if they fill the screen."""
    console = Console(file=output)
    if not is_paged or len(lines) < console.height:
        console.print(build_segments(lines), end="", crop=False)
        return
    os.environ.setdefault("LESS", "FRSX")
    with console.pager(styles=True):
        console.print(build_segments(lines), end="", crop=False)
