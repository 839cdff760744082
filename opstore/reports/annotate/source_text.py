"""Finding the text of the source file that was compiled."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from opstore.model.image import Image
from opstore.reports.lines import list_kept_sources
from opstore.store.blob_references import create_blob_finder
lazy from opstore.query.profile import Profile
lazy from opstore.store.session import Session
lazy from opstore.symbolize.sources import find_project_root, read_source


class SourceText(NamedTuple):
    """The lines of a source file, and a warning if they may not be the compiled ones."""

    lines: tuple[str, ...]
    warning: str

    def get_line(self, number: int) -> str:
        """Return the line with the 1-based `number`, or an empty string if there is none."""
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""


def _decode_text(content: bytes, warning: str) -> SourceText:
    lines = content.removeprefix(b"\xef\xbb\xbf").splitlines()
    return SourceText(
        tuple(line.decode(errors="surrogateescape").expandtabs() for line in lines), warning
    )


class SourceTextLoader:
    """A path from a profile is read only if its content has the recorded hash, or the user mapped it."""

    def __init__(self, profile: Profile, source_map: Sequence[tuple[str, str]] = ()) -> None:
        self._profile = profile
        self._selection = profile.selection
        self._source_map = source_map
        self._texts: dict[tuple[str, str, str], SourceText] = {}

    @cached_property
    def _is_project_file_by_path(self) -> dict[str, bool]:
        return dict.fromkeys(list_kept_sources(self._profile), True) | {"": False}

    def is_project_file(self, path: str) -> bool:
        """Return whether `path` was kept with a session, or is in a directory that the user gave."""
        if path not in self._is_project_file_by_path:
            self._is_project_file_by_path[path] = any(
                read_source(candidate_path, root, chosen_by_user=True)
                for candidate_path, root in self._iter_mapped_paths(path)
            )
        return self._is_project_file_by_path[path]

    def load_text(self, session: Session, image: Image, path: str) -> SourceText:
        """Return the text of the source file `path` of `image`; it has no lines if unavailable."""
        if (key := (image.name, image.key, path)) not in self._texts:
            self._texts[key] = self._find_text(session, image, path) if path else SourceText((), "")
        return self._texts[key]

    def _find_text(self, session: Session, image: Image, path: str) -> SourceText:
        expected_hash, is_verified = image.source.source_hashes.get(path, ("", False))
        moment = "the binary was built" if image.segments else "it ran"
        warning = "" if is_verified else f"{path} changed after {moment}, so its lines may be wrong"
        if expected_hash and (
            blob_path := create_blob_finder(self._selection.store, session)(expected_hash)
        ):
            with open(blob_path, "rb") as file:
                if hashlib.sha256(content := file.read()).hexdigest() == expected_hash:
                    return _decode_text(content, warning)

        unverified = None
        for candidate_path, root in self._iter_mapped_paths(path):
            if source := read_source(candidate_path, root, chosen_by_user=True):
                if source.content_hash == expected_hash:
                    return _decode_text(source.content, warning)
                unverified = unverified or _decode_text(
                    source.content, f"{candidate_path} may not be the source that was compiled"
                )
        if expected_hash and (project_root := find_project_root()):
            sysroot_path = self._selection.search.get("root", "") + os.path.normpath(f"/{path}")
            for candidate_path in (
                os.path.join(project_root, path),
                os.path.abspath(path),
                sysroot_path,
            ):
                source = read_source(candidate_path, project_root, chosen_by_user=False)
                if source and source.content_hash == expected_hash:
                    return _decode_text(source.content, warning)
        return unverified or SourceText((), "")

    def _iter_mapped_paths(self, path: str) -> Iterator[tuple[str, str]]:
        for old_prefix, new_prefix in self._source_map:
            prefix = os.path.join(os.path.normpath(old_prefix), "").removeprefix("./")
            if path.startswith(prefix):
                yield os.path.join(new_prefix, path.removeprefix(prefix).lstrip("/")), new_prefix
        if root := self._selection.search.get("source_root"):
            yield os.path.join(root, path), root
