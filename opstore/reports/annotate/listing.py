"""The model of a listing, and the selection of symbols to list."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from opstore.model.frame import UNKNOWN, Frame
from opstore.model.image import HIDDEN, Image
from opstore.model.metadata import OFF_CPU_IMAGE
from opstore.query.aggregate import query_rows
from opstore.reports.annotate.source_text import SourceText
from opstore.reports.lines import find_containing_symbols
from opstore.reports.ranking import RowLimit, compute_percent, rank_rows
from opstore.table import Table, filter_rows
lazy from opstore.query.execution import QueryExecution
lazy from opstore.reports.flat import SymbolFilter, filter_sampled_rows
lazy from opstore.store.session import Session

DEFAULT_THRESHOLD = 1.0

type Column = tuple[str, str]
"""An event, and a session if exactly two are selected."""


class Costs(dict[Column, tuple[int, int]]):
    """Samples and period for each column."""

    def add(self, column: Column, samples: int, period: int) -> None:
        """Add `samples` and `period` to `column`."""
        previous = self.get(column, (0, 0))
        self[column] = (previous[0] + samples, previous[1] + period)

    def add_row(self, row: dict[str, Any]) -> None:
        """Add the cost of a query's `row` to the column of its event and session."""
        self.add((row["event"], row.get("session", "")), row["samples"], row["period"])


def compute_share(costs: Costs, totals: Costs) -> float:
    """Return the sum over events of the fraction of `totals` that `costs` are."""
    return sum(
        period / sum(total[1] for (name, _), total in totals.items() if name == event)
        for (event, _), (_, period) in costs.items()
        if period
    )


@dataclass
class Line:
    """One line of a listing, with its costs."""

    kind: str
    """source, instruction, heading, gap, footer, or pruned: the sum of `number` omitted lines."""
    text: str = ""
    file: str = ""
    number: int = 0
    address: int = 0
    self_costs: Costs = field(default_factory=Costs)
    inlined: Costs = field(default_factory=Costs)
    """The cost of the code that was inlined at this line. It is other lines' self cost."""
    loop: str = " "
    frames: Sequence[Frame] = ()
    """An instruction's inlined frames, innermost first, if source is interleaved."""
    comment: str = ""
    """For an instruction of inlined library code, its own file and line."""


@dataclass
class Listing:
    """The annotated lines of one symbol or file."""

    symbol: str
    image: str
    lines: list[Line] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """Source files whose text is unavailable."""
    build: str = ""
    address: int = 0
    """With `build`, which function of this name an assembly listing is of."""
    qualifier: str = ""
    """What tells this listing from others of the same symbol and image."""

    def add_source_warning(self, path: str, text: SourceText) -> None:
        """Record the warning of `text`, and `path` if its text is missing."""
        if text.warning and text.warning not in self.warnings:
            self.warnings.append(text.warning)
        if path and not text.lines and path not in self.missing:
            self.missing.append(path)

    def list_warnings(self) -> list[str]:
        """Return the warnings, and one for all missing source files."""
        if self.image == OFF_CPU_IMAGE:  # It has no code, so no file would help.
            return []
        if not self.missing:
            return self.warnings
        subject = f" and {len(self.missing) - 1} more files were" if self.missing[1:] else " was"
        remedy = "pass --source-root or --source-map OLD=NEW"
        return [*self.warnings, f"{self.missing[0]}{subject} not kept: {remedy}"]

    def compute_totals(self) -> Costs:
        """Return the sum of the lines' self costs."""
        totals = Costs()
        for line in self.lines:
            for column, cost in line.self_costs.items():
                totals.add(column, *cost)
        return totals


class AnnotationTargets:
    """The symbols to list, hottest first, and the total of each cost column."""

    def __init__(
        self,
        execution: QueryExecution,
        symbol_filter: SymbolFilter,
        limit: RowLimit,
        include_all: bool = False,
    ) -> None:
        self.execution = execution
        self.by = ["image", "session"] if len(execution.profile.sessions) == 2 else ["image"]
        rows = query_rows(execution, "symbols", inline=False)
        if execution.profile.stack_filter.inline and symbol_filter.include:
            containing_symbols = find_containing_symbols(execution, symbol_filter)
            rows = filter_rows(rows, [symbol in containing_symbols for symbol in rows["symbol"]])
        else:
            rows = filter_sampled_rows(execution, symbol_filter, rows)
        is_default = not (
            include_all or symbol_filter.include or limit.threshold or limit.top is not None
        )
        table = rank_rows(
            execution,
            rows,
            ["image", "symbol"],
            RowLimit(None, DEFAULT_THRESHOLD) if is_default else limit,
        )
        if is_default and not len(table):
            table = rank_rows(execution, rows, ["image", "symbol"], RowLimit(10))
        self.notes = table.notes
        if is_default and table.omitted:
            self.notes.append(
                "only the hottest symbols are listed: choose others with -i, -t or --top"
            )
        self.rank = {
            key: index
            for index, key in enumerate(
                dict.fromkeys(
                    (row["image"], row["symbol"]) for row in table if row["image"] != HIDDEN
                )
            )
        }
        self.symbols = {symbol for _, symbol in self.rank}
        self.totals = Costs()
        self.images: dict[tuple[str, str], tuple[Session, Image]] = {}
        for session in execution.profile.sessions:
            for event in execution.profile.sample_filter.sum_event_totals([session]).values():
                column = (event.name, session.name if "session" in self.by else "")
                self.totals.add(column, event.samples, event.period)
            for segment in session.open_segments():
                for image in segment.images:
                    owner, previous = self.images.get(
                        key := (image.name, image.build), (session, image)
                    )
                    sources = image.source.source_hashes | previous.source.source_hashes
                    self.images[key] = (owner, previous.with_source(source_hashes=sources))

    def with_symbols(self, keys: Sequence[tuple[str, str]]) -> AnnotationTargets:
        """Return a copy whose targets are `keys`, each an image and a symbol."""
        targets = copy(self)
        targets.rank = {key: index for index, key in enumerate(keys)}
        targets.symbols = {symbol for _, symbol in keys}
        return targets

    def includes_row(self, row: dict[str, Any]) -> bool:
        """Return whether the image and symbol of `row` are a target."""
        return (row["image"], row["symbol"]) in self.rank

    def build_table(self, listings: list[Listing]) -> Table:
        """Return listings as rows, in the order of their lines, for the machine formats."""
        has_code = any(line.kind == "instruction" for listing in listings for line in listing.lines)
        units = {
            name: event.unit for name, event in self.execution.profile.sum_event_totals().items()
        }
        names = ["samples", "percent", "period", "event", "image", "symbol"]
        names += (
            ["address", "instruction", "loop", "file", "line"]
            if has_code
            else ["file", "line", "source", "inlined_samples"]
        )
        rows = []
        for column, (_, total) in sorted(self.totals.items()):
            for listing in listings:
                for line in listing.lines if column in listing.compute_totals() else ():
                    if line.kind == ("instruction" if has_code else "source"):
                        samples, period = line.self_costs.get(column, (0, 0))
                        row = [
                            samples,
                            compute_percent(period, total),
                            period,
                            column[0],
                            listing.image,
                            listing.symbol,
                        ]
                        if has_code:
                            row += [
                                f"{line.address:x}",
                                line.text,
                                line.loop != " ",
                                line.file,
                                line.number,
                            ]
                        else:
                            row += [
                                line.file or UNKNOWN,
                                line.number,
                                line.text,
                                line.inlined.get(column, (0, 0))[0],
                            ]
                        rows.append([*row, column[1], units[column[0]]])
        table = Table.from_rows([*names, "session", "unit"], rows)
        table.sessions = self.execution.profile.list_session_names()
        table.notes = [
            *dict.fromkeys([*self.execution.list_warnings(), *self.notes]),
            *dict.fromkeys(text for listing in listings for text in listing.list_warnings()),
        ]
        if "session" not in self.by:
            del table.columns["session"]
        return table
