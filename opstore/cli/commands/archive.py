"""Pack sessions, with the binaries, debug files and sources behind them, into one .tar.zst."""

import os

from opstore.cli.options import FORCE, FORMAT, OUTPUT, STORE
from opstore.cli.output import parse_selection, print_diagnostic, print_table
from opstore.cli.parser import Arguments, Command, Option
from opstore.errors import UsageError
from opstore.maintenance.archive import ArchiveEntry, write_archive
from opstore.table import Table
from opstore.units import format_size


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    if not args.output:
        raise UsageError("-o FILE is needed")
    selection = parse_selection(args).require_whole_sessions()
    kinds = ["binary", "debug"] * (not args.no_binaries) + ["source"] * (not args.no_sources)
    items, missing = write_archive(
        selection.store, selection.open_sessions(), args.output, kinds, args.force
    )
    if args.output != "-":
        print_table(Table.from_rows(ArchiveEntry._fields, items), args)
        print_diagnostic(f"wrote {args.output}: {format_size(os.path.getsize(args.output))}")
    if missing:
        first = missing[0].name
        subject = f"{len(missing):,} files, such as {first}, are" if missing[1:] else f"{first} is"
        print_diagnostic(f"{subject} not in the store: run `opstore symbolize`")


COMMAND = Command(
    run_command,
    "[NAME ...] -o FILE",
    [
        OUTPUT,
        Option("no-sources", "leave source files out"),
        Option("no-binaries", "leave binaries and debug files out"),
        FORCE,
        FORMAT,
        STORE,
    ],
    "opstore archive before after -o regression.tar.zst",
)
