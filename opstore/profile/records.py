"""Uniting the presymbolized images of several blocks, so that equal frames are stored once."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opstore.model.frame import Frame
from opstore.model.image import Image
from opstore.profile.arrays import Ints
from opstore.profile.block import Block

type _Record = tuple[int, tuple[Frame, ...]]

_KEY_DIGITS = 16


def unite_record_images(blocks: Sequence[Block]) -> Sequence[Block]:
    """Return `blocks` with one image for all that have the same name, build and sources.

    Each input has a table of records and a key of its own. The offsets of the result are unsorted
    and may repeat, so it is only fit for merging.
    """
    groups: dict[object, dict[str, Image]] = {}
    for image in (image for block in blocks for image in block.images if image.kind == "records"):
        groups.setdefault((image.name, image.build_id, image.source), {})[image.key] = image
    replacements: dict[tuple[str, str], tuple[Image, Ints]] = {}
    for images in (group for group in groups.values() if len(group) > 1):
        tables = {key: _list_records(image) for key, image in images.items()}
        records = sorted(set[_Record]().union(*tables.values()))
        offset_by_record = {record: offset for offset, record in enumerate(records)}
        united_key = hashlib.sha256(repr(sorted(images)).encode()).hexdigest()[:_KEY_DIGITS]
        for key, image in images.items():
            offsets = np.array([offset_by_record[record] for record in tables[key]], np.int64)
            replacements[image.name, key] = image._replace(key=united_key, records=records), offsets
    return [_replace_images(block, replacements) for block in blocks] if replacements else blocks


def _list_records(image: Image) -> list[_Record]:
    """Stored records are lists, which cannot be hashed."""
    return [
        (address, tuple([(name, path, line) for name, path, line in frames]))
        for address, frames in image.records
    ]


def _replace_images(block: Block, replacements: dict[tuple[str, str], tuple[Image, Ints]]) -> Block:
    images, offsets = list(block.images), block.location_offset.astype(np.int64)
    for index, span in enumerate(block.get_image_spans()):
        if replacement := replacements.get((images[index].name, images[index].key)):
            images[index], offsets[span] = replacement[0], replacement[1][offsets[span]]
    return replace(block, images=images, location_offset=offsets)
