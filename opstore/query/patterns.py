"""Matching patterns against names: literally, then by alias, then as a glob."""

import os
lazy import fnmatch
lazy import re
lazy from collections.abc import Callable, Collection, Iterable

from opstore.errors import NoMatchError
from opstore.table import escape_control_characters
lazy from opstore.model.runtime_names import split_script_name

type AliasPredicate = Callable[[str, str], bool]
"""Returns whether a pattern is an alternative spelling of a name."""


def is_image_alias(pattern: str, name: str) -> bool:
    """Return whether `pattern` is the last components of the path `name`."""
    return name.endswith(f"/{pattern}")


def is_event_alias(pattern: str, name: str) -> bool:
    """Return whether `pattern` is the event `name` without its modifiers, or its PMU."""
    return pattern in name.replace(":", "/").split("/")[:2] and len(pattern) > 1


def is_symbol_alias(pattern: str, name: str) -> bool:
    """Return whether `pattern` is `name` without its file, return type, template or parameters."""
    if name.startswith(f"{pattern} (") or (
        (parts := split_script_name(name)) and parts[0].endswith(f".{pattern}")
    ):
        return True
    prefix, separator, suffix = name.partition(pattern)
    if not separator or not suffix.startswith(("(", "<", "@@", "[abi:")):
        return False
    return not prefix or (
        prefix[-1] == " " and "(" not in prefix and prefix.count("<") == prefix.count(">")
    )


def match_pattern(
    pattern: str, names: Collection[str], alias: AliasPredicate | None = None
) -> set[str]:
    """Return the `names` that `pattern` matches, by the first method that matches any."""
    if pattern in names:
        return {pattern}
    matches = {name for name in names if alias and pattern in name and alias(pattern, name)}
    if not matches and alias is is_image_alias and "/" in pattern:
        # The kernel reports a binary by its resolved path, whatever path started it.
        matches = {os.path.realpath(pattern)}.intersection(names)
    if not matches and "\\" in pattern:
        matches = {
            name for name in names if f"/{escape_control_characters(name)}".endswith(f"/{pattern}")
        }
    if not matches and any(special in pattern for special in "*?["):
        regex = re.compile(
            f"(?:.*/)?{fnmatch.translate(pattern)}"
            if alias is is_image_alias
            else fnmatch.translate(pattern)
        )
        matches = set(filter(regex.match, names))
    return matches


def match_patterns(
    kind: str,
    patterns: Iterable[str],
    names: Collection[str],
    alias: AliasPredicate | None = None,
    comma_lists: bool = True,
    required: bool = True,
) -> set[str]:
    """Return the `names` that any pattern matches.

    With `comma_lists`, an unmatched pattern is split at commas. With `required`, an unmatched
    pattern raises `NoMatchError`, which describes the names as `kind`.
    """
    selected: set[str] = set()
    for pattern in patterns:
        matches = match_pattern(pattern, names, alias)
        if not matches and comma_lists and "," in pattern:
            matches = match_patterns(
                kind, filter(None, pattern.split(",")), names, alias, required=required
            )
        if not matches and required:
            raise NoMatchError.from_candidates(kind, pattern, names)
        selected |= matches
    return selected
