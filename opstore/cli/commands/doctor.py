"""Say what can be recorded here, and the remedy for what cannot."""

from opstore.cli.options import FORMAT
from opstore.cli.output import print_diagnostic, print_table
from opstore.cli.parser import Arguments, Command
from opstore.recorder.doctor import check_capabilities


def run_command(args: Arguments) -> int:
    """Run the command that the module docstring describes, and return its exit status."""
    table = check_capabilities()
    findings = list(table)
    if args.format == "text":  # A column would cut the commands short.
        del table.columns["remedy"]
    print_table(table, args)
    if args.format == "text":
        print("".join(f"\n{row['check']}: {row['remedy']}" for row in findings if row["remedy"]))
    if findings[0]["status"] != "ok":
        print_diagnostic(f"nothing can be recorded: {findings[0]['detail']}")
        return 1
    return 0


COMMAND = Command(run_command, "", [FORMAT], "opstore doctor", positional_range=(0, 0))
