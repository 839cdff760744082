"""Compression of the page's large columns. `page/unpack.js` is the inverse."""

import json
import zlib
from base64 import b64encode
from typing import Any

import numpy as np

from opstore.profile.arrays import Ints

type PackedColumn = dict[str, Any]

# Deflate is the only format that every browser can decompress. Higher levels gain about 3%.
_COMPRESSION_LEVEL = 3
_GCD_PREFIX_LENGTH = 1024


def _compress_bytes(data: bytes) -> str:
    return b64encode(zlib.compress(data, _COMPRESSION_LEVEL)).decode()


def pack_integers(column: Ints) -> PackedColumn:
    """Return non-negative integers, divided by their common factor, as compressed byte planes."""
    factor = int(np.gcd.reduce(column[:_GCD_PREFIX_LENGTH]))
    if factor != 1:
        factor = int(np.gcd.reduce(column)) or 1
    maximum = int(column.max(initial=0))
    byte_count = max(((maximum // factor).bit_length() + 7) // 8, 1)
    multiples = column // factor if factor > 1 else column
    planes = [(multiples >> 8 * index).astype(np.uint8).tobytes() for index in range(byte_count)]
    return {
        "length": len(column),
        "factor": factor,
        "maximum": maximum,
        "deflated": _compress_bytes(b"".join(planes)),
    }


def pack_strings(column: list[str]) -> PackedColumn:
    """Return strings as compressed JSON."""
    return {"deflated": _compress_bytes(json.dumps(column, separators=(",", ":")).encode())}


def count_packed_bytes(*tables: dict[str, PackedColumn]) -> int:
    """Return the size that the columns of `tables` have in the page."""
    return sum(len(column["deflated"]) for table in tables for column in table.values())
