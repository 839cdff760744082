"""Callgrind's text format: the cost of each function, and of each call between two."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from opstore.export.events import list_sampled_events, require_samples
from opstore.model.metadata import EventTotal
from opstore.profile.summaries import summarize_block
from opstore.query.scan import scan_blocks
from opstore.store.files import open_output_file
from opstore.table import escape_control_characters
from opstore.version import __version__
lazy from opstore.query.execution import QueryExecution

type Function = tuple[str, str, int]
"""Image, name and address."""
type Costs = dict[Function, dict[Function | None, list[int]]]
"""For each function and callee, each event's period and samples. Callee None is the self cost."""


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write the self cost and call costs of each function to `path`."""
    events = list_sampled_events(execution)
    with open_output_file(path, force) as file:
        costs = _sum_costs(execution, [event.name for event in events])
        lines = [
            *_format_header(execution, events, costs),
            *_format_body(costs, 2 * len(events)),
            "",
        ]
        file.write("\n".join(lines).encode())


def _sum_costs(execution: QueryExecution, events: list[str]) -> Costs:
    costs: Costs = defaultdict(lambda: defaultdict(lambda: [0] * 2 * len(events)))
    for session, block in scan_blocks(execution, expand=True, fields=()):
        if not len(block.rows):
            continue
        symbol_table = block.symbols.columns
        images = [block.images[index].name for index in symbol_table.image]
        functions = list(zip(images, symbol_table.name, symbol_table.address, strict=True))
        for kind in ("symbols", "edges") if session.metadata.calls else ("symbols",):
            summary = summarize_block(block, kind)
            caller_column = "caller" if kind == "edges" else "symbol"
            column_names = ("event", caller_column, "symbol", "period", "samples")
            rows = zip(*(summary[name].tolist() for name in column_names), strict=True)
            for event, caller, symbol, period, samples in rows:
                # Readers would add recursive calls to the inclusive cost a second time.
                if kind == "symbols" or caller != symbol:
                    cost = costs[functions[caller]][functions[symbol] if kind == "edges" else None]
                    column = 2 * events.index(block.events[event].name)
                    cost[column] += period
                    cost[column + 1] += samples
    require_samples(costs)
    return costs


def _format_header(
    execution: QueryExecution, events: list[EventTotal], costs: Costs
) -> Iterator[str]:
    yield f"# callgrind format\nversion: 1\ncreator: opstore {__version__}"
    yield f"cmd: {escape_control_characters(', '.join(execution.profile.list_session_names()))}\npositions: line"
    columns: list[str] = []
    for event in events:
        identifier = re.sub(r"^(?![A-Za-z])", "e", re.sub(r"[^A-Za-z0-9]", "_", event.name))
        for column, unit in ((identifier, event.unit), (f"{identifier}_samples", "samples")):
            while column in columns:
                column += "_"
            columns.append(column)
            yield escape_control_characters(f"event: {column} : {event.name} ({unit})")
    yield f"events: {' '.join(columns)}"
    self_costs = [calls[None] for calls in costs.values() if None in calls]
    yield f"summary: {_format_numbers([sum(column) for column in zip(*self_costs, strict=True)])}"


def _format_body(costs: Costs, column_count: int) -> Iterator[str]:
    functions = {*costs, *(callee for calls in costs.values() for callee in calls if callee)}
    name_counts = Counter(function[:2] for function in functions)
    name_ids: dict[str, dict[str, int]] = defaultdict(dict)

    def compress_name(kind: str, name: str) -> str:
        # The id prefix keeps a name such as "(1)" from being parsed as an id.
        if name in name_ids[kind]:
            return f"({name_ids[kind][name]})"
        name_ids[kind][name] = len(name_ids[kind]) + 1
        return f"({len(name_ids[kind])}) {escape_control_characters(name).strip() or '???'}"

    def format_position(function: Function, prefix: str) -> str:
        image, name, address = function
        name += f" @{address:#x}" if name_counts[image, name] > 1 else ""
        # Readers distinguish functions by file, and would print an existing file as source.
        values = {"ob": image, "fl": f"<{image}>", "fn": name}
        return "\n".join(
            f"{prefix}{key}={compress_name(key, text)}" for key, text in values.items()
        )

    for function, calls in costs.items():
        yield f"\n{format_position(function, '')}\n0 {_format_numbers(calls.get(None, [0] * column_count))}"
        for callee, cost in calls.items():
            if callee:  # Sampling does not count calls, so the sample count is used instead.
                yield f"{format_position(callee, 'c')}\ncalls={max(1, *cost[1::2])} 0\n0 {_format_numbers(cost)}"


def _format_numbers(values: list[int]) -> str:
    return " ".join(map(str, values))
