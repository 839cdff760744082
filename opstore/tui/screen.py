"""The browser's screen: it loads the current view in the background, and draws it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread

from rich.text import Text
from textual.app import App, ComposeResult
from textual.message import Message
from textual.widgets import Static

from opstore.errors import OpstoreError
from opstore.table import escape_control_characters
from opstore.tui.keys import HINT, TIMELINE_HINT, build_help_page
from opstore.tui.line_list import LineList
from opstore.tui.page import GUTTER_WIDTH, Page, PageLoader, Pieces
from opstore.tui.view import View
lazy from opstore.render.chart import LABEL_WIDTH
lazy from opstore.units import format_time_range

FIRST_ROW_COUNT = 200
_PROGRESS_SECONDS, _FOLLOW_SECONDS = 0.1, 1.0


@dataclass
class HistoryEntry:
    """A view, with its page and the user's position once it has been shown."""

    view: View
    row_count: int = FIRST_ROW_COUNT
    page: Page | None = None
    page_width: int = 0
    cursor_line: int = 0
    folded_lines: frozenset[int] = frozenset()
    bar: int = 0
    marked_bar: int | None = None

    def get_selected_bars(self) -> range:
        """Return the bars of a timeline from the mark to the cursor."""
        first, last = sorted((self.bar, self.bar if self.marked_bar is None else self.marked_bar))
        return range(first, last + 1)

    def get_selected_seconds(self) -> tuple[float, float]:
        """Return the start and end of the selected bars."""
        starts, bars = self.page.bar_starts if self.page else range(0), self.get_selected_bars()
        return (starts.start + bars.start * starts.step) / 1e9, (
            starts.start + bars.stop * starts.step
        ) / 1e9


@dataclass
class PageLoaded(Message):
    """The outcome of one request, from the loader thread."""

    entry: HistoryEntry
    width: int
    result: Page | Exception


class BrowserScreen(App[Exception]):
    """Shows the last entry of `history`. The keys' actions are in the subclass.

    `run` returns the exception of a command that has a bug.
    """

    CSS = """
    Static { height: auto; }
    #heading { text-wrap: nowrap; text-overflow: ellipsis; }
    #status, #command { max-height: 3; }
    """
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None

    def __init__(self, load_page: PageLoader, entry: HistoryEntry, is_following: bool) -> None:
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"
        self.history = [entry]
        self.is_following = is_following
        self.lines = LineList()
        self.message = ""
        """Shown in place of the page's notes, until the next view."""
        self.prompt: str | None = None
        """The text of the search that is being typed."""
        self._load_page = load_page
        self._requests: SimpleQueue[tuple[HistoryEntry, int] | None] = SimpleQueue()
        self._loading_entry: HistoryEntry | None = None
        self._shown_entry: HistoryEntry | None = None
        self._load_start_time = 0.0

    @property
    def entry(self) -> HistoryEntry:
        """The entry that is shown or being loaded."""
        return self.history[-1]

    @property
    def is_loading(self) -> bool:
        """Whether a request for the current entry is unanswered."""
        return self._loading_entry is self.entry

    def compose(self) -> ComposeResult:
        """Yield the widgets from top to bottom."""
        yield Static(id="heading", markup=False)
        yield self.lines
        yield Static(id="command", markup=False)
        yield Static(id="status", markup=False)

    def on_mount(self) -> None:
        """Start the loader, which must not delay quitting, and show the first view."""
        Thread(target=self._serve_requests, daemon=True).start()
        self.set_interval(_PROGRESS_SECONDS, self._show_progress)
        self.set_interval(_FOLLOW_SECONDS, self._follow_session)
        self.show_entry()

    def on_unmount(self) -> None:
        """Stop the loader."""
        self._requests.put(None)

    def on_resize(self) -> None:
        """Fit the page to the new width."""
        if self._shown_entry:
            self.call_after_refresh(self.show_entry)

    def open_view(self, view: View) -> None:
        """Show `view`, after the current one in the history."""
        if view != self.entry.view:
            if not self.entry.page and len(self.history) > 1:
                self.history.pop()
            self.history.append(HistoryEntry(view))
            self.message = ""
            self.show_entry()

    def show_entry(self) -> None:
        """Draw the current entry's page, and request it if it is missing or of another width."""
        entry = self.entry
        if entry.view.kind == "help":
            entry.page, entry.page_width = build_help_page(), self._get_page_width()
        if entry.page and entry is not self._shown_entry:
            self._draw_page(entry.page)
        if entry.page_width != self._get_page_width():
            self.request_page()
        self.draw_frame()

    def request_page(self) -> None:
        """Run the current view's command in the background."""
        self._loading_entry, self._load_start_time = self.entry, time.monotonic()
        self._requests.put((self.entry, self._get_page_width()))

    def _get_page_width(self) -> int:
        return self.size.width - GUTTER_WIDTH

    def _serve_requests(self) -> None:
        while request := self._requests.get():
            entry, width = request
            if not self._requests.empty():
                continue  # The user has moved on.
            result: Page | Exception
            try:
                result = self._load_page(entry.view.build_argv(), entry.row_count, width)
            except Exception as error:
                result = error
            with suppress(RuntimeError):  # The event loop closes when the user quits.
                self.post_message(PageLoaded(entry, width, result))

    def on_page_loaded(self, loaded: PageLoaded) -> None:
        """Show the page or its error, unless the user has left its view."""
        entry, result = loaded.entry, loaded.result
        if entry is not self.entry:
            return
        self._loading_entry, entry.page_width = None, loaded.width
        if isinstance(result, Page):
            if entry.page and entry is self._shown_entry:
                self._keep_position(entry.page, result)
            elif not entry.page:
                entry.cursor_line = result.hot_lines[0] if result.hot_lines else 0
            entry.page, entry.bar = result, min(entry.bar, max(len(result.bar_starts) - 1, 0))
            self._draw_page(result)
        elif isinstance(result, OpstoreError | OSError):
            if not entry.page and len(self.history) > 1:
                self.history.pop()
                self.show_entry()
            self.message = str(result)
        else:
            self.exit(result)
        self.draw_frame()

    def _keep_position(self, old_page: Page, new_page: Page) -> None:
        entry, row = self.entry, self.lines.cursor_row
        entry.cursor_line, entry.folded_lines = self.lines.cursor_line, self.lines.folded_lines
        if "depth" in row:
            if _list_nodes(old_page) != _list_nodes(new_page):
                entry.folded_lines = frozenset()
        elif (
            "percent" in row
            and "relation" not in row
            and (line := new_page.find_row(row)) is not None
        ):
            entry.cursor_line = line
        if old_page.bar_starts.step != new_page.bar_starts.step:
            entry.marked_bar = None

    def _draw_page(self, page: Page) -> None:
        entry, previous_entry = self.entry, self._shown_entry
        if entry is not previous_entry:
            if previous_entry:
                previous_entry.cursor_line = self.lines.cursor_line
                previous_entry.folded_lines = self.lines.folded_lines
            self.lines.first_column = 0
            self.lines.scroll_to_position(0)
        self._shown_entry = entry
        self.lines.show_page(page, entry.cursor_line, entry.folded_lines)

    def draw_frame(self) -> None:
        """Update what surrounds the lines: their heading and command line, and the status."""
        shown_entry, page = self._shown_entry or self.entry, self.lines.page
        heading, hint = list(page.heading), HINT
        if page.bar_starts:
            bars = shown_entry.get_selected_bars()
            heading.append([(" " * (LABEL_WIDTH + bars.start) + "▼" * len(bars), "bold")])
            hint = f"{format_time_range(*shown_entry.get_selected_seconds())}  {TIMELINE_HINT}"
        status = Text(hint, "dim")
        if self.prompt is not None:
            status = Text.assemble(f"/{escape_control_characters(self.prompt)}", (" ", "reverse"))
        elif (
            self.is_loading
            and (seconds := time.monotonic() - self._load_start_time) >= _PROGRESS_SECONDS
        ):
            status = Text(f"{seconds:.1f} s, running {self.entry.view.format_command()}", "yellow")
        elif self.message:
            status = Text(escape_control_characters(self.message), "bold red")
        elif page.notes:
            note = Text(escape_control_characters("; ".join(page.notes)), "yellow")
            note.truncate(2 * self.size.width - 20, overflow="ellipsis")
            status = Text("\n").join([note, status])
        command = Text(f"$ {shown_entry.view.format_command()}", "bold")
        command.append("  (following)" * self.is_following, "green")
        for selector, text in (
            ("#heading", _join_lines(heading)),
            ("#command", command),
            ("#status", status),
        ):
            self.query_one(selector, Static).update(text)

    def _show_progress(self) -> None:
        if self.is_loading:
            self.draw_frame()

    def _follow_session(self) -> None:
        if self.is_following and not self.is_loading and self.entry.view.kind != "help":
            self.request_page()


def _list_nodes(page: Page) -> list[tuple[int, str]]:
    return [(row["depth"], row["symbol"]) for row in page.rows.values()]


def _join_lines(lines: Sequence[Pieces]) -> Text:
    return Text("\n").join(Text.assemble(" " * GUTTER_WIDTH, *pieces) for pieces in lines)
