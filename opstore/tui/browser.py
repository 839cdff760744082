"""What each key of the browser does."""

from collections.abc import Sequence
from dataclasses import replace

from textual import events

from opstore.tui.keys import BINDINGS
from opstore.tui.page import PageLoader
from opstore.tui.screen import BrowserScreen, HistoryEntry
from opstore.tui.view import LISTING_KINDS, SEARCHABLE_KINDS, TREE_KINDS, View

_SIDEWAYS_COLUMNS = 16
_ROW_COUNT_GROWTH = 5
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.0005, 5


class Browser(BrowserScreen):
    """`event_names` are the choices for `event:`. Without `has_calls`, Enter opens the source."""

    BINDINGS = BINDINGS

    def __init__(
        self,
        load_page: PageLoader,
        entry: HistoryEntry,
        event_names: Sequence[str],
        has_calls: bool,
        is_following: bool = False,
    ) -> None:
        super().__init__(load_page, entry, is_following)
        self._events, self._has_calls = event_names, has_calls
        self._search_text = ""

    def _show_message(self, message: str) -> None:
        self.message = message
        self.draw_frame()

    def _get_function(self) -> tuple[str, str] | None:
        """Return the symbol and image at the cursor, or say that there is none."""
        row = self.lines.cursor_row
        symbol = row.get("other_symbol") or row.get("symbol")
        if symbol and (image := row.get("other_image") or row.get("image")):
            return symbol, image
        self._show_message("there is no function on this line")
        return None

    def action_show_report(self, kind: str) -> None:
        """Show another report on the same selection."""
        self.open_view(self.entry.view.with_kind(kind))

    def action_show_code(self, kind: str) -> None:
        """Show the listing of the function at the cursor."""
        if function := self._get_function():
            self.open_view(self.entry.view.with_kind(kind, *function))

    def action_open_row(self) -> None:
        """Do what Enter means in the current view."""
        entry, view, row = self.entry, self.entry.view, self.lines.cursor_row
        if not entry.page:
            return
        symbols_view = view.with_kind("symbols")
        match view.kind:
            case "timeline":
                bounds = (f"{round(seconds, 9):.15g}" for seconds in entry.get_selected_seconds())
                self.open_view(symbols_view.with_option("time", ",".join(bounds)))
            case "tree" | "inverted":
                self.lines.toggle_fold()
            case "images" if row:
                self.open_view(symbols_view.with_selector("image", row["image"]))
            case "threads" if row.get("tid") is not None:
                self.open_view(symbols_view.with_selector("tid", row["tid"]))
            case "sessions" if row:
                self.open_view(replace(view.with_kind("diff"), before=f"session:{row['name']}"))
            case _ if function := self._get_function():
                self.open_view(view.with_kind("calls" if self._has_calls else "source", *function))

    def action_zoom_to_function(self) -> None:
        """Keep only the stacks that hold the function at the cursor."""
        if function := self._get_function():
            self.open_view(self._get_zoomed_report().with_option("focus", function[0]))

    def action_zoom_to_image(self) -> None:
        """Keep only the samples in the image at the cursor."""
        if function := self._get_function():
            self.open_view(self._get_zoomed_report().with_selector("image", function[1]))

    def _get_zoomed_report(self) -> View:
        view = self.entry.view
        return view.with_kind(
            view.kind if view.kind in (*SEARCHABLE_KINDS, *TREE_KINDS) else "symbols"
        )

    def action_select_next_event(self) -> None:
        """Show the same view of the next event."""
        names, view = self._events, self.entry.view
        if len(names) < 2:
            self._show_message("there is no other event")
            return
        index = names.index(name) if (name := view.get_selector("event")) in names else -1
        self.open_view(view.with_selector("event", names[(index + 1) % len(names)]))

    def action_compare_range(self) -> None:
        """Compare the selected time range with the rest."""
        if self.entry.view.has_option("time"):
            self.open_view(replace(self.entry.view.with_kind("diff"), before=""))
        else:
            self._show_message("pick a time range first, with w")

    def action_toggle_flag(self, name: str) -> None:
        """Show the same view with the flag `name` inverted."""
        self.open_view(self.entry.view.toggle_flag(name))

    def action_scale_threshold(self, factor: float) -> None:
        """Show a tree with its threshold multiplied by `factor`."""
        if (view := self.entry.view).kind in TREE_KINDS:
            threshold = min(max(round(view.threshold * factor, 6), _MIN_THRESHOLD), _MAX_THRESHOLD)
            self.open_view(replace(view, threshold=threshold))

    def action_toggle_following(self) -> None:
        """Start or stop running the command again every second."""
        self.is_following = not self.is_following
        self.draw_frame()

    def action_go_back(self) -> None:
        """Return to the previous view."""
        self.message = ""
        if len(self.history) > 1:
            self.history.pop()
        self.show_entry()

    def action_start_search(self) -> None:
        """Open the search prompt."""
        self.prompt = ""
        self.draw_frame()

    def on_key(self, event: events.Key) -> None:
        """Edit the prompt. An input widget would miss keys that arrive before it has the focus."""
        if self.prompt is None:
            return
        event.prevent_default()
        match event.key:
            case "enter":
                text, self.prompt = self.prompt, None
                self._submit_search(text)
            case "escape" | "ctrl+c":
                self.prompt = None
            case "backspace":
                self.prompt = self.prompt[:-1]
            case _ if event.is_printable:
                self.prompt += event.character or ""
        self.draw_frame()

    def on_paste(self, event: events.Paste) -> None:
        """Add pasted text to the prompt."""
        if self.prompt is not None:
            self.prompt += event.text.strip()
            self.draw_frame()

    def _submit_search(self, text: str) -> None:
        """Search every symbol with `-i`, which the loaded rows could not, or else the lines."""
        view, self._search_text = self.entry.view, text
        if view.kind in SEARCHABLE_KINDS:
            is_glob = "*" in text or "?" in text
            pattern = text if is_glob or not text else f"*{text.replace('[', '[[]')}*"
            self.open_view(replace(view, symbol=pattern))
        else:
            self.action_repeat_search()

    def action_repeat_search(self) -> None:
        """Move to the next line that has the text of the last search."""
        if self._search_text and not self.lines.find_text(self._search_text):
            self._show_message(f"no line has {self._search_text}")

    def action_jump_to_hot_line(self) -> None:
        """Move to the line with the next lower cost."""
        if hot_lines := self.lines.page.hot_lines:
            line = self.lines.cursor_line
            index = hot_lines.index(line) + 1 if line in hot_lines else 0
            self.lines.move_to_line(hot_lines[index % len(hot_lines)])

    def action_mark_bar(self) -> None:
        """Start a range at the timeline's cursor, or cancel it."""
        self.entry.marked_bar = self.entry.bar if self.entry.marked_bar is None else None
        self.draw_frame()

    def action_move_lines(self, line_count: int) -> None:
        """Move the cursor, and load more rows when it nears the last."""
        lines, entry = self.lines, self.entry
        lines.move_cursor(line_count)
        is_near_end = lines.cursor_line + lines.size.height >= len(lines.page.lines)
        if is_near_end and lines.page.has_more_rows and not self.is_loading:
            entry.row_count *= _ROW_COUNT_GROWTH
            self.request_page()
        if self.message:
            self._show_message("")

    def action_move_screens(self, screen_count: int) -> None:
        """Move the cursor by whole screens."""
        self.action_move_lines(screen_count * self.lines.size.height)

    def action_move_sideways(self, direction: int) -> None:
        """Move along the timeline, fold or unfold a tree, or scroll a listing."""
        entry, lines = self.entry, self.lines
        if bar_count := len(lines.page.bar_starts):
            entry.bar = min(max(entry.bar + direction, 0), bar_count - 1)
            self.draw_frame()
        elif entry.view.kind in LISTING_KINDS:
            lines.first_column = max(lines.first_column + direction * _SIDEWAYS_COLUMNS, 0)
            lines.refresh()
        elif (lines.cursor_line in lines.folded_lines) == (direction > 0):
            lines.toggle_fold()
