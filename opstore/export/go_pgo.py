"""The pprof file that `go build -pgo` reads.

Go's compiler weighs the calls in the two innermost locations of each sample, and identifies a call
by its line's offset from the start of the function. So the file has only those two locations.
"""

import gzip
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from opstore.binary.elf import MALFORMED
from opstore.binary.go.lines import GoFrame, GoLineTable
from opstore.binary.go.table import GoTable, read_go_table
from opstore.errors import OpstoreError
from opstore.export.builds import iter_builds, warn_of_omitted_build
from opstore.profile.arrays import append_value, sum_by_key
from opstore.profile.block import Block
from opstore.profile.tree import ROOT
from opstore.proto import pprof
from opstore.query.addresses import get_location_addresses
from opstore.reports.annotate.disassembler import Instruction, can_disassemble, disassemble
from opstore.store.files import open_output_file
from opstore.table import escape_control_characters
lazy from opstore.query.execution import QueryExecution

_NO_CALLER = 0
_START_LINE_VERSION = 20

type _Edge = tuple[int, int]
"""The link addresses of a sampled instruction and of its caller."""
type _Stack = tuple[tuple[GoFrame, ...], ...]
"""Locations, and the frames of each, innermost first."""


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write the calls of every selected Go binary to `path`, summed over builds."""
    stacks: Counter[_Stack] = Counter()
    reasons = []
    for debug_info, weights in iter_builds(execution, "go-pgo", _sum_edge_periods):
        binary, reason = debug_info.binary, ""
        if not binary:
            reason = "its binary is missing"
        elif binary.is_go:
            try:
                if (table := read_go_table(binary)).version < _START_LINE_VERSION:
                    reason = "it was built before Go 1.20, and so has no start lines"
                else:
                    stacks.update(_symbolize_edges(table, _restore_callers(table, weights)))
            except MALFORMED as error:
                reason = str(error)
        if reason:
            warn_of_omitted_build(execution, debug_info.image, reason)
            reasons.append(f" {debug_info.image.name}: {reason}.")
    if not stacks:
        raise OpstoreError(f"go-pgo needs samples of a Go binary, and has none.{''.join(reasons)}")
    if all(len(stack) < 2 for stack in stacks):
        raise OpstoreError("go-pgo needs call stacks. Record with `opstore record -g`.")
    with open_output_file(path, force) as file:
        file.write(gzip.compress(_encode_profile(stacks), mtime=0))


def _sum_edge_periods(block: Block, image_id: int) -> Iterable[tuple[_Edge, int]]:
    """Sum by the two innermost frames in the image. As in Go's profiler, the kernel is skipped."""
    tree = block.tree
    # Each node's nearest frame in the image. The last element maps ROOT to itself.
    nearest = append_value(np.arange(len(tree)), ROOT)
    is_in_image = block.location_image[tree.location] == image_id
    for level in tree.list_levels():
        nearest[level] = np.where(is_in_image[level], nearest[level], nearest[tree.parent[level]])
    leaves = nearest[block.rows.node]
    periods, leaves = block.rows.period[leaves != ROOT], leaves[leaves != ROOT]
    if not len(leaves):
        return ()
    addresses = append_value(get_location_addresses(block)[tree.location], _NO_CALLER).view(
        np.int64
    )
    keys = {"leaf": addresses[leaves], "caller": addresses[nearest[tree.parent[leaves]]]}
    sums = sum_by_key(keys, {"period": periods.astype(np.int64)})
    edges = zip(sums["leaf"].tolist(), sums["caller"].tolist(), strict=True)
    return zip(edges, sums["period"].tolist(), strict=True)


def _restore_callers(table: GoTable, weights: dict[_Edge, float]) -> Iterator[tuple[_Edge, float]]:
    """Yield the edges with the callers that a walk of frame pointers skipped.

    A leaf that has no frame appears to be called by its caller's caller, and such small functions
    are the ones to inline. A direct call names the skipped function. For an indirect call, the
    candidates are the functions that were sampled beneath it. Their calls of the leaf share the weight.
    """
    bounds: list[int] = table.bounds.tolist()

    @cache
    def list_calls(row: int) -> list[Instruction]:
        if not (0 <= row < len(bounds) - 1 and can_disassemble(table.elf)):
            return []
        instructions = disassemble(table.elf, None, bounds[row], bounds[row + 1] - bounds[row])
        return [instruction for instruction in instructions if instruction.is_call]

    def find_row(address: int) -> int:
        return bisect_right(bounds, address) - 1

    def list_call_sites(row: int, callee_row: int | None) -> list[int]:
        """Return the function's direct calls of `callee_row`, or for None its indirect calls."""
        return [
            call.address
            for call in list_calls(row)
            if (call.target and find_row(call.target)) == callee_row
        ]

    @cache
    def find_call_sites(caller: int, leaf_row: int, has_frame: bool) -> list[int]:
        calls = list_calls(find_row(caller))
        if not (index := bisect_right(calls, caller, key=lambda call: call.address)):
            return []
        if (target := calls[index - 1].target) is None:
            rows = [] if has_frame else sorted(callee_rows[caller] - {leaf_row})
            return [address for row in rows for address in list_call_sites(row, leaf_row)]
        if (row := find_row(target)) == leaf_row:
            return []
        return list_call_sites(row, leaf_row) or list_call_sites(row, None)

    callee_rows: defaultdict[int, set[int]] = defaultdict(set)
    for leaf, caller in weights:
        callee_rows[caller].add(find_row(leaf))
    frame_sizes = GoLineTable(table).lookup_frame_sizes(
        np.array([leaf for leaf, _ in weights], np.uint64)
    )
    for ((leaf, caller), weight), frame_size in zip(
        weights.items(), frame_sizes.tolist(), strict=True
    ):
        call_sites = find_call_sites(caller, find_row(leaf), frame_size > 0) or [caller]
        for call_site in call_sites:
            yield (leaf, call_site), weight / len(call_sites)


def _symbolize_edges(table: GoTable, edges: Iterable[tuple[_Edge, float]]) -> dict[_Stack, float]:
    edges = list(edges)
    addresses = sorted({address for edge, _ in edges for address in edge})
    chains = GoLineTable(table).lookup_go_frames(np.array(addresses, np.uint64), inlined=True)
    # Go's profiler omits generated wrappers too, so that a call site has the method as its callee.
    location_by_address = {
        address: tuple(frame for frame in chain if not frame.file.endswith("<autogenerated>"))
        for address, chain in zip(addresses, chains, strict=True)
    }
    weights: dict[_Stack, float] = {}
    for edge, weight in edges:
        if stack := tuple(filter(None, map(location_by_address.get, edge))):
            weights[stack] = weights.get(stack, 0) + weight
    return weights


def _encode_profile(stacks: Counter[_Stack]) -> bytes:
    message, strings = pprof.Profile(), {"": 0}

    def intern_string(text: str) -> int:
        return strings.setdefault(escape_control_characters(text), len(strings))

    @cache
    def add_function(name: str, file: str, start_line: int) -> int:
        id = len(message.function) + 1
        message.function.add(
            id=id, name=intern_string(name), filename=intern_string(file), start_line=start_line
        )
        return id

    @cache
    def add_location(frames: tuple[GoFrame, ...]) -> int:
        location = message.location.add(id=len(message.location) + 1)
        for name, file, line, start_line in frames:
            location.line.add(function_id=add_function(name, file, start_line), line=line)
        return len(message.location)

    message.sample_type.add(type=intern_string("samples"), unit=intern_string("count"))
    # Rounding the running sum preserves the total of fractional weights.
    counts = np.diff(np.cumsum([0, *stacks.values()]).round().astype(np.int64))
    for stack, count in zip(stacks, counts.tolist(), strict=True):
        if count:
            message.sample.add(location_id=list(map(add_location, stack)), value=[count])
    message.string_table.extend(text.encode() for text in strings)
    return bytes(message.SerializeToString())
