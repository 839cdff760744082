"""A frame as compilers identify it in a profile."""

from typing import NamedTuple


class SourceFrame(NamedTuple):
    """A position in a function. `start_line` is the line of its declaration, or 0 if unknown."""

    linkage_name: str
    line: int
    start_line: int
    discriminator: int = 0
