"""Source and assembly listings of the hottest functions, limited in size."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from opstore.model.frame import UNKNOWN
from opstore.query.execution import QueryExecution
from opstore.reports.annotate.assembly import build_assembly_listings
from opstore.reports.annotate.listing import AnnotationTargets, Costs, Line, Listing, compute_share
from opstore.reports.annotate.missing_sources import prune_missing_sources
from opstore.reports.annotate.source import build_source_listing
from opstore.reports.annotate.source_text import SourceText, SourceTextLoader
from opstore.reports.flat import SymbolFilter, query_summary_rows
from opstore.reports.lines import query_source_rows
from opstore.reports.ranking import RowLimit
from opstore.table import Table, escape_control_characters
from opstore.web.listing_excerpts import extract_inlined_code, prune_listing
lazy from opstore.model.image import HIDDEN, Image
lazy from opstore.store.session import Session

_MAX_SYMBOLS = 16
_MAX_CONTAINERS = 4
"""How many of the functions into which one was inlined are disassembled."""
_MAX_FUNCTION_BYTES = 1 << 17

type Row = dict[str, Any]


class _Function(NamedTuple):
    """One function of one build. With --inline, `address` is 0 unless its name is ambiguous."""

    symbol: str
    image: str
    build: str
    address: int

    @classmethod
    def from_row(cls, row: Row) -> _Function:
        return cls(row["symbol"], row["image"], row["build"], row["symbol_address"])


class _EmptySourceLoader(SourceTextLoader):
    """Leaves instructions their files and line numbers, but no text."""

    def load_text(self, session: Session, image: Image, path: str) -> SourceText:
        return SourceText((), "")


def build_code_listings(
    execution: QueryExecution,
    source_loader: SourceTextLoader | None,
    get_symbol_id: Callable[[str, str, str, int], int],
) -> tuple[list[dict[str, Any]], set[str]]:
    """Return an entry for each function, hottest first, and the files whose text is in them.

    `get_symbol_id` returns the page's id for a name, an image, a build and an address.
    """
    self_costs = _sum_by_function(
        row for row in Table(query_summary_rows(execution, "symbols")) if row["image"] != HIDDEN
    )
    if not (functions := _select_hottest_functions(self_costs)):
        return [], set()
    targets = AnnotationTargets(execution, SymbolFilter(), RowLimit(1))
    rows_by_function = _query_function_rows(targets, functions, self_costs)
    containers = {
        function: _rank_containers(rows, targets.totals)
        for function, rows in rows_by_function.items()
    }
    assembly = _disassemble_functions(
        targets,
        {container for each in containers.values() for container in each[:_MAX_CONTAINERS]},
        source_loader,
    )
    entries, files = [], set[str]()
    events = list(execution.profile.sum_event_totals())
    for function, rows in rows_by_function.items():
        sources = (
            [prune_missing_sources(build_source_listing(targets, source_loader, rows))]
            if source_loader and rows
            else []
        )
        instructions = [
            listing
            if listing.symbol == function.symbol
            else extract_inlined_code(listing, function.symbol)
            for container in containers[function][:_MAX_CONTAINERS]
            for listing in assembly[container]
        ]
        listings = {
            kind: [prune_listing(listing, targets.totals) for listing in unpruned]
            for kind, unpruned in (("source", sources), ("assembly", instructions))
        }
        lines = [line for each in listings.values() for listing in each for line in listing.lines]
        files |= {
            line.file for line in lines if line.kind == "source" and line.number and line.text
        }
        file_ids: dict[str, int] = {}
        entries.append(
            {
                "id": get_symbol_id(*function),
                "cost": _sum_costs_by_event(self_costs[function], events),
                "qualifier": escape_control_characters(
                    _format_qualifier(function, rows, self_costs)
                ),
                "omittedContainers": len(containers[function][_MAX_CONTAINERS:]),
                **{
                    kind: [_encode_listing(listing, events, file_ids) for listing in each]
                    for kind, each in listings.items()
                },
            }
        )
    return entries, files


def _sum_by_function(rows: Iterable[Row]) -> dict[_Function, Costs]:
    costs: dict[_Function, Costs] = defaultdict(Costs)
    for row in rows:
        costs[_Function.from_row(row)].add_row(row)
    return costs


def _select_hottest_functions(self_costs: dict[_Function, Costs]) -> list[_Function]:
    """Return the named functions with the most self cost in each event."""
    named = {key: costs for key, costs in self_costs.items() if key.symbol != UNKNOWN}
    columns = sorted({column for costs in named.values() for column in costs})
    functions = []
    for column in columns:
        ranked = sorted((-costs[column][1], key) for key, costs in named.items() if column in costs)
        functions += [key for _, key in ranked[: max(_MAX_SYMBOLS // len(columns), 4)]]
    return list(dict.fromkeys(functions))


def _query_function_rows(
    targets: AnnotationTargets, functions: list[_Function], all_functions: Collection[_Function]
) -> dict[_Function, list[Row]]:
    """Return the source rows of each function. Their `frames` end at that function."""
    inline = targets.execution.profile.stack_filter.inline
    names = None if inline else {function.symbol for function in functions}
    rows: dict[_Function, list[Row]] = {function: [] for function in functions}
    for row in Table(query_source_rows(targets.execution, targets.by, names)):
        outer = _Function.from_row(row)
        depths = {}
        if inline:
            outer = outer if outer in all_functions else outer._replace(address=0)
            for depth, (name, _, _) in enumerate(row["frames"][:-1], 1):
                depths[outer._replace(symbol=name, address=0)] = depth
        depths[outer] = len(row["frames"])
        for function in depths.keys() & rows.keys():
            rows[function].append(row | {"frames": row["frames"][: depths[function]]})
    return rows


def _rank_containers(rows: list[Row], totals: Costs) -> list[_Function]:
    """Return the symbols whose code has `rows`, hottest first."""
    costs = _sum_by_function(rows)
    return sorted(costs, key=lambda function: -compute_share(costs[function], totals))


def _format_qualifier(
    function: _Function, rows: list[Row], all_functions: Collection[_Function]
) -> str:
    """Return what tells `function` from the others of its name, or "" if there are none."""
    peers = [each for each in all_functions if each.symbol == function.symbol and each != function]
    parts = []
    if any(peer.image != function.image for peer in peers):
        parts.append(function.image.rpartition("/")[2])
    if any(peer[:3] == function[:3] for peer in peers):
        paths = (row["frames"][-1][1] for row in rows)
        parts.append(next(filter(None, paths), "").rpartition("/")[2])
        parts.append(f"at {function.address:#x}" if function.address else "inlined")
    file_name = function.image.rpartition("/")[2]
    if any(peer.build != function.build and peer.image.endswith(file_name) for peer in peers):
        parts.append(f"build {function.build[:8]}")
    return " ".join(filter(None, parts))


def _disassemble_functions(
    targets: AnnotationTargets, functions: set[_Function], source_loader: SourceTextLoader | None
) -> dict[_Function, list[Listing]]:
    """Return the listings of each function. One over `_MAX_FUNCTION_BYTES` has only a warning."""
    oversized = set()
    for session in targets.execution.profile.sessions:
        for segment in session.open_segments():
            table = segment.read_symbols()
            rows = zip(table.image, table.name, table.size, strict=True)
            oversized |= {
                (segment.images[index].name, name)
                for index, name, size in rows
                if size > _MAX_FUNCTION_BYTES
            }
    warning = "this function is too large for the page: `opannotate -a` lists it"
    listings = {
        function: [Listing(function.symbol, function.image, [], [warning])]
        if (function.image, function.symbol) in oversized
        else []
        for function in functions
    }
    keys = sorted({(function.image, function.symbol) for function in functions} - oversized)
    loader = source_loader or _EmptySourceLoader(targets.execution.profile)
    for listing in build_assembly_listings(targets.with_symbols(keys), loader) if keys else ():
        if not source_loader:
            listing.missing.clear()
        function = _Function(listing.symbol, listing.image, listing.build, listing.address)
        listings.setdefault(function, []).append(listing)
    return listings


def _encode_listing(listing: Listing, events: list[str], file_ids: dict[str, int]) -> Row:
    return {
        "symbol": escape_control_characters(listing.symbol),
        "warnings": list(map(escape_control_characters, listing.list_warnings())),
        "lines": [_encode_line(line, events, file_ids) for line in listing.lines],
    }


def _encode_line(line: Line, events: list[str], file_ids: dict[str, int]) -> list[Any]:
    """Return kind, address or line number, text, loop mark, links, and any self and inlined costs.

    A link identifies a source line. An instruction has one for each of its inlined frames.
    """
    cells: list[Any] = [
        line.kind,
        f"{line.address:x}" if line.kind == "instruction" else line.number,
        escape_control_characters(f"{line.text}  # {line.comment}" if line.comment else line.text),
        line.loop.strip(),
        [
            f"{file_ids.setdefault(path, len(file_ids))}:{number}"
            for _, path, number in line.frames or [("", line.file, line.number)]
            if path and number
        ],
    ]
    if line.self_costs or line.inlined:
        cells += [
            _sum_costs_by_event(line.self_costs, events),
            _sum_costs_by_event(line.inlined, events),
        ]
    return cells


def _sum_costs_by_event(costs: Costs, events: list[str]) -> list[list[int]]:
    return [
        [sum(cost[index] for (name, _), cost in costs.items() if name == event) for index in (0, 1)]
        for event in events
    ]
