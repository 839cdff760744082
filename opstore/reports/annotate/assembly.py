"""Disassembly with counts in the margin, and with source between the instructions on request."""

from bisect import bisect_right
from collections import defaultdict
from typing import Any

import numpy as np

from opstore.binary.elf import MALFORMED
from opstore.binary.symbol_table import lookup_symbols
from opstore.model.frame import UNKNOWN
from opstore.model.image import INJECTED, Image
from opstore.query.aggregate import Aggregator, query_rows
from opstore.query.debuginfo import ImageDebugInfo
from opstore.reports.annotate.disassembler import Instruction, can_disassemble, disassemble
from opstore.reports.annotate.listing import AnnotationTargets, Line, Listing
from opstore.reports.annotate.project_lines import find_project_frame
from opstore.reports.annotate.source_text import SourceTextLoader
from opstore.table import Table
lazy from opstore.store.session import Session

MAX_FUNCTION_BYTES = 1 << 22
# A longer backward jump is more often a return from cold code than a loop.
_MAX_LOOP_INSTRUCTIONS = 400


def build_assembly_listings(
    targets: AnnotationTargets, source_loader: SourceTextLoader | None, intel: bool = False
) -> list[Listing]:
    """Return a listing for each target, with source lines if `source_loader` is given."""
    groups: dict[tuple[int, str, str, str, int], list[dict[str, Any]]] = defaultdict(list)
    address_rows, images = _query_address_rows(targets)
    for row in address_rows:
        rank = targets.rank[row["image"], row["symbol"]]
        groups[rank, row["image"], row["build"], row["symbol"], row["symbol_address"]].append(row)
    listings = []
    for (_, name, build, symbol, start), rows in sorted(groups.items()):
        session, image = images[name, build]
        function = rows[0].get("function", (build, start))
        listing = Listing(symbol, name, build=function[0], address=function[1])
        debug_info = targets.execution.get_debug_info(session, image)
        try:
            decoded, labels = _decode_function(debug_info, symbol, start, intel)
        except MALFORMED as error:
            listing.warnings.append(f"cannot read {name}: {error}")
        else:
            listing.lines = _build_instruction_lines(debug_info, decoded, labels)
        if not listing.lines:
            listing.warnings.append(
                f"only addresses are shown: {_explain_missing_code(debug_info, symbol)}"
            )
            addresses = sorted({row["address"] for row in rows})
            listing.lines = [Line("instruction", address=address) for address in addresses]
        starts = [line.address for line in listing.lines]
        for row in rows:
            listing.lines[max(bisect_right(starts, row["address"]) - 1, 0)].self_costs.add_row(row)
        if source_loader:
            _interleave_source(listing, debug_info, session, source_loader)
        listings.append(listing)
    _qualify_listings(listings)
    return listings


def _qualify_listings(listings: list[Listing]) -> None:
    """Give the build or the address to each listing that shares its symbol and image."""
    functions: dict[tuple[str, str], set[tuple[str, int]]] = defaultdict(set)
    for listing in listings:
        functions[listing.image, listing.symbol].add((listing.build, listing.address))
    for listing in listings:
        builds = [build for build, _ in functions[listing.image, listing.symbol]]
        parts = [f"build {listing.build[:8]}"] * (len(set(builds)) > 1)
        parts += [f"at {listing.address:#x}"] * (builds.count(listing.build) > 1)
        listing.qualifier = " ".join(parts)


def _query_address_rows(
    targets: AnnotationTargets,
) -> tuple[list[dict[str, Any]], dict[tuple[str, str], tuple[Session, Image]]]:
    """Return the targets' rows by address, and the image of each row's `image` and `build`."""
    arguments = targets.execution, "addresses", targets.by, targets.symbols
    if all(image != INJECTED for image, _ in targets.rank):
        return list(filter(targets.includes_row, Table(query_rows(*arguments)))), targets.images
    # Injected files share a name and a build, but each has other code: one compilation of a function.
    aggregator = Aggregator(*arguments, inline=False)
    rows = list(filter(targets.includes_row, Table(aggregator.read_rows(with_offsets=True))))
    for row in rows:
        if row["image"] == INJECTED:
            _, image = aggregator.sources[row["symbol_source"]]
            row["function"] = row["build"], row["symbol_address"]
            row["build"], row["symbol_address"] = image.key, image.segments[0][2]
    return rows, aggregator.sources | targets.images


def _explain_missing_code(debug_info: ImageDebugInfo, symbol: str) -> str:
    if debug_info.image.kind == "kernel" and not debug_info.binary:
        return "install the kernel's debug package, which has its vmlinux"
    if not debug_info.binary:
        return f"there is no copy of {debug_info.image.name}; see `opstore info`"
    if symbol == UNKNOWN or can_disassemble(debug_info.binary):
        return "their function's bounds are not known"
    return f"{debug_info.binary.machine} cannot be disassembled"


def _decode_function(
    debug_info: ImageDebugInfo, symbol: str, start: int, intel: bool
) -> tuple[list[Instruction], dict[int, str]]:
    """Return the instructions of the function at `start`, and a label for each branch target."""
    if symbol == UNKNOWN or not debug_info.binary or not can_disassemble(debug_info.binary):
        return [], {}
    link_address = start + debug_info.link_bias
    (symbol_address, size, _), *_ = lookup_symbols(
        debug_info.symbols.iter_tables(), np.array([link_address], np.uint64)
    )[0]
    size = min(size, MAX_FUNCTION_BYTES) if symbol_address == link_address else 0
    decoded = disassemble(debug_info.binary, debug_info.debug, link_address, size, intel)
    branch_targets = sorted(
        {instruction.target for instruction in decoded if instruction.target is not None}
    )
    symbols, ids = lookup_symbols(
        debug_info.symbols.iter_tables(), np.array(branch_targets, np.uint64)
    )
    labels = {
        target: f" <{name}{f'+{target - address:#x}' if target != address else ''}>"
        for target, (address, _, name) in zip(
            branch_targets, (symbols[index] for index in ids), strict=True
        )
        if name != UNKNOWN
    }
    return decoded, labels


def _build_instruction_lines(
    debug_info: ImageDebugInfo, decoded: list[Instruction], labels: dict[int, str]
) -> list[Line]:
    lines = [
        Line(
            "instruction",
            instruction.text + labels.get(instruction.target or -1, ""),
            address=instruction.address - debug_info.link_bias,
        )
        for instruction in decoded
    ]
    _mark_loops(lines, _find_loops(decoded))
    return lines


def _find_loops(decoded: list[Instruction]) -> list[tuple[int, int]]:
    """Return the target index and the index of each backward jump reachable from its target."""
    index_by_address = {instruction.address: index for index, instruction in enumerate(decoded)}
    jumps = {
        index: index_by_address[instruction.target]
        for index, instruction in enumerate(decoded)
        if instruction.target in index_by_address and not instruction.is_call
    }
    backward = [
        (first, last)
        for last, first in jumps.items()
        if 0 <= last - first <= _MAX_LOOP_INSTRUCTIONS
    ]
    # For each instruction, the backward jumps that it can lead to, one bit for each.
    reached = [0] * (len(decoded) + 1)
    for bit, (_, last) in enumerate(backward):
        reached[last] = 1 << bit
    previous = None
    while backward and reached != previous:
        previous = reached.copy()
        for index in reversed(range(len(decoded))):
            bits = reached[index] | reached[jumps.get(index, -1)]
            bits |= reached[index + 1] if decoded[index].falls_through else 0
            reached[index] = -1 if decoded[index].is_computed_jump else bits
    return [loop for bit, loop in enumerate(backward) if reached[loop[0]] >> bit & 1]


def _mark_loops(lines: list[Line], loops: list[tuple[int, int]]) -> None:
    for first, last in loops:
        for line in lines[first:last]:
            line.loop = "│"
    for first, last in loops:
        lines[first].loop, lines[last].loop = "┌", "└"


def _interleave_source(
    listing: Listing, debug_info: ImageDebugInfo, session: Session, source_loader: SourceTextLoader
) -> None:
    addresses = np.array([line.address for line in listing.lines], np.uint64)
    lines: list[Line] = []
    previous: list[tuple[str, str, int]] = []
    for line, frames in zip(
        listing.lines, debug_info.lookup_address_frames(addresses, inlined=True), strict=True
    ):
        _, line.file, line.number = frames[0]
        line.frames = frames
        if project_index := find_project_frame(frames, source_loader.is_project_file):
            line.comment = f"{'/'.join(line.file.split('/')[-2:]) or '(no file)'}:{line.number}"
            frames = frames[project_index:]
        function, path, number = frames[0]
        # Code with no line needs its own heading too, or it would seem part of the line above.
        if (path or previous) and frames != previous:
            if not previous or (previous[0][:2], previous[1:]) != (frames[0][:2], frames[1:]):
                calls = "".join(
                    f", inlined at {call_path.rpartition('/')[2]}:{call_line}"
                    for _, call_path, call_line in frames[1:]
                )
                title = f"{path or '(no file)'}{f': {function}' if function else ''}{calls}"
                lines.append(Line("heading", title))
            text = source_loader.load_text(session, debug_info.image, path)
            source = text.get_line(number) if number else "(no line)"
            lines.append(Line("source", source, path, number))
            listing.add_source_warning(path, text)
            previous = frames
        lines.append(line)
    listing.lines = lines
