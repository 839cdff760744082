"""From file offsets to link-time addresses, in bulk. The scalar form is `Image.get_link_address`."""

from collections.abc import Sequence

import numpy as np

from opstore.binary.address_arrays import FileOffsets, LinkAddresses
from opstore.model.image import LoadSegment
from opstore.profile.arrays import Ints

_UNMAPPED_ADDRESS = 2**64 - 1


def map_through_segments(
    segments: Sequence[LoadSegment], offsets: FileOffsets, outside: Ints | int = _UNMAPPED_ADDRESS
) -> LinkAddresses:
    """Map each offset through the first segment that contains it, or to `outside` if none does."""
    addresses = np.empty(len(offsets), np.uint64)
    addresses[:] = outside
    unsigned_offsets = offsets.astype(np.uint64)
    for start, size, address in reversed(segments):
        in_segment = (offsets >= start) & (offsets < start + size)
        np.add(unsigned_offsets, (address - start) % 2**64, out=addresses, where=in_segment)
    return addresses
