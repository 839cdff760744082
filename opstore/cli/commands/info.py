"""Describe a session: where it is from, what was lost, and where its names came from."""

from opstore.cli.options import FORMAT, SEARCH_OPTIONS, STORE
from opstore.cli.output import parse_selection, print_table
from opstore.cli.parser import Arguments, Command, Option
from opstore.reports.session_list import report_session_images, report_session_info
from opstore.table import escape_control_characters


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    for index, session in enumerate(parse_selection(args).require_whole_sessions().open_sessions()):
        if index:
            print()
        if not args.images:
            print_table(report_session_info(session), args)
        if args.images or args.format == "markdown":
            print_table(report_session_images(session), args)
        elif args.format == "text":
            print("\nimages:")
            for row in report_session_images(session):
                print(f"{row['samples']:>10}  {escape_control_characters(row['image'])}")
                for label, text in (("names from ", row["names_from"]), ("", row["problem"])):
                    if text:
                        print(f"{'':14}{label}{escape_control_characters(text)}")


COMMAND = Command(
    run_command,
    "[NAME|FILE]",
    [Option("images", "a table of the images only"), FORMAT, *SEARCH_OPTIONS, STORE],
    "opstore info before",
)
