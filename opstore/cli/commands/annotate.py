"""Show cost by symbol, address, line or caller, or list source and assembly with their counts."""

from opstore.cli.options import (
    BY,
    EXCLUDE,
    FORCE,
    INCLUDE,
    INTERVAL,
    ROW_LIMIT_OPTIONS,
    SELECTION_OPTIONS,
    SOURCE_MAP,
    parse_count,
)
from opstore.cli.output import check_interval, open_profile, parse_row_limit, print_table
from opstore.cli.parser import Arguments, Command, Option
from opstore.errors import UsageError
from opstore.reports.flat import SymbolFilter
from opstore.reports.options import ReportOptions
from opstore.reports.registry import REPORTS, Report, run_report, select_reports
lazy from opstore.cli.listing_output import print_listings
lazy from opstore.query.execution import QueryExecution
lazy from opstore.query.profile import Profile
lazy from opstore.reports.annotate.project_lines import report_project_lines
lazy from opstore.reports.annotate.source_text import SourceTextLoader
lazy from opstore.table import Table

_REPORT_FLAGS = [flag for report in REPORTS for flag in report.flags]


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    if args.source or args.assembly:
        print_listings(args, open_report_profile(args))
    else:
        print_table(build_table(args), args)


def _list_report_flags(args: Arguments) -> set[str]:
    return {flag.name for flag in _REPORT_FLAGS if getattr(args, flag.name.replace("-", "_"))}


def _select_report(args: Arguments) -> Report | None:
    """Return the report that `args` asks for, if not the default or a listing. Check conflicts."""
    check_interval(args)
    reports = select_reports(_list_report_flags(args))
    listing_flags = [name for name in ("source", "assembly") if getattr(args, name)]
    names = [f"--{name}" for name in (*listing_flags[:1], *reports)]
    names += ["--project-lines"] * args.project_lines
    if len(names) > 1:
        raise UsageError(f"{' and '.join(names)} do not go together")
    report = next(iter(reports.values()), None)
    if args.by != ["image"] and report and not report.accepts_by:
        raise UsageError(f"--by does not go with {names[0]}. Select with comm:, pid: or session:")
    if args.output_dir and (args.assembly or not args.source):
        raise UsageError("--output-dir goes with --source alone")
    return report


def open_report_profile(args: Arguments) -> Profile:
    """Open the selection, with only the details that the report or listing of `args` uses."""
    if report := _select_report(args):
        return open_profile(args, unused_details=report.unused_details)
    uses_sources = args.source or args.assembly or args.project_lines
    unused_details = ("stacks",) if uses_sources else ("stacks", "sources", "contexts")
    return open_profile(args, unused_details=unused_details)


def build_table(args: Arguments) -> Table:
    """Return the report that `args` asks for, which is not a listing."""
    profile, symbol_filter = open_report_profile(args), SymbolFilter(args.include, args.exclude)
    if args.project_lines:
        source_loader = SourceTextLoader(profile, args.source_map)
        return report_project_lines(
            QueryExecution(profile), args.by, symbol_filter, parse_row_limit(args), source_loader
        )
    explicit = _list_report_flags(args)
    explicit |= {name for name in ("top", "threshold") if getattr(args, name) is not None}
    options = ReportOptions(
        tuple(args.by), symbol_filter, parse_row_limit(args), frozenset(explicit)
    )
    return run_report(_select_report(args), profile, options)


COMMAND = Command(
    run_command,
    "[SELECTION]",
    [
        INCLUDE,
        EXCLUDE,
        *(
            Option(flag.name, flag.help, short=flag.short, aliases=flag.aliases)
            for flag in _REPORT_FLAGS
        ),
        Option("project-lines", "by source line; inlined library code at your line that calls it"),
        Option("source", "list source", short="s"),
        Option("assembly", "list assembly; with -s, both", short="a"),
        Option(
            "context",
            "lines of source around each hot one (default: 3)",
            "N",
            convert=parse_count,
            default=3,
        ),
        Option("syntax", "att or intel, for x86 assembly", "SYNTAX", choices=("att", "intel")),
        Option("output-dir", "with -s, write whole annotated files here", "DIR", "o"),
        FORCE,
        SOURCE_MAP,
        BY,
        INTERVAL,
        *ROW_LIMIT_OPTIONS,
        *SELECTION_OPTIONS,
    ],
    "opannotate before --top 20\nopannotate -s -i parse_row",
)
