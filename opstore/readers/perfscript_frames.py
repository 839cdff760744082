"""Joins the frames of `perf script` text with their source lines and inlined calls."""

import numpy as np
from numpy.typing import NDArray

from opstore.convert.presymbolized import PresymbolizedLocations
from opstore.profile.arrays import Ints
lazy from opstore.model.frame import Frame

type _Location = tuple[str, tuple[Frame, ...]]
"""An image name and frames, innermost first."""


class LocationTable:
    """Interns locations. The array methods run Python code once for each distinct pair."""

    def __init__(self) -> None:
        self._locations: list[_Location] = []
        self._id_by_location: dict[_Location, int] = {}

    def intern_location(self, image: str, *frames: Frame) -> int:
        """Return the id of the location in `image` with `frames`, innermost first."""
        location_id = self._id_by_location.setdefault((image, frames), len(self._locations))
        if location_id == len(self._locations):
            self._locations.append((image, frames))
        return location_id

    def attach_source_lines(self, location_ids: Ints, source_ids: Ints) -> Ints:
        """Return the ids of `location_ids` with the file and line of each of `source_ids`."""
        pairs, pair_ids = self._list_distinct_pairs(location_ids, source_ids)
        ids = [
            self.intern_location(image, (frames[0][0], *source_frames[0][1:]))
            for (image, frames), (_, source_frames) in pairs
        ]
        return np.array(ids, np.int32)[pair_ids]

    def merge_inlined_frames(self, location_ids: Ints, is_merged: NDArray[np.bool]) -> None:
        """Prepend each run of `is_merged` elements to the location after the run, in place."""
        targets = np.flatnonzero(is_merged[:-1] & ~is_merged[1:]) + 1
        distance = 1
        while len(targets):
            pairs, pair_ids = self._list_distinct_pairs(
                location_ids[targets - distance], location_ids[targets]
            )
            ids = [
                self.intern_location(image, *inner_frames, *outer_frames)
                for (_, inner_frames), (image, outer_frames) in pairs
            ]
            location_ids[targets] = np.array(ids, np.int32)[pair_ids]
            distance += 1
            targets = targets[is_merged[targets - distance]]

    def export_locations(self, location_ids: Ints, presymbolized: PresymbolizedLocations) -> Ints:
        """Add the locations in `location_ids` to `presymbolized`, and return their ids there."""
        is_used = np.zeros(len(self._locations), bool)
        is_used[location_ids] = True
        new_ids = np.zeros(len(is_used), np.int32)
        new_ids[is_used] = [
            presymbolized.add_location(*self._locations[index])
            for index in np.flatnonzero(is_used).tolist()
        ]
        return new_ids[location_ids]

    def _list_distinct_pairs(
        self, first_ids: Ints, second_ids: Ints
    ) -> tuple[list[tuple[_Location, _Location]], Ints]:
        keys, pair_ids = np.unique(
            first_ids.astype(np.int64) << 32 | second_ids, return_inverse=True
        )
        locations = self._locations
        pairs = [(locations[key >> 32], locations[key & 0xFFFFFFFF]) for key in keys.tolist()]
        return pairs, pair_ids
