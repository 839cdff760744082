"""Check every checksum, and that totals equal the counts beneath them. Default: the whole store."""

from opstore.cli.options import FORMAT, STORE
from opstore.cli.output import print_diagnostic, print_table
from opstore.cli.parser import Arguments, Command
from opstore.maintenance.verify import verify_store
from opstore.store.blob_references import list_missing_blobs
from opstore.store.directory import Store
from opstore.table import Table
from opstore.units import format_count


def check_blobs_exist(store: Store, name: str, status: str, detail: str) -> tuple[str, str, str]:
    """Return a session's row, with the blobs that `store` lacks added to it."""
    if status != "ok" or name not in store:
        return name, status, detail
    session = store.open_session(name)
    if not (missing := list(list_missing_blobs(store, session).values())):
        return name, status, detail
    detail = (
        f"{name} refers to {format_count(len(missing), 'file')} that the store lacks, "
        f"such as the {missing[0].kind} {missing[0].name}. Run `opstore symbolize` on it."
    )
    # A snapshot travels without its blobs, so only those that were once stored can be lost.
    return name, "missing" if session.metadata.files_kept else status, detail


def run_command(args: Arguments) -> int:
    """Run the command that the module docstring describes, and return its exit status."""
    store = Store(args.store)
    rows = [check_blobs_exist(store, **row) for row in verify_store(store, args.positionals)]
    table = Table.from_rows(("name", "status", "detail"), rows)
    print_table(table, args)
    failures = [row["detail"] for row in table if row["status"] != "ok"]
    print_diagnostic(*failures[:1])
    return 1 if failures else 0


COMMAND = Command(run_command, "[NAME|FILE ...]", [FORMAT, STORE], "opstore verify before.opsnap")
