"""The browser's keys: the one list from which both the bindings and the help are made."""

from textual.binding import Binding, BindingType

from opstore.tui.page import Page

_KEYS = (
    ("enter", "Enter", "open_row", "callers and callees; fold a tree; zoom to an image or thread"),
    ("s", "s", "show_code('source')", "source, at the hottest line"),
    ("a", "a", "show_code('assembly')", "assembly, at the hottest instruction"),
    ("tab", "Tab", "jump_to_hot_line", "the next hottest line"),
    ("slash", "/", "start_search", "search: text, or a glob in a list of symbols"),
    ("n", "n", "repeat_search", "the next line that matches"),
    ("escape,backspace", "Escape", "go_back", "go back"),
    ("y", "y", "show_report('symbols')", "symbols by self cost"),
    ("i", "i", "show_report('inclusive')", "symbols by cost with callees"),
    ("t", "t", "show_report('tree')", "the call tree"),
    ("v", "v", "show_report('inverted')", "the inverted call tree"),
    ("plus,equals_sign", "+", "scale_threshold(0.1)", "more of a tree's small nodes"),
    ("minus", "-", "scale_threshold(10)", "fewer of them"),
    ("m", "m", "show_report('images')", "images"),
    ("h", "h", "show_report('threads')", "threads"),
    ("z", "z", "zoom_to_function", "zoom to the stacks that hold this function"),
    ("Z", "Z", "zoom_to_image", "zoom to this function's image"),
    ("e", "e", "select_next_event", "the next event"),
    ("w", "w", "show_report('timeline')", "the timeline: Left and Right move, Enter picks"),
    ("space", "Space", "mark_bar", "on the timeline, start a range"),
    ("d", "d", "show_report('sessions')", "choose a session to compare with"),
    ("r", "r", "compare_range", "compare the time range with the rest"),
    ("I", "I", "toggle_flag('inline')", "inlined functions as functions"),
    ("N", "N", "toggle_flag('hide-native')", "only Python, JavaScript and Java functions"),
    ("f", "f", "toggle_following", "follow a running session, or stop"),
    ("question_mark", "?", "show_report('help')", "these keys"),
    ("q,ctrl+c", "q", "quit", "quit"),
)
_MOVEMENTS = {
    "down,j": "move_lines(1)",
    "up,k": "move_lines(-1)",
    "pagedown": "move_screens(1)",
    "pageup": "move_screens(-1)",
    "end,G": "move_screens(1000000)",
    "home,g": "move_screens(-1000000)",
    "right": "move_sideways(1)",
    "left": "move_sideways(-1)",
}
BINDINGS: list[BindingType] = [
    *(Binding(keys, action, priority=action == "jump_to_hot_line") for keys, _, action, _ in _KEYS),
    *(Binding(keys, action) for keys, action in _MOVEMENTS.items()),
]
HINT = "Enter calls  s source  a assembly  t tree  w time  / search  Esc back  ? keys"
TIMELINE_HINT = "Left/Right move  Space starts a range  Enter picks"


def build_help_page() -> Page:
    """Return the list of keys."""
    heading = [[("Keys. Arrows, Page Up, Page Down, Home and End move.", "bold")]]
    return Page(heading, [[(f"{name:8}", "bold"), (text, "")] for _, name, _, text in _KEYS])
