"""A segment of a live session."""

from struct import Struct
lazy from collections.abc import Callable, Sequence
lazy from typing import Any

from opstore.encoding.segment import SUMMARY_KEYS, Segment
from opstore.errors import CorruptDataError
from opstore.model.metadata import ImageTotals
from opstore.store.session import Session
from opstore.table import Columns, concatenate_rows


class LiveSegment(Segment):
    """A segment whose address summary is read from ranges of the B-tree."""

    def __init__(
        self,
        session: Session,
        entry: dict[str, Any],
        read_part: Callable[[str], bytes],
        scan_prefix: Callable[[bytes], list[tuple[bytes, bytes]]],
    ) -> None:
        self._session = session
        self._id = entry["id"]
        self._scan_prefix = scan_prefix
        super().__init__(session.path, entry["parts"], read_part)

    def read_summary(self, kind: str, images: Sequence[bool]) -> Columns | None:
        if kind != "addresses":
            return super().read_summary(kind, images)
        self.load_records()
        by_image = super().read_summary("images", images)
        if by_image is None:
            raise CorruptDataError(self.path, "part `images` is missing")
        event_ids, image_ids = assign_key_ids(self._session.read_totals())
        expected: dict[bytes, int] = {}
        selected_images = {
            (image.name, image.build)
            for image, is_selected in zip(self.images, images, strict=True)
            if is_selected
        }
        rows = zip(by_image["event"], by_image["image"], by_image["samples"], strict=True)
        for event, index, samples in rows:
            image = (self.images[index].name, self.images[index].build)
            if image in selected_images:
                event_name = self.events[event].name
                if event_name not in event_ids or image not in image_ids:
                    raise CorruptDataError(
                        self.path, f"its totals have no row for {event_name!r} in {image[0]!r}"
                    )
                ids = event_ids[event_name], image_ids[image]
                prefix = COUNTS_PREFIX.pack(b"c", *ids)
                expected[prefix] = expected.get(prefix, 0) + samples

        address_ranges: list[Columns] = [
            dict.fromkeys((*SUMMARY_KEYS[kind], "samples", "period"), ())
        ]
        for prefix, samples in expected.items():
            for key, value in self._scan_prefix(prefix):
                if int.from_bytes(key[-4:], "big") == self._id:
                    address_ranges.append(self.decode_summary(value, kind))
                    samples -= sum(address_ranges[-1]["samples"])
            if samples:
                raise CorruptDataError(self.path, "its counts do not add up to its totals")
        return concatenate_rows(address_ranges)


COUNTS_PREFIX = Struct(">cHI")


def assign_key_ids(totals: ImageTotals) -> tuple[dict[str, int], dict[tuple[str, str], int]]:
    """Number events and images by their first row in the totals, which only grow at the end."""
    events = dict.fromkeys(totals.event)
    images = dict.fromkeys(zip(totals.image, totals.build, strict=True))
    return {event: index for index, event in enumerate(events)}, {
        image: index for index, image in enumerate(images)
    }
