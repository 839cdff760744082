"""Formatting rows in batches, column by column, so that no Python code runs for each row."""

lazy from collections.abc import Callable, Iterable, Iterator, Sequence
lazy from typing import Any

from opstore.table import is_constant_column

BATCH_ROWS = 2048

type Cells = str | Sequence[str]
"""The text of each row of a batch, or one string that is the text of all of them."""


def iter_batches(row_count: int) -> Iterator[slice]:
    """Yield the bounds of each batch, so that the text of all rows is never in memory."""
    for start in range(0, row_count, BATCH_ROWS):
        yield slice(start, min(start + BATCH_ROWS, row_count))


def format_batch(
    values: Sequence[Any], format_column: Callable[[Sequence[Any]], Sequence[str]]
) -> Cells:
    """Return `format_column(values)`, as one string if all `values` are equal.

    In a large report, which is sorted by cost, that holds for most columns of most batches.
    """
    return format_column(values[:1])[0] if is_constant_column(values) else format_column(values)


def format_distinct(values: Sequence[Any], format_value: Callable[[Any], str]) -> list[str]:
    """Return the text of each value, with one call of `format_value` for each distinct one."""
    return list(map({value: format_value(value) for value in set(values)}.__getitem__, values))


def join_rows(columns: Iterable[Cells], row_count: int) -> str:
    """Return the cells of `row_count` rows, concatenated row by row with no separator."""
    template, varying_columns = [""], []
    for cells in columns:
        if isinstance(cells, str):
            template[-1] += cells
        else:
            varying_columns.append(cells)
            template += ["", ""]
    pieces = template * row_count
    for index, cells in enumerate(varying_columns):
        pieces[2 * index + 1 :: len(template)] = cells
    return "".join(pieces)
