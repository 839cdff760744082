"""Free kept files that no session needs, and remove sessions by age, number or size.

No session is removed unless one of those options is given, and never one labelled `pinned`.
"""

import os
from contextlib import ExitStack

from opstore.cli.options import FORMAT, MAX_SIZE, STORE, parse_count
from opstore.cli.output import parse_selection, print_diagnostic, print_table
from opstore.cli.parser import Arguments, Command, Option
from opstore.maintenance.edit import remove_session
from opstore.maintenance.retention import Retention, find_unreferenced_blobs
from opstore.store.locks import WHOLE_STORE, is_locked
from opstore.store.writer import StoreWriter
from opstore.table import Table
from opstore.units import format_size, parse_retention_period


def run_command(args: Arguments) -> int:
    """Run the command that the module docstring describes, and return its exit status."""
    selection = parse_selection(args).require_whole_sessions(within_period=True)
    store = selection.store
    retention = Retention(args.keep_last, args.older_than, args.max_size)
    rows: list[tuple[str, int, str]] = []
    with ExitStack() as exit_stack:
        writer = None
        if not args.dry_run and os.path.isdir(store.path):
            if is_locked(os.path.join(store.path, "lock"), WHOLE_STORE):
                print_diagnostic(f"waiting for another command to finish writing to {store.path}")
            writer = exit_stack.enter_context(StoreWriter(store, exclusive=True))
        sessions, errors = selection.open_readable_sessions()
        sessions = [s for s in sessions if s.path == store.find_session_path(s.name)]
        sessions = [s for s in sessions if not (writer and writer.is_recording(s.name))]
        expired = retention.find_expired(store, sessions, errors.append)
        hashes = find_unreferenced_blobs(
            store, errors.append, [session.name for session in expired]
        )
        try:
            for session in expired:
                if writer:
                    remove_session(writer, session.name)
                rows.append(("session", session.size, session.name))
            if writer:
                # After a power loss, a session must not return without its blobs.
                writer.sync_removals()
            for content_hash in hashes:
                size = os.path.getsize(store.get_blob_path(content_hash))
                if writer:
                    os.unlink(store.get_blob_path(content_hash))
                rows.append(("kept file", size, content_hash))
        finally:
            # Completed removals are printed even after a failure, and without the store lock.
            exit_stack.close()
            print_table(Table.from_rows(("kind", "size", "name"), rows), args)
    print_diagnostic(
        f"{'would free' if args.dry_run else 'freed'} {format_size(sum(row[1] for row in rows))}"
    )
    if errors:
        print_diagnostic(*dict.fromkeys(errors))
        print_diagnostic(
            "kept files stay while a session is unreadable. Restore it, or run `opstore rm NAME`."
        )
    return 1 if errors else 0


COMMAND = Command(
    run_command,
    "[SELECTION]",
    [
        Option(
            "keep-last",
            "keep the newest N sessions, whatever else is asked",
            "N",
            convert=parse_count,
        ),
        Option(
            "older-than",
            "remove sessions that ended this long ago, such as 90d",
            "DURATION",
            convert=parse_retention_period,
        ),
        MAX_SIZE,
        Option("dry-run", "only show what would go"),
        FORMAT,
        STORE,
    ],
    "opstore gc 'nightly-*' --older-than 90d --keep-last 5 --dry-run",
)
