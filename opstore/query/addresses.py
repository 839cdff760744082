"""Link-time addresses of all locations of a block."""

import numpy as np

from opstore.binary.segments import map_through_segments
from opstore.profile.arrays import Addresses
from opstore.profile.block import Block


def get_location_addresses(block: Block) -> Addresses:
    """Return the address that the reports print for each location."""
    addresses = block.location_offset.astype(np.uint64)
    for image, span in zip(block.images, block.get_image_spans(), strict=True):
        offsets = block.location_offset[span]
        if image.records:
            addresses[span] = [image.get_link_address(offset) for offset in offsets.tolist()]
        elif image.segments:
            addresses[span] = map_through_segments(image.segments, offsets, outside=offsets)
    return addresses
