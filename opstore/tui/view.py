"""What the browser shows, as an immutable value that spells its own command line."""

import shlex
from dataclasses import dataclass, replace

from opstore.query.selector import SAMPLE_TAGS
from opstore.reports.options import DEFAULT_THRESHOLD
from opstore.table import escape_control_characters

_COMMAND_BY_KIND = frozendict(
    symbols=("opannotate",),
    inclusive=("opannotate", "--inclusive"),
    calls=("opannotate", "-c"),
    source=("opannotate", "-s"),
    assembly=("opannotate", "-a"),
    tree=("opannotate", "--tree"),
    inverted=("opannotate", "--inverted"),
    images=("optime",),
    threads=("optime", "--by", "comm,tid"),
    timeline=("optime", "--by", "time"),
    diff=("opstore", "diff"),
    sessions=("opstore", "ls"),
    help=("opstore", "browse"),
)
LISTING_KINDS, TREE_KINDS = ("source", "assembly"), ("tree", "inverted")
SEARCHABLE_KINDS = ("symbols", "inclusive", "diff")
"""The views in which a search is the command's `-i`."""


@dataclass(frozen=True)
class View:
    """One report on one selection."""

    kind: str
    selectors: tuple[str, ...]
    options: tuple[tuple[str, str | None], ...] = ()
    """The long name of each selection option, with its text unless it is a flag."""
    symbol: str = ""
    """The name or glob for `-i`."""
    image: str = ""
    """The image of `symbol`, for a listing."""
    before: str = ""
    """In a diff, the selector of the other side. Empty compares the time range with the rest."""
    threshold: float = DEFAULT_THRESHOLD

    def build_argv(self) -> list[str]:
        """Return the command line whose output this view shows."""
        argv, view = list(_COMMAND_BY_KIND[self.kind]), self
        if self.image and self.kind in LISTING_KINDS:
            view = self.with_selector("image", self.image)
        if self.kind == "diff" and self.before:
            argv.append(self.before)
        argv += () if self.kind == "sessions" else view.selectors
        argv += ["-i", self.symbol] if self.symbol else ()
        if self.kind in TREE_KINDS and self.threshold != DEFAULT_THRESHOLD:
            argv += ["-t", f"{self.threshold:g}"]
        for name, text in self.options:
            if self._accepts_option(name):
                argv += [f"--{name}"] if text is None else [f"--{name}", text]
        return argv

    def _accepts_option(self, name: str) -> bool:
        if self.kind == "sessions":
            return name == "store"
        return name != "source-map" or self.kind in LISTING_KINDS

    def format_command(self) -> str:
        """Return the command line as printable text for a shell."""
        return shlex.join(map(escape_control_characters, self.build_argv()))

    def with_kind(self, kind: str, symbol: str = "", image: str = "") -> View:
        """Return another report on the same selection."""
        return replace(self, kind=kind, symbol=symbol, image=image)

    def get_selector(self, tag: str) -> str:
        """Return the last pattern of the sample tag `tag`, or nothing."""
        prefix = f"{tag}:"
        return next(
            (s.removeprefix(prefix) for s in self.selectors[::-1] if s.startswith(prefix)), ""
        )

    def with_selector(self, tag: str, value: object) -> View:
        """Return the view with `value` as the only pattern of `tag`, since repeats are ORed."""
        assert tag in SAMPLE_TAGS
        others = (selector for selector in self.selectors if not selector.startswith(f"{tag}:"))
        return replace(self, selectors=(*others, f"{tag}:{value}"))

    def has_option(self, name: str) -> bool:
        """Return whether the option `name` is set."""
        return any(option == name for option, _ in self.options)

    def with_option(self, name: str, text: str) -> View:
        """Return the view with `text` as the only value of the option `name`."""
        return replace(self, options=(*self._drop_option(name), (name, text)))

    def toggle_flag(self, name: str) -> View:
        """Return the view with the flag `name` inverted."""
        added = () if self.has_option(name) else ((name, None),)
        return replace(self, options=(*self._drop_option(name), *added))

    def _drop_option(self, name: str) -> list[tuple[str, str | None]]:
        return [option for option in self.options if option[0] != name]
