"""Selecting the two sides of a comparison."""

import os
lazy from collections.abc import Sequence
lazy from glob import glob

from opstore.errors import NoMatchError, UsageError
from opstore.query.patterns import match_pattern
from opstore.query.profile import Profile, resolve_query
from opstore.query.selector import SAMPLE_TAGS
lazy from opstore.query.request import Query
lazy from opstore.store.directory import Store


def split_sides(
    store: Store, selectors: Sequence[str], has_time_range: bool = False
) -> list[list[str]]:
    """Return the selectors of each side. Sample selectors apply to both.

    With `has_time_range`, there may be only one side.
    """
    shared = [
        selector
        for selector in selectors
        if ":" in selector and selector.partition(":")[0] in SAMPLE_TAGS
    ]
    sides = [selector for selector in selectors if selector not in shared]
    if len(sides) not in (0, 2 - has_time_range, 2):
        raise UsageError(
            "give BEFORE and AFTER, or neither, or NAME and --time. Put a glob in quotes"
        )
    if (
        not sides
        and len(sides := [f"session:{name}" for name in store.list_names_by_added_time()[-2:]]) < 2
    ):
        raise NoMatchError(
            f"{store.path} has {'only one session' if sides else 'no sessions'}, and diff needs two. "
            "Make one with `opstore record -- COMMAND`, or name two files."
        )
    return [[*expand_side(store, side), *shared] for side in sides]


def expand_side(store: Store, side: str) -> list[str]:
    """Return the selectors for `side`. A glob matches sessions, or if it matches none, files."""
    if ":" in side or os.path.exists(side):
        return [side]
    is_glob = any(special in side for special in "*?[")
    if is_glob and not match_pattern(side, store.list_names()) and (files := sorted(glob(side))):
        return files
    return [f"session:{side}"]


def resolve_side(query: Query) -> Profile:
    """Resolve one side of a comparison, in which an untagged selector cannot be an image."""
    selection = query.selection
    if selection.bare_images:
        raise NoMatchError.from_candidates(
            "session or profile", selection.bare_images[0], selection.store.list_names()
        )
    return resolve_query(query)


def invert_time_range(profile: Profile) -> Profile:
    """Return the samples of the same selection that lie outside the time range of `profile`."""
    if not (time_range := profile.query.time_range):
        raise UsageError("a comparison needs a second profile, or a time range")
    query = profile.query._replace(time_range=time_range._replace(is_inverted=True))
    remainder = resolve_query(query, profile.sessions)
    if not any(remainder.get_selected_period(session)[1] for session in remainder.sessions):
        raise NoMatchError(
            "--time covers the whole session, so there is nothing to compare it with"
        )
    return remainder
