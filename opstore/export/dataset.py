"""A directory of Parquet files, one for each session, in which no sample appears twice."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import pyarrow.parquet as pq

from opstore.errors import OpstoreError, UsageError
from opstore.model.input_ids import find_overlapping_inputs
from opstore.store.files import open_output_file
from opstore.table import escape_control_characters

FOOTER_KEY = "opstore"
_INDEX_DIRECTORY = "_inputs"
"""Maps each recording to its file. Query engines skip names that start with `_`."""
_MAX_HOST_LENGTH = 240
_TIMED_INPUT_ID = re.compile(r"[0-9a-f]{16}(?::[0-9a-f]{16}){3}")
_UNDATED_PARTITION = "day=1970-01-01"
"""Existing datasets have the sessions with no recording time there."""


def hash_repr(value: object) -> str:
    """Return a 128-bit hex digest of `repr(value)`. Existing datasets store these digests."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


@dataclass
class Footer:
    """The provenance of a Parquet file. The field names are stored as JSON keys."""

    id: str
    inputs: dict[str, int]
    choice: str
    """Digest of the sample selection."""
    state: str
    """Digest of the session's name and header."""

    def encode_json(self) -> str:
        """Return the JSON text that is stored under `FOOTER_KEY`."""
        return json.dumps(asdict(self))

    def is_subset_of(self, *others: Footer) -> bool:
        """Return whether `others` include every input, each with at least the same count."""
        input_counts = {key: count for other in others for key, count in other.inputs.items()}
        return all(
            key in input_counts and input_counts[key] >= count for key, count in self.inputs.items()
        )


class Dataset:
    """An output directory, partitioned by day and host."""

    def __init__(self, path: str, force: bool) -> None:
        if path == "-":
            raise UsageError("parquet is a directory of files, so it cannot go to stdout")
        self._root, self._force = Path(path), force
        if self._root.exists() and not self._root.is_dir():
            raise OpstoreError(f"{path} is not a directory, and parquet needs one")

    def get_target_path(self, host: str, start_time: float, footer: Footer) -> Path:
        """Return the path of the Parquet file of a session that started at Unix time `start_time`."""
        host = escape_control_characters(host)[:_MAX_HOST_LENGTH] or "unknown"
        while len(quote(host, safe="")) > _MAX_HOST_LENGTH:
            host = host[:-1]
        day = time.strftime("%Y-%m-%d", time.gmtime(start_time))
        return self._root / f"day={day}/host={quote(host, safe='')}/{hash_repr(footer.id)}.parquet"

    def find_replaced_files(
        self, session_name: str, footer: Footer, target: Path, is_in_place: bool
    ) -> list[Path] | None:
        """Return the files that `target` replaces, or None if it would add no samples.

        Raise `OpstoreError` if an existing file overlaps the session only in part, or contains a
        different selection and `force` is false.
        """
        overlapping = self._find_overlapping_files(footer, target)
        others = [existing for existing in overlapping.values() if existing.id != footer.id]
        is_same_selection = all(
            existing.choice == footer.choice for existing in overlapping.values()
        )
        # A file that is read in place lists its samples under its content id too. An import does not.
        sample_inputs = {key: count for key, count in footer.inputs.items() if key != footer.id}
        samples = replace(footer, inputs=sample_inputs) if is_in_place and sample_inputs else footer
        if others and is_same_selection and samples.is_subset_of(*overlapping.values()):
            return None
        is_undated = any(
            path != target and path.parts[-3] == _UNDATED_PARTITION for path in overlapping
        )
        if list(overlapping.values()) == [footer] and not (self._force or is_undated):
            return None
        for path, existing in overlapping.items():
            if existing.id != footer.id and not existing.is_subset_of(footer):
                raise OpstoreError(
                    f"{path} holds some samples of {session_name}, among others. Remove it, or export elsewhere."
                )
            is_update = (
                existing.id == footer.id and is_same_selection and existing.is_subset_of(footer)
            )
            if not (is_update or self._force):
                raise OpstoreError(
                    f"{path} holds another selection of the samples of {session_name}. Add --force to replace it."
                )
        return list(overlapping)

    def _find_overlapping_files(self, footer: Footer, target: Path) -> dict[Path, Footer]:
        paths, keys = {target}, {*footer.inputs, *self._iter_overlapping_ranges(footer)}
        for key in keys:
            with suppress(FileNotFoundError):
                # Only the last three components are used, so an entry cannot escape the directory.
                components = Path(self._get_index_path(key).read_text(errors="replace")).parts[-3:]
                if (
                    len(components) == 3
                    and components[0].startswith("day=")
                    and components[1].startswith("host=")
                ):
                    paths.add(self._root.joinpath(*components))
        overlapping = {}
        for path in filter(Path.is_file, sorted(paths)):
            try:
                existing = Footer(
                    **json.loads((pq.read_metadata(path).metadata or {})[FOOTER_KEY.encode()])
                )
            except (ValueError, KeyError, TypeError) as error:
                if path == target and self._force:
                    continue
                raise OpstoreError(f"{path} is damaged, or is not opstore's. Remove it.") from error
            if path == target or not existing.inputs.keys().isdisjoint(keys):
                overlapping[path] = existing
        return overlapping

    def _iter_overlapping_ranges(self, footer: Footer) -> Iterator[str]:
        """Yield the ids of exported inputs whose time range overlaps one of `footer`'s inputs."""
        for key in filter(_TIMED_INPUT_ID.fullmatch, footer.inputs):
            with suppress(FileNotFoundError):
                for name in os.listdir(self._get_range_path(key).parent):
                    if find_overlapping_inputs([key, other_key := name.replace("-", ":")]):
                        yield other_key

    def _get_range_path(self, key: str) -> Path:
        """Return the path of an empty file, in a directory that lists the ranges of one recording."""
        return self._root / _INDEX_DIRECTORY / key.partition(":")[0] / key.replace(":", "-")

    def _get_index_path(self, key: str) -> Path:
        return self._root / _INDEX_DIRECTORY / hash_repr(key)

    @contextmanager
    def add_file(self, footer: Footer, target: Path, replaced: list[Path]) -> Iterator[BinaryIO]:
        """Yield a file that becomes `target`, after `replaced` is deleted and the index is updated.

        `target` is published last, so a crash can omit rows until the next export but never
        duplicates them.
        """
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        with self._create_file(target) as file:
            yield file
            for path in set(replaced) - {target}:
                path.unlink(missing_ok=True)
            for key in footer.inputs:
                with self._create_file(self._get_index_path(key)) as entry:
                    entry.write(bytes(target.relative_to(self._root)))
                if _TIMED_INPUT_ID.fullmatch(key):
                    with self._create_file(self._get_range_path(key)):
                        pass

    @contextmanager
    def _create_file(self, path: Path) -> Iterator[BinaryIO]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_output_file(str(path), force=True) as file:
            # The query engine may run as another user, so the root's mode controls access.
            with suppress(PermissionError):
                os.fchmod(file.fileno(), self._root.stat().st_mode & 0o664)
            yield file
