"""A command's result as lines for the screen, each with the row that it shows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from opstore.render.layout import format_sessions_line, iter_sections
from opstore.render.terminal import format_section_lines
from opstore.table import Table, take_rows
lazy from opstore.model.chart import Chart
lazy from opstore.render.chart import format_chart_lines
lazy from opstore.render.listings import format_highlighted_lines
lazy from opstore.reports.annotate.listing import Costs, Listing

type Pieces = list[tuple[str, str]]
"""A line, as pieces of text with their styles. The text is never parsed as markup."""
type Row = dict[str, Any]

GUTTER_WIDTH = 2
_ROW_KEY_COLUMNS = ("image", "build", "symbol", "symbol_address", "other_symbol", "tid", "name")


@dataclass
class Page:
    """Fixed heading lines above lines that scroll."""

    heading: list[Pieces] = field(default_factory=list)
    lines: list[Pieces] = field(default_factory=list)
    rows: dict[int, Row] = field(default_factory=dict)
    """By line index. A line without a row is a title, a gap or a footer."""
    hot_lines: list[int] = field(default_factory=list)
    """The lines to open at and to jump between, the most important first."""
    notes: Sequence[str] = ()
    has_more_rows: bool = False
    bar_starts: range = range(0)
    """In a timeline, the start of each bar in nanoseconds."""

    def find_row(self, row: Row) -> int | None:
        """Return the line that shows the same subject as `row` of an earlier page."""
        key = [row.get(name) for name in _ROW_KEY_COLUMNS]
        matches = (
            i for i, other in self.rows.items() if list(map(other.get, _ROW_KEY_COLUMNS)) == key
        )
        return next(matches, None)


type PageLoader = Callable[[Sequence[str], int, int], Page]
"""Runs a command line, and returns at most a number of its rows, fitted to a width."""


def build_table_page(table: Table, width: int) -> Page:
    """Return a page with a line for each row of `table`."""
    page = Page(notes=table.notes)
    if title := format_sessions_line(table):
        page.heading.append([(title, "dim")])
    if "relation" in table.columns:
        table.columns = take_rows(table.columns, _order_callers_upwards(table.columns["relation"]))
    sections = list(iter_sections(table))
    rows: Iterator[Row] = iter([*({} for _ in table.run_totals or ()), *table])
    for section in sections:
        lines = format_section_lines(section, width)
        heading_count = 1 + bool(section.title)
        target = page.heading if len(sections) == 1 else page.lines
        target += [[]] * (section is not sections[0]) + lines[:heading_count]
        for line in lines[heading_count : heading_count + len(section.columns[0].cells)]:
            if row := next(rows):
                page.rows[len(page.lines)] = row
            page.lines.append(line)
        page.lines += [[(section.footer, "dim")]] if section.footer else []
    page.has_more_rows = bool(table.omitted) and "depth" not in table.columns
    subjects = (index for index, row in page.rows.items() if row.get("relation", "self") == "self")
    page.hot_lines = [next(subjects, 0)]
    return page


def _order_callers_upwards(relations: Sequence[str]) -> list[int]:
    """The page opens at a function, so its largest caller goes next to it."""
    runs = groupby(range(len(relations)), relations.__getitem__)
    return [index for name, run in runs for index in sorted(run, reverse=name == "caller")]


def build_listing_page(listings: list[Listing], totals: Costs, notes: Sequence[str]) -> Page:
    """Return a page of `listings`. The heading of the first is fixed if it is the only one."""
    page, periods = Page(notes=notes), dict[int, tuple[int, int]]()
    for listing in listings:
        heading, lines = format_highlighted_lines(listing, totals)
        (page.heading if len(listings) == 1 else page.lines).extend(heading)
        for line, pieces in zip(listing.lines, lines, strict=True):
            page.rows[len(page.lines)] = {"symbol": listing.symbol, "image": listing.image}
            self_period, inlined_period = (
                sum(period for _, period in costs.values())
                for costs in (line.self_costs, line.inlined)
            )
            if self_period or inlined_period:
                periods[len(page.lines)] = self_period, inlined_period
            page.lines.append(pieces)
    page.hot_lines = sorted(periods, key=periods.__getitem__, reverse=True)
    return page


def build_timeline_page(table: Table, charts: Sequence[Chart], width: int) -> Page:
    """Return a page with the lanes of `charts`, beneath a fixed title and axis."""
    lines = format_chart_lines(table, charts, width)
    return Page(lines[:3], lines[3:], notes=table.notes, bar_starts=charts[0].bar_starts)
