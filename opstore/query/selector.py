"""Parsing selectors into tags, and opening the sessions that they select."""

import os
lazy from collections.abc import Iterable
lazy from typing import Any

from opstore.errors import NoMatchError, OpstoreError, UsageError, format_suggestion
from opstore.model.record import Record
lazy from opstore.importer.in_place import open_in_place
lazy from opstore.query.patterns import match_pattern, match_patterns
lazy from opstore.query.unfinished_sessions import open_unfinished_session
lazy from opstore.store.directory import Store
lazy from opstore.store.session import Session
lazy from opstore.store.time_range import get_time_range
lazy from opstore.units import parse_time

SESSION_TAGS = ("session", "session-exclude", "archive", "label", "since", "until")
SAMPLE_TAGS = ("image", "image-exclude", "event", "comm", "pid", "tgid", "tid", "cpu", "cgroup")


type SearchOptions = frozendict[str, Any]
"""Keyword arguments of `SymbolSearchPaths`. The alias defers the import of `typing`."""


class Selection(Record):
    """The patterns of each tag, and the store in which they select sessions."""

    store: Store
    tags: frozendict[str, tuple[str, ...]]
    bare_images: tuple[str, ...]
    """The `image` patterns that had no tag, which may be misspelled sessions or files."""
    search: SearchOptions
    matches_sample_labels: bool = True
    within_period: bool = False
    unused_details: frozenset[str] = frozenset()
    """What the conversion of a file that is read in place may omit: see `ReadOptions`."""

    @classmethod
    def parse_selectors(
        cls, store: Store, selectors: Iterable[str], search: dict[str, Any] | None = None
    ) -> Selection:
        """Parse `TAG:VALUE` selectors, and untagged files, sessions and images."""
        tags: dict[str, list[str]] = {}
        bare_images = []
        for selector in map(os.fspath, selectors):
            tag, colon, value = selector.partition(":")
            if not (colon and tag in SESSION_TAGS + SAMPLE_TAGS) or os.path.exists(selector):
                tag, value = _infer_tag(store, selector), selector
                if tag == "image":
                    bare_images.append(selector)
            if not value or (tag == "label" and "=" not in value):
                raise UsageError(
                    f"{selector!r} needs a value" + ", as in label:KEY=VALUE" * (tag == "label")
                )
            tags.setdefault("pid" if tag == "tgid" else tag, []).append(value)
        patterns = frozendict({tag: tuple(values) for tag, values in tags.items()})
        return cls(store, patterns, tuple(bare_images), frozendict(search or {}))

    def require_whole_sessions(self, within_period: bool = False) -> Selection:
        """Return a selection for a command that acts on sessions. Sample tags are an error.

        `label:` then matches session labels only. With `within_period`, `since:` and `until:`
        match a session only if all of it is in the period.
        """
        if self.bare_images:
            raise NoMatchError.from_candidates(
                "session", self.bare_images[0], self.store.list_names()
            )
        if tag := next((tag for tag in self.tags if tag in SAMPLE_TAGS), None):
            raise UsageError(f"{tag}: chooses samples, and this command takes whole sessions")
        return self._replace(matches_sample_labels=False, within_period=within_period)

    def has_sample_tags(self) -> bool:
        """Return whether any tag selects samples within sessions."""
        return any(tag in SAMPLE_TAGS for tag in self.tags)

    def list_labels(self) -> list[tuple[str, str]]:
        """Return the key and the value pattern of each `label:` selector."""
        pairs = (pattern.partition("=") for pattern in self.tags.get("label", ()))
        return [(key, value) for key, _, value in pairs]

    def has_session_tags(self) -> bool:
        """Return whether any tag selects sessions."""
        return any(tag in self.tags for tag in SESSION_TAGS)

    def open_sessions(self, default_all: bool = False) -> list[Session]:
        """Open the selected sessions: by default the last added, or with `default_all`, all."""
        return self._open_sessions(default_all, skip_damaged=False)[0]

    def open_readable_sessions(self) -> tuple[list[Session], list[str]]:
        """Return the selected sessions, by default all, and the error of each unreadable one."""
        return self._open_sessions(default_all=True, skip_damaged=True)

    def _open_sessions(
        self, default_all: bool, skip_damaged: bool
    ) -> tuple[list[Session], list[str]]:
        sessions: list[Session] = []
        if files := self.tags.get("archive"):
            sessions = [
                session
                for path in files
                for session in open_in_place(path, self.search, self.unused_details)
            ]
        archive_names = {session.name for session in sessions}
        patterns = list(self.tags.get("session", ()))
        # Beside an archive, a session's name picks from that archive.
        archive_patterns = [
            pattern for pattern in patterns if pattern not in self.store or len(sessions) > 1
        ]
        if archive_matches := match_patterns(
            "session", archive_patterns, archive_names, required=False
        ):
            sessions = [session for session in sessions if session.name in archive_matches]
            patterns = [
                pattern
                for pattern in patterns
                if not match_patterns("", [pattern], archive_matches, required=False)
            ]
        if not patterns and files:
            names = []
        elif patterns:
            are_literal = all(pattern in self.store for pattern in patterns)
            names = (
                list(dict.fromkeys(patterns))
                if are_literal
                else sorted(match_patterns("session", patterns, self.store.list_names()))
            )
        elif default_all or self.has_session_tags():
            names = self.store.list_names()
        else:
            names = [self._find_latest_name()]
        candidates = {*names, *archive_names}
        excluded = match_patterns(
            "session", self.tags.get("session-exclude", ()), candidates, required=False
        )
        errors = []
        for name in names:
            try:
                if name not in excluded:
                    session = self.store.open_session(name)
                    if session.metadata.incomplete and session.state == "live":
                        session = open_unfinished_session(self.store, name)
                    sessions.append(session)
            except OpstoreError as error:
                if not skip_damaged:
                    raise
                errors.append(str(error))
        sessions = self._filter_by_time(
            self._filter_by_label([s for s in sessions if s.name not in excluded])
        )
        if not sessions and self.has_session_tags() and not errors:
            raise NoMatchError("no session matches the selection. `opstore ls` lists them.")
        return sessions, errors

    def _find_latest_name(self) -> str:
        try:
            return self.store.find_latest_name()
        except NoMatchError:
            if self.bare_images:
                raise NoMatchError(
                    f"{self.bare_images[0]} is not a profile file or a session"
                ) from None
            raise

    def _filter_by_label(self, sessions: list[Session]) -> list[Session]:
        for key, pattern in self.list_labels():
            values = {s.metadata.labels[key] for s in sessions if key in s.metadata.labels}
            # Where samples have that label, they are filtered instead.
            has_sample_label = [
                self.matches_sample_labels and key in session.metadata.sample_labels
                for session in sessions
            ]
            if not values and not any(has_sample_label):
                candidates = [f"{k}={v}" for s in sessions for k, v in s.metadata.labels.items()]
                raise NoMatchError.from_candidates("label", f"{key}={pattern}", candidates)
            selected = match_patterns(
                f"value of label {key}", [pattern], values, required=not any(has_sample_label)
            )
            sessions = [
                session
                for session, has_key in zip(sessions, has_sample_label, strict=True)
                if session.metadata.labels.get(key) in selected or has_key
            ]
        return sessions

    def _filter_by_time(self, sessions: list[Session]) -> list[Session]:
        """Keep the sessions that overlap the period, or with `within_period` lie inside it."""
        if "since" not in self.tags and "until" not in self.tags:
            return sessions
        since = max((parse_time(pattern) for pattern in self.tags.get("since", ())), default=0)
        until = min(
            (parse_time(pattern, True) for pattern in self.tags.get("until", ())), default=1e18
        )
        ranges = zip(sessions, map(get_time_range, sessions), strict=True)
        if self.within_period:
            return [session for session, (start, end) in ranges if start >= since and end < until]
        return [session for session, (start, end) in ranges if end >= since and start < until]


def _is_profile_file(path: str, is_session: bool) -> bool:
    """Return whether `path` is a profile, and not a program or directory with a session's name."""
    if os.path.isdir(path):
        markers = ("data", "data.mdb", "samples", "var/lib/oprofile", "oprofile_data")
        return not is_session and (
            "/" in path or any(os.path.exists(f"{path}/{marker}") for marker in markers)
        )
    if not os.path.isfile(path):
        return os.path.exists(path)
    with open(path, "rb") as file:
        magic = file.read(4)
    return magic != b"\x7fELF" and not (is_session and magic.startswith(b"#!"))


def _infer_tag(store: Store, selector: str) -> str:
    if selector == "-" or _is_profile_file(selector, is_session=selector in store):
        return "archive"
    is_pattern = any(character in selector for character in "*?[,")
    if selector in store or (is_pattern and _has_matching_session(store, selector)):
        return "session"
    tag, colon, _ = selector.partition(":")
    if colon and tag.replace("-", "").isalpha():
        tags = [f"{name}:" for name in SESSION_TAGS + SAMPLE_TAGS]
        hint = "Give a symbol with -i" if "::" in selector else format_suggestion(f"{tag}:", tags)
        raise UsageError(f"{tag}: is not a selection tag. {hint}")
    return "image"


def _has_matching_session(store: Store, selector: str) -> bool:
    names = store.list_names()
    return any(
        match_pattern(part, names) for part in selector.split(",") if part[:1] + part[-1:] != "[]"
    )
