"""gprof's gmon.out: a histogram of one binary's addresses, and the calls within that binary."""

import re
import struct
from collections import Counter
from collections.abc import Iterator

import numpy as np

from opstore.errors import OpstoreError
from opstore.export.events import get_single_count_event, require_samples
from opstore.model.image import Image
from opstore.model.metadata import DURATION_EVENTS, EventTotal
from opstore.profile.arrays import Addresses, Ints, sum_by_id
from opstore.profile.summaries import summarize_block
from opstore.query.addresses import get_location_addresses
from opstore.query.aggregate import query_rows
from opstore.query.scan import scan_blocks
from opstore.store.files import open_output_file
lazy from opstore.profile.block import Block
lazy from opstore.query.execution import QueryExecution
lazy from opstore.store.session import Session

_VERSION, _HISTOGRAM, _ARC = 1, 0, 1
_BIN_BYTES = 2
"""gprof's finest resolution."""
_BINS_PER_RECORD = 128
_MAX_TICK_COUNT = 10**6
_MAX_BIN_COUNT, _MAX_ARC_COUNT = 2**16 - 1, 2**32 - 1


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write the histogram and arcs to `path`. The selection must have one event and image."""
    event, (name, build) = get_single_count_event(execution, "gmon"), _get_single_image(execution)
    scale = _compute_histogram_scale(event)
    # Waits have any length, so their time is counted in ticks of the histogram's rate.
    column, tick = (
        ("period", 10**9 // scale[0]) if event.name in DURATION_EVENTS else ("samples", 1)
    )
    with open_output_file(path, force) as file:
        bins, samples, struct_codes = [], [], None
        arcs: Counter[tuple[int, int]] = Counter()
        for session, block in scan_blocks(execution, by_image=False):
            image_mask = np.array(
                [(image.name, image.build) == (name, build) for image in block.images]
            )
            if image_mask.any() and len(block.rows):
                struct_codes = struct_codes or _get_struct_codes(
                    execution, session, block.images[image_mask.argmax()]
                )
                rows = block.rows.filter_rows(
                    image_mask[block.location_image[block.get_leaf_locations()]]
                )
                bins.append(_compute_bins(block)[block.tree.location[rows.node]])
                samples.append(getattr(rows, column))
                arcs.update(_count_arcs(block, image_mask.tolist(), column))
        require_samples(sum(map(len, samples)))
        assert struct_codes
        byte_order, address_code = struct_codes
        file.write(struct.pack(f"{byte_order}4sI12x", b"gmon", _VERSION))
        for start, counts in _iter_histogram_records(
            np.concatenate(bins), np.concatenate(samples), tick
        ):
            span = start * _BIN_BYTES, (start + len(counts)) * _BIN_BYTES
            if span[1] >> 8 * struct.calcsize(byte_order + address_code):
                raise OpstoreError(f"{name} has samples at addresses that it cannot hold")
            header = struct.pack(
                f"{byte_order}B2{address_code}II15sc",
                _HISTOGRAM,
                *span,
                len(counts),
                *scale,
            )
            file.write(header + counts.astype(f"{byte_order}u2").tobytes())
        for arc_addresses, count in arcs.items():
            for remainder in range(-(-count // tick), 0, -_MAX_ARC_COUNT):
                file.write(
                    struct.pack(
                        f"{byte_order}B2{address_code}I",
                        _ARC,
                        *arc_addresses,
                        min(remainder, _MAX_ARC_COUNT),
                    )
                )


def _get_single_image(execution: QueryExecution) -> tuple[str, str]:
    rows = query_rows(execution, "images")
    require_samples(rows["image"])
    ranked = sorted(zip(rows["samples"], rows["image"], rows["build"], strict=True), reverse=True)
    names = list(dict.fromkeys(row[1] for row in ranked))
    if len(names) > 1:
        selectors = ", ".join(f"image:{name}" for name in names[:5])
        raise OpstoreError(f"a gmon file holds one binary. Choose it, as with {selectors}")
    if len(ranked) > 1:
        raise OpstoreError(f"a gmon file holds one build of {names[0]}. Select fewer sessions.")
    return ranked[0][1:]


def _get_struct_codes(execution: QueryExecution, session: Session, image: Image) -> tuple[str, str]:
    """Return the `struct` codes for the binary's byte order and address size."""
    if not image.segments:
        raise OpstoreError(f"gprof needs link-time addresses, and none are known for {image.name}")
    if binary := execution.get_debug_info(session, image).binary:
        return binary.order, "Q" if binary.bits == 64 else "I"
    arch = session.metadata.arch
    is_big_endian = re.fullmatch(r"s390x?|ppc(64)?|sparc(64)?", arch)
    return ">" if is_big_endian else "<", "I" if re.fullmatch(r"i.86|arm(v.*)?|ppc", arch) else "Q"


def _compute_bins(block: Block) -> Addresses:
    """Return each location's bin.

    gprof attributes a bin that two functions share to the second, so locations of the first move to
    the preceding bin.
    """
    addresses, table = get_location_addresses(block), block.symbols.columns
    starts, sizes = (
        np.array(column, np.uint64)[block.symbols.symbol_id_by_location]
        for column in (table.address, table.size)
    )
    bins: Addresses = addresses // _BIN_BYTES
    is_shared = (bins == (starts + sizes) // _BIN_BYTES) & (bins > starts // _BIN_BYTES)
    bins[is_shared] -= 1
    return bins


def _count_arcs(block: Block, image_mask: list[bool], column: str) -> Counter[tuple[int, int]]:
    edges, table = summarize_block(block, "edges"), block.symbols.columns
    starts = [
        address if image_mask[image_id] else 0
        for image_id, address in zip(table.image, table.address, strict=True)
    ]
    arcs: Counter[tuple[int, int]] = Counter()
    for caller, callee, samples in zip(
        *(edges[key].tolist() for key in ("caller", "symbol", column)), strict=True
    ):
        if starts[caller] and starts[callee]:
            arcs[starts[caller], starts[callee]] += samples
    return arcs


def _iter_histogram_records(
    bins: Addresses, samples: Ints, tick: int
) -> Iterator[tuple[int, Ints]]:
    """Yield the first bin and the counts of each range that has samples, in units of `tick`.

    gprof sums records of the same range, which lets a count exceed 16 bits.
    """
    ranges, range_ids = np.unique(bins // _BINS_PER_RECORD, return_inverse=True)
    cells = range_ids * _BINS_PER_RECORD + (bins % _BINS_PER_RECORD).astype(np.int64)
    table = sum_by_id(cells, samples, len(ranges) * _BINS_PER_RECORD).reshape(len(ranges), -1)
    for range_index, counts in zip(ranges.tolist(), (table + tick // 2) // tick, strict=True):
        for written_count in range(0, int(counts.max()), _MAX_BIN_COUNT):
            yield range_index * _BINS_PER_RECORD, np.clip(counts - written_count, 0, _MAX_BIN_COUNT)


def _compute_histogram_scale(event: EventTotal) -> tuple[int, bytes, bytes]:
    """Return how many samples make a unit, and that unit's name and letter."""
    if event.name in DURATION_EVENTS:
        rates = (10**exponent for exponent in range(9, 0, -1))
        tick_rate = next((r for r in rates if event.period * r <= _MAX_TICK_COUNT * 10**9), 1)
        return tick_rate, b"seconds", b"s"
    rate = event.samples * 1e9 / max(event.period, 1)
    # The rate must be an integer, so use seconds only if the rounding error is below 0.1%.
    if event.unit == "nanoseconds" and 1 <= rate < 2**31 and abs(round(rate) / rate - 1) < 1e-3:
        return round(rate), b"seconds", b"s"
    return 1, b"samples", b"1"
