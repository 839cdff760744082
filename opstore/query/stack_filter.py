"""The options that filter stacks: --focus, --ignore, --hide, --hide-native and --inline."""

lazy from collections.abc import Collection, Sequence

from opstore.model.record import Record
lazy from opstore.query.patterns import is_image_alias, is_symbol_alias, match_pattern


class StackFilter(Record):
    """The patterns of --focus, --ignore and --hide, and whether inlined calls are frames."""

    focus: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    inline: bool = False
    hide_native: bool = False
    """Whether to keep only the frames of Python, JavaScript and Java functions."""

    @property
    def patterns(self) -> Sequence[str]:
        """The patterns of all three options."""
        return (*self.focus, *self.ignore, *self.hide)

    @property
    def is_active(self) -> bool:
        """Whether any stack may be dropped or shortened."""
        return bool(self.focus or self.ignore or self.hide or self.hide_native)

    def match_frames(
        self, symbols: Collection[str], images: Collection[str]
    ) -> dict[str, set[str]]:
        """Return, for each pattern, the names among `symbols` and `images` that it matches."""
        matches = {}
        for pattern in self.patterns:
            names = match_pattern(pattern, symbols, is_symbol_alias)
            is_glob = "*" in pattern or "?" in pattern
            if pattern in images or "/" in pattern or not (names or is_glob):
                names |= match_pattern(pattern, images, is_image_alias)
            matches[pattern] = names
        return matches
