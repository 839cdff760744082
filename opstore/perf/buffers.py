"""Buffers for raw records, and positional reads into them."""

import os
from collections.abc import Callable
from typing import IO

import numpy as np

type ReadInto = Callable[[memoryview], int]
"""Fills a buffer, short only at the end, and returns how many bytes it read."""
type ReadAt = Callable[[int, int], memoryview]
"""Takes a byte offset and a size, and returns the data."""


def allocate_buffer(size: int) -> memoryview:
    """Return `size` uninitialized bytes. numpy requests huge pages, which fault in faster."""
    return np.empty(size, np.uint8).data


def read_at(file: IO[bytes], start: int, size: int) -> memoryview:
    """Return up to `size` bytes at offset `start`, without moving the file position."""
    buffer = allocate_buffer(size)
    return buffer[: os.preadv(file.fileno(), [buffer], start)]
