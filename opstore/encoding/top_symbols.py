"""The costliest symbols of a segment that has very many, stored with their names."""

lazy from heapq import nsmallest

lazy import numpy as np

from opstore.encoding.columns import Part, encode_part
from opstore.encoding.schema import COUNT, check_lengths, check_value_range, validate_json
lazy from opstore.profile.block import MAX_COUNT, Block
lazy from opstore.profile.summaries import Summary
lazy from opstore.table import Columns

TOP_SYMBOL_COUNT = 1000
MIN_SYMBOL_COUNT = 20_000
"""Below this, reading all symbols takes little longer than Python's start-up."""
_NUMBER_COLUMNS = ("event", "image", "address", "samples", "period")

type Remainder = tuple[int, int, int]
"""The number of rows that are left out, and their samples and period."""


def encode_top_symbols(block: Block, summary: Summary) -> bytes:
    """Return each event's first rows of `summary`, in the order in which reports rank them."""
    symbols, remainders, chosen_rows = block.symbols.columns, [], []
    image_keys = [(image.name, image.build) for image in block.images]
    rank_by_key = {key: rank for rank, key in enumerate(sorted(image_keys))}
    image_ranks = np.array([rank_by_key[key] for key in image_keys])
    image, address = np.array(symbols.image), np.array(symbols.address, np.uint64)
    for event in range(len(block.events)):
        rows = np.flatnonzero(summary["event"] == event)
        top_rows = rows
        if len(rows) > TOP_SYMBOL_COUNT:
            ids = summary["symbol"][rows]
            keys = np.stack(
                [address[ids], image_ranks[image[ids]], MAX_COUNT - summary["period"][rows]],
                dtype=np.uint64,
                casting="unsafe",
            )
            order = np.lexsort(keys)
            # Only rows that are equal to the last one in those keys need their names compared.
            is_tied = (keys == keys[:, order[TOP_SYMBOL_COUNT - 1], None]).all(axis=0)
            leading = order[:TOP_SYMBOL_COUNT][~is_tied[order[:TOP_SYMBOL_COUNT]]]
            tied_names = [symbols.name[index] for index in ids[is_tied].tolist()]
            first_tied = nsmallest(
                TOP_SYMBOL_COUNT - len(leading), range(len(tied_names)), key=tied_names.__getitem__
            )
            top_rows = np.concatenate([rows[leading], rows[is_tied][first_tied]])
        chosen_rows.append(top_rows)
        counts = (summary[name] for name in ("samples", "period"))
        sums = [int(column[rows].sum() - column[top_rows].sum()) for column in counts]
        remainders.append([len(rows) - len(top_rows), *sums])
    top = {name: column[np.concatenate(chosen_rows)] for name, column in summary.items()}
    ids = top.pop("symbol")
    return encode_part(
        top | {"image": image[ids], "address": address[ids]},
        {"name": [symbols.name[index] for index in ids.tolist()]},
        {"remainders": remainders},
    )


def decode_top_symbols(
    part: Part, event_count: int, image_count: int
) -> tuple[Columns, list[Remainder]]:
    """Return the stored rows, and each event's remainder. Raises `FormatError`."""
    rows: Columns = {name: part.decode_numbers(name).tolist() for name in _NUMBER_COLUMNS}
    rows["name"] = part.decode_texts("name")
    check_lengths(rows)
    for name, limit in (("event", event_count), ("image", image_count)):
        check_value_range(name, 0, max(rows[name], default=-1), limit, f"{name}s")
    schema = ((COUNT,) * 3,) * event_count
    return rows, validate_json(part.decode_json("remainders"), schema, "remainders")
