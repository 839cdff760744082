"""A widget that scrolls through the lines of a page, with a cursor and folded subtrees."""

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from opstore.tui.page import GUTTER_WIDTH, Page, Pieces, Row

_CURSOR_STYLE = Style(reverse=True)


def build_strip(pieces: Pieces) -> Strip:
    """Return `pieces` as segments, so that no name is read as markup."""
    return Strip([Segment(text, Style.parse(style or "none")) for text, style in pieces])


class LineList(ScrollView, inherit_bindings=False):
    """Draws only the lines that are on the screen."""

    DEFAULT_CSS = "LineList { height: 1fr; scrollbar-size: 0 0; }"

    def __init__(self) -> None:
        super().__init__()
        self.page = Page()
        self.folded_lines: frozenset[int] = frozenset()
        self.first_column = 0
        self._visible_lines: list[int] = []
        self._position = 0

    @property
    def cursor_line(self) -> int:
        """The index in `page.lines` of the line at the cursor."""
        return self._visible_lines[self._position] if self._visible_lines else 0

    @property
    def cursor_row(self) -> Row:
        """The row at the cursor, which is empty on a line that has none."""
        return self.page.rows.get(self.cursor_line, {})

    def show_page(self, page: Page, cursor_line: int, folded_lines: frozenset[int]) -> None:
        """Replace the lines, and put the cursor on `cursor_line`."""
        self.page, self.folded_lines = page, folded_lines
        self._visible_lines, hidden_depth = [], None
        for index in range(len(page.lines)):
            depth = page.rows.get(index, {}).get("depth", 0)
            if hidden_depth is None or depth <= hidden_depth:
                self._visible_lines.append(index)
                hidden_depth = depth if index in folded_lines else None
        self.virtual_size = Size(0, len(self._visible_lines))
        self.move_to_line(cursor_line)

    def toggle_fold(self) -> None:
        """Fold or unfold the subtree at the cursor."""
        if self._has_children(self.cursor_line):
            self.show_page(self.page, self.cursor_line, self.folded_lines ^ {self.cursor_line})

    def _has_children(self, index: int) -> bool:
        depths = [self.page.rows.get(line, {}).get("depth") for line in (index, index + 1)]
        return depths[0] is not None and depths[1] == depths[0] + 1

    def move_to_line(self, line: int) -> None:
        """Put the cursor on `line`, and centre it if it is not on the screen."""
        later_positions = (i for i, other in enumerate(self._visible_lines) if other >= line)
        self._position = next(later_positions, max(len(self._visible_lines) - 1, 0))
        first_position = self.scroll_offset.y
        if not first_position <= self._position < first_position + self.size.height:
            first_position = self._position - self.size.height // 2
        self.scroll_to_position(first_position)

    def move_cursor(self, line_count: int) -> None:
        """Move the cursor down by `line_count`, and scroll as little as keeps it in sight."""
        self._position = max(min(self._position + line_count, len(self._visible_lines) - 1), 0)
        lowest_start = self._position - self.size.height + 1
        self.scroll_to_position(min(max(self.scroll_offset.y, lowest_start), self._position))

    def scroll_to_position(self, position: int) -> None:
        """Make `position` the first line on the screen, or as near as the end allows."""
        self.scroll_to(y=max(position, 0), animate=False, immediate=True, force=True)
        self.refresh()

    def find_text(self, text: str) -> bool:
        """Move to the next line that contains `text` in either case. Return whether there is one."""
        later_lines = self._visible_lines[self._position + 1 :]
        for index in later_lines + self._visible_lines[: self._position + 1]:
            line_text = "".join(piece for piece, _ in self.page.lines[index])
            if (
                text.casefold()
                in f"{line_text}\n{self.page.rows.get(index, {}).get('symbol', '')}".casefold()
            ):
                self.move_to_line(index)
                return True
        return False

    def on_resize(self) -> None:
        """Keep the cursor in sight."""
        self.move_to_line(self.cursor_line)

    def on_click(self, event: events.Click) -> None:
        """Move the cursor to the line that was clicked."""
        self.move_cursor(self.scroll_offset.y + event.y - self._position)

    def render_line(self, y: int) -> Strip:
        """Return the screen line `y`."""
        position, width = self.scroll_offset.y + y, self.size.width - GUTTER_WIDTH
        if position >= len(self._visible_lines):
            return Strip.blank(self.size.width, Style())
        index = self._visible_lines[position]
        marker = ("+" if index in self.folded_lines else "-") if self._has_children(index) else " "
        is_cursor = position == self._position and not self.page.bar_starts
        pieces = self.page.lines[index]
        line = build_strip([(text, "") for text, _ in pieces] if is_cursor else pieces)
        line = line.crop_extend(self.first_column, self.first_column + width, Style())
        gutter = build_strip([((">" if is_cursor else " ") + marker, "")])
        return gutter + (line.apply_style(_CURSOR_STYLE) if is_cursor else line)
