"""LLVM's text sample profile, for `clang -fprofile-sample-use`.

LLVM expects execution counts, but samples measure time. All instructions of a basic block run
equally often, so the block's samples per instruction estimate its count. A source line gets the
highest count of its instructions in each build, and builds are summed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from opstore.binary.source_frame import SourceFrame
from opstore.errors import OpstoreError
from opstore.export.builds import iter_builds, warn_of_omitted_build
from opstore.profile.arrays import sum_by_id
from opstore.profile.block import Block
from opstore.query.addresses import get_location_addresses
from opstore.reports.annotate.disassembler import Instruction, can_disassemble, disassemble
from opstore.store.files import open_output_file
from opstore.table import escape_control_characters
lazy from opstore.query.debuginfo import ImageDebugInfo
lazy from opstore.query.execution import QueryExecution

# Counts are integers, and one sample in a long basic block must not round to zero.
_COUNT_SCALE = 1000

type _SampledAddress = tuple[int, int, int]
"""The start and size of a symbol, and a link address in it."""
type _Position = tuple[int, int]
"""A line's offset from the start of its function, and its base discriminator."""


@dataclass(eq=False)
class _Function:
    """The counts of a function, or of one inlined call of it."""

    total_count: int = 0
    entry_count: int = 0
    line_counts: Counter[_Position] = field(default_factory=Counter)
    call_counts: defaultdict[_Position, Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    inlined_calls: defaultdict[tuple[_Position, str], _Function] = field(
        default_factory=lambda: defaultdict(_Function)
    )


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write the sampled functions of every selected binary that has DWARF to `path`."""
    functions: defaultdict[str, _Function] = defaultdict(_Function)
    reasons = []
    for debug_info, weights in iter_builds(execution, "llvm-sample", _sum_address_periods):
        if reason := _add_build(functions, debug_info, weights):
            warn_of_omitted_build(execution, debug_info.image, reason)
            reasons.append(f" {debug_info.image.name}: {reason}.")
    if not functions:
        raise OpstoreError(
            "llvm-sample needs samples of a binary that was built with "
            f"`-g -fdebug-info-for-profiling`, and has none.{''.join(reasons)}"
        )
    with open_output_file(path, force) as file:
        for name, function in sorted(
            functions.items(), key=lambda item: (-item[1].total_count, item[0])
        ):
            header = f"{name}:{function.total_count}:{function.entry_count}"
            lines = map(escape_control_characters, (header, *_format_body(function, " ")))
            file.write("".join(f"{line}\n" for line in lines).encode())


def _sum_address_periods(block: Block, image_id: int) -> Iterable[tuple[_SampledAddress, int]]:
    periods = sum_by_id(block.get_leaf_locations(), block.rows.period, len(block.location_offset))
    (locations,) = ((block.location_image == image_id) & (periods > 0)).nonzero()
    table = block.symbols.columns
    return [
        ((table.address[symbol], table.size[symbol], address), period)
        for symbol, address, period in zip(
            block.symbols.symbol_id_by_location[locations].tolist(),
            get_location_addresses(block)[locations].tolist(),
            periods[locations].tolist(),
            strict=True,
        )
    ]


def _add_build(
    functions: defaultdict[str, _Function],
    debug_info: ImageDebugInfo,
    weights: dict[_SampledAddress, float],
) -> str:
    """Add one build's counts to `functions`. Return the reason if it has none, or else ""."""
    if not (binary := debug_info.binary):
        return "its binary is missing"
    if binary.is_go or not can_disassemble(binary):
        return "it is a Go binary" if binary.is_go else f"{binary.machine} cannot be disassembled"
    weights_by_symbol: defaultdict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    sampled_chains = debug_info.lookup_source_frames(
        np.array([key[2] for key in weights], np.uint64)
    )
    for ((start, size, address), weight), chain in zip(
        weights.items(), sampled_chains, strict=True
    ):
        if size and _is_identified(chain):
            weights_by_symbol[start, size][address] = weight
    if not weights_by_symbol:
        return "it has no DWARF with the start lines of the sampled functions"
    counted: list[tuple[Instruction, int]] = []
    for (start, size), symbol_weights in weights_by_symbol.items():
        if instructions := disassemble(binary, debug_info.debug, start, size):
            counted += zip(
                instructions, _estimate_counts(instructions, symbol_weights), strict=True
            )
    targets = {each.target for each, count in counted if each.is_call and each.target and count}
    addresses = sorted(targets.union(each.address for each, _ in counted))
    chains = debug_info.lookup_source_frames(np.array(addresses, np.uint64))
    chain_by_address = {
        address: chain
        for address, chain in zip(addresses, chains, strict=True)
        if _is_identified(chain)
    }
    _add_instructions(
        functions, counted, chain_by_address, {start for start, _ in weights_by_symbol}
    )
    return ""


def _is_identified(chain: list[SourceFrame]) -> bool:
    return bool(chain) and all(frame.linkage_name and frame.start_line for frame in chain)


def _estimate_counts(instructions: list[Instruction], weights: dict[int, float]) -> list[int]:
    """Return the relative execution count of each instruction of one function."""
    addresses = np.array([each.address for each in instructions], np.uint64)
    targets = {each.target for each in instructions if not each.is_call}
    is_leader = np.array([each.address in targets for each in instructions])
    is_leader[1:] |= np.array(
        [
            not each.falls_through or (each.target is not None and not each.is_call)
            for each in instructions[:-1]
        ],
        bool,
    )
    block_ids = np.cumsum(is_leader)
    indexes = np.searchsorted(addresses, np.array(list(weights), np.uint64), "right") - 1
    sizes = np.bincount(block_ids)
    samples = np.bincount(block_ids[indexes], list(weights.values()), len(sizes))
    counts = np.ceil(_COUNT_SCALE * samples[block_ids] / sizes[block_ids])
    return list(map(int, counts.tolist()))


def _add_instructions(
    functions: defaultdict[str, _Function],
    counted: list[tuple[Instruction, int]],
    chain_by_address: dict[int, list[SourceFrame]],
    entry_addresses: set[int],
) -> None:
    max_counts: Counter[tuple[_Function, _Position]] = Counter()
    for instruction, count in counted:
        if not (chain := chain_by_address.get(instruction.address)):
            continue
        function = functions[chain[-1].linkage_name]
        function.entry_count += count * (instruction.address in entry_addresses)
        function.total_count += count
        for caller, callee in zip(chain[:0:-1], chain[-2::-1], strict=False):
            function = function.inlined_calls[_get_position(caller), callee.linkage_name]
            function.total_count += count
        if chain[0].line:  # Line 0 marks code that the compiler merged from several lines.
            position = _get_position(chain[0])
            line_count = count * _decode_discriminator(chain[0].discriminator)[1]
            max_counts[function, position] = max(max_counts[function, position], line_count)
            if (
                count
                and instruction.is_call
                and (target := chain_by_address.get(instruction.target or 0))
            ):
                function.call_counts[position][target[-1].linkage_name] += count
    for (function, position), count in max_counts.items():
        function.line_counts[position] += count


def _get_position(frame: SourceFrame) -> _Position:
    # LLVM keeps 16 bits of the offset, which is negative for a line of an included file.
    return (frame.line - frame.start_line) & 0xFFFF, _decode_discriminator(frame.discriminator)[0]


def _decode_discriminator(bits: int) -> tuple[int, int]:
    """Return the base discriminator, and how many iterations an unrolled or vectorized copy runs.

    LLVM packs each into 1 bit if it is zero, 7 bits if it is below 32, and 14 bits otherwise.
    """
    values = []
    for _ in range(2):
        if bits & 1:
            value, width = 0, 1
        elif bits & 0x40:
            value, width = (bits >> 2 & 0xFE0) | (bits >> 1 & 0x1F), 14
        else:
            value, width = bits >> 1 & 0x1F, 7
        values.append(value)
        bits >>= width
    return values[0], values[1] or 1


def _format_body(function: _Function, indent: str) -> Iterator[str]:
    for position, count in sorted(function.line_counts.items()):
        calls = "".join(
            f" {name}:{calls}" for name, calls in function.call_counts[position].most_common()
        )
        yield f"{indent}{_format_position(position)}: {count}{calls}"
    for position, name in sorted(function.inlined_calls):
        callee = function.inlined_calls[position, name]
        yield f"{indent}{_format_position(position)}: {name}:{callee.total_count}"
        yield from _format_body(callee, f"{indent} ")


def _format_position(position: _Position) -> str:
    offset, discriminator = position
    return f"{offset}.{discriminator}" if discriminator else str(offset)
