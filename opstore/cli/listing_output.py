"""The part of opannotate that prints source and assembly."""

import os
import sys

from opstore.cli.output import print_diagnostic, print_table
from opstore.cli.parser import Arguments
from opstore.errors import OpstoreError, UsageError
from opstore.query.execution import QueryExecution
from opstore.query.profile import Profile
from opstore.render.layout import format_sessions_line
from opstore.render.listings import write_files, write_listings
from opstore.reports.annotate.listing import AnnotationTargets, Listing
from opstore.reports.annotate.missing_sources import prune_missing_sources
from opstore.reports.annotate.source import build_file_listings, build_source_listings
from opstore.reports.annotate.source_text import SourceTextLoader
from opstore.reports.flat import SymbolFilter
from opstore.reports.ranking import RowLimit
from opstore.table import Table
lazy from opstore.reports.annotate.assembly import build_assembly_listings


def _select_targets(args: Arguments, profile: Profile) -> AnnotationTargets:
    return AnnotationTargets(
        QueryExecution(profile),
        SymbolFilter(args.include, args.exclude),
        RowLimit(args.top, args.threshold or 0),
        include_all=bool(args.output_dir),
    )


def build_listings(args: Arguments, profile: Profile) -> tuple[AnnotationTargets, list[Listing]]:
    """Return the symbols that `args` selects, and their source or assembly listings."""
    targets, source_loader = (
        _select_targets(args, profile),
        SourceTextLoader(profile, args.source_map),
    )
    if not args.assembly:
        listings = build_source_listings(targets, source_loader, args.context)
        is_text = args.format == "text"
        return targets, list(map(prune_missing_sources, listings)) if is_text else listings
    is_intel = args.syntax == "intel"
    return targets, build_assembly_listings(
        targets, source_loader if args.source else None, is_intel
    )


def print_listings(args: Arguments, profile: Profile) -> None:
    """Print the source or assembly listings that `args` asks for, or write them to files."""
    if args.output_dir:
        targets, source_loader = (
            _select_targets(args, profile),
            SourceTextLoader(profile, args.source_map),
        )
        if os.path.realpath(args.output_dir) == "/":
            raise UsageError("--output-dir / would put the listings in the place of the sources")
        if not (listings := build_file_listings(targets, source_loader)):
            raise OpstoreError(
                "no source file is at hand: pass --source-root or --source-map OLD=NEW"
            )
        written = write_files(listings, targets.totals, args.output_dir, args.force)
        files = f"{len(written)} annotated file{'s' * (len(written) > 1)}"
        print_diagnostic(
            f"wrote {files} to {args.output_dir} ({format_sessions_line(Table({}, profile.list_session_names()))})"
        )
        return
    targets, listings = build_listings(args, profile)
    if args.format != "text":
        print_table(targets.build_table(listings), args)
        return
    write_listings(
        listings,
        targets.totals,
        format_sessions_line(Table({}, profile.list_session_names())),
        sys.stdout,
    )
    sys.stdout.flush()
    print_diagnostic(*dict.fromkeys([*targets.execution.list_warnings(), *targets.notes]))
