"""Builds blocks from inputs with symbolized frames: pprof, stack text, and the API."""

import re
from collections.abc import Sequence

import numpy as np

from opstore.binary.demangle import demangle_printed_name
from opstore.convert.image_names import get_image_name
from opstore.errors import FormatError
from opstore.model.addresses import FileOffset
from opstore.model.context import NO_CONTEXT, Context
from opstore.model.image import Image
from opstore.model.metadata import Event, generate_id
from opstore.model.runtime_names import normalize_runtime_name
from opstore.profile.arrays import Ints
from opstore.profile.block import Block, SampleRows, Stacks, build_block
lazy from opstore.model.frame import Frame
lazy from opstore.profile.timeline import Timeline

_KERNEL_SPACE = 1 << 63
_BUILD_ID = re.compile(r"([0-9a-f]{2})+")


def create_mapped_image(path: str, build_id: str, default_key: str, mapped_at: int) -> Image:
    """Return the image of a pprof-style mapping. `default_key` identifies one with no `build_id`."""
    name, build_id = get_image_name(path), build_id.lower()
    image = Image(name, "records" if name.startswith("[") else "file", build_id or default_key)
    image = image._replace(build_id=build_id if _BUILD_ID.fullmatch(build_id) else "")
    return image.with_mapping(mapped_at=mapped_at)


class PresymbolizedLocations:
    """Assigns sequential location ids. An image's offsets index its records.

    Add no location after `build_block`: images with the same key must have the same records.
    """

    def __init__(self) -> None:
        self._images: dict[tuple[str, str], tuple[int, Image]] = {}
        self._records: dict[tuple[str, str], list[tuple[int, list[Frame]]]] = {}
        self._image_by_location: list[int] = []
        self._offset_by_location: list[int] = []

    def add_location(
        self, image: str, frames: Sequence[Frame], address: int = 0, build_id: str = ""
    ) -> int:
        """Add a location with `frames`, innermost first, and return its id. Names are made readable."""
        if (key := (image, build_id)) not in self._images:
            records = self._records.setdefault(key, [])
            new_image = Image(image, "records", generate_id(), build_id=build_id, records=records)
            self._images[key] = (len(self._images), new_image)
        self._image_by_location.append(self._images[key][0])
        self._offset_by_location.append(len(self._records[key]))
        demangled = [
            (normalize_runtime_name(demangle_printed_name(name)), file, line)
            for name, file, line in frames
        ]
        self._records[key].append((address, demangled))
        return len(self._image_by_location) - 1

    def add_offset(self, image: Image, offset: FileOffset) -> int:
        """Add a location to be symbolized from the binary of `image`, and return its id."""
        key = (image.name, f"{image.kind} {image.key}")
        self._image_by_location.append(self._images.setdefault(key, (len(self._images), image))[0])
        self._offset_by_location.append(offset)
        return len(self._image_by_location) - 1

    def add_mapped_location(
        self, image: Image, offset: int, address: int, frames: Sequence[Frame] | None
    ) -> int:
        """Add a location of a pprof-style mapping. `frames` is None if the mapping has no names."""
        if frames is None and image.kind == "file" and 0 <= offset < _KERNEL_SPACE:
            return self.add_offset(image, FileOffset(offset))
        # A session never reveals the kernel's load address.
        stored_address = address if address < _KERNEL_SPACE else 0
        return self.add_location(image.name, frames or [], stored_address, image.build_id)

    def build_block(
        self,
        events: list[Event],
        locations: Ints,
        depths: Ints,
        samples: Ints,
        period: Ints,
        event: Ints | None = None,
        contexts: list[Context] | None = None,
        context: Ints | None = None,
        timeline: Timeline | None = None,
        stack_ids: Ints | None = None,
    ) -> Block:
        """Return a block with one stack for each of `depths`, which must be positive.

        `locations` concatenates the stacks' location ids, leaf first. `samples`, `period`, `event`
        and `context` have one element per stack, or else per element of `stack_ids`, which indexes
        the stacks. Raise `FormatError` for a negative count.
        """
        if (min_value := min(samples.min(initial=0), period.min(initial=0))) < 0:
            raise FormatError(f"it has negative counts: a sample has the value {min_value}")
        zeros = np.zeros(len(samples), np.int32)
        if stack_ids is not None:
            is_used = np.bincount(stack_ids, minlength=len(depths)) > 0
            locations, depths = locations[np.repeat(is_used, depths)], depths[is_used]
            stack_ids = (is_used.cumsum(dtype=np.int32) - 1)[stack_ids]
        stacks = Stacks(
            np.array(self._image_by_location, np.int32)[locations],
            np.array(self._offset_by_location, np.int64)[locations],
            depths,
        )
        rows = SampleRows(
            event=zeros if event is None else event,
            node=zeros,
            context=zeros if context is None else context,
            is_truncated=zeros,
            samples=samples,
            period=period,
            timeline=timeline,
        )
        images = [image for _, image in self._images.values()]
        return build_block(events, images, contexts or [NO_CONTEXT], stacks, rows, stack_ids)
