"""The sampled symbols of a block."""

lazy from collections.abc import Sequence
lazy from typing import Any

from opstore.model.record import Record

type Numbers = Sequence[int]
type Texts = Sequence[str]
type Flags = Sequence[bool]


class SymbolColumns(Record):
    """One row for each symbol. An image's locations that have no symbol share one row."""

    image: Numbers
    address: Numbers
    size: Numbers
    name: Texts
    inlined: Flags = ()
    """Whether the function exists only inlined. Empty unless inlined frames were expanded."""

    def take_rows(self, indexes: Sequence[int]) -> SymbolColumns:
        """Return the rows at `indexes`, in that order."""
        columns: list[Any] = [
            [column[index] for index in indexes] if column else () for column in self
        ]
        return SymbolColumns(*columns)

    def concatenate_rows(self, other: SymbolColumns) -> SymbolColumns:
        """Return these rows followed by those of `other`. `inlined` stays empty if it is here."""
        columns: list[Any] = [[*ours, *theirs] for ours, theirs in zip(self, other, strict=True)]
        joined = SymbolColumns(*columns)
        return joined if self.inlined else joined._replace(inlined=())
