"""Compare the cost of two sessions, or of two sets of repeated runs.

Each side is a session, a glob of runs, a label:KEY=VALUE or a file; with neither, the last two
sessions. Tags such as image: and comm: apply to both. With one side and --time, that range is
compared with the rest of it, per second.
"""

from opstore.cli.options import (
    EXCLUDE,
    FORMAT,
    INCLUDE,
    INCLUSIVE,
    SELECTION_OPTIONS,
    THRESHOLD,
    TOP,
    parse_percent,
)
from opstore.cli.output import (
    parse_query,
    parse_row_limit,
    parse_selection,
    print_diagnostic,
    print_table,
)
from opstore.cli.parser import Arguments, Command, Option
from opstore.query.execution import QueryExecution
from opstore.reports.diff.compare import LEVELS, NORMALIZATIONS, Comparison
from opstore.reports.diff.gate import Gate
from opstore.reports.diff.runs import invert_time_range, resolve_side, split_sides
from opstore.reports.flat import SymbolFilter
from opstore.table import Table

GATE_TRIPPED = 3
_MARKDOWN_ROW_LIMIT = 30
_MAX_REASONS = 10
GATE_OPTIONS = [
    Option(
        "fail-above",
        "exit 3 on a slowdown of more than this, beyond noise",
        "PERCENT",
        convert=parse_percent,
    ),
    Option(
        "min-share",
        "the share at which a function can fail the gate (default: 1)",
        "PERCENT",
        convert=parse_percent,
        default=1,
    ),
]


def build_comparison(args: Arguments) -> Comparison:
    """Return the comparison of the two sides in `args`."""
    sides = split_sides(parse_selection(args, ()).store, args.positionals, bool(args.time))
    profiles = [resolve_side(parse_query(args, selectors)) for selectors in sides]
    before, after = (
        profiles if len(profiles) == 2 else (invert_time_range(profiles[0]), profiles[0])
    )
    is_gate = args.fail_above is not None
    has_stacks = all(
        session.metadata.calls == "stacks" for session in (*before.sessions, *after.sessions)
    )
    inclusive = args.inclusive or (is_gate and has_stacks)
    return Comparison(
        QueryExecution(before),
        QueryExecution(after),
        "line" if args.lines else args.by,
        inclusive,
        args.normalize,
    )


def build_table(args: Arguments, comparison: Comparison | None = None) -> Table:
    """Return the rows of `comparison`, by default that of `args`, within the limits in `args`."""
    symbol_filter, row_limit = SymbolFilter(args.include, args.exclude), parse_row_limit(args)
    if args.format == "markdown" and args.top is None and args.threshold is None:
        row_limit = row_limit._replace(top=_MARKDOWN_ROW_LIMIT)
    return (comparison or build_comparison(args)).build_table(symbol_filter, row_limit)


def run_command(args: Arguments) -> int:
    """Run the command that the module docstring describes, and return its exit status."""
    comparison, symbol_filter = build_comparison(args), SymbolFilter(args.include, args.exclude)
    table = build_table(args, comparison)
    if args.fail_above is None:
        print_table(table, args)
        return 0
    return print_verdict(
        table, Gate(comparison, args.fail_above, args.min_share, symbol_filter), args
    )


def print_verdict(table: Table, gate: Gate, args: Arguments) -> int:
    """Print `table` under the outcome of `gate`, then its reasons. Return the exit status."""
    outcome = "NOT JUDGED"
    table.notes += gate.list_limitations()
    try:
        regressions = gate.find_regressions()
        outcome = "FAILED" if regressions else "passed"
    finally:
        table.title = f"{outcome} at {args.fail_above:g}%; {table.title}"
        print_table(table, args)
    print_diagnostic(*regressions[:_MAX_REASONS])
    return GATE_TRIPPED if regressions else 0


COMMAND = Command(
    run_command,
    "[BEFORE AFTER | NAME --time START,END] [TAG:VALUE ...]",
    [
        Option(
            "by",
            "group by image, symbol (default) or line",
            "KEY",
            default="symbol",
            choices=LEVELS,
        ),
        Option("lines", "by source line"),
        INCLUSIVE,
        Option(
            "normalize",
            "compare at equal total, or per second of duration",
            "HOW",
            choices=NORMALIZATIONS,
        ),
        *GATE_OPTIONS,
        INCLUDE,
        EXCLUDE,
        TOP,
        THRESHOLD,
        FORMAT,
        *SELECTION_OPTIONS,
    ],
    "opstore diff before after\nopstore diff 'main-*' 'branch-*' --fail-above 5 --format markdown",
)
