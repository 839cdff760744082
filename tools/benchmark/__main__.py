"""Records the inputs, runs opstore and its peers alternately, and writes docs/performance.md."""

import argparse
from pathlib import Path

from tools.benchmark.bench import Bench
from tools.benchmark.groups import GROUPS
from tools.benchmark.manual_page import (
    PAGE_PATH,
    compute_run_key,
    describe_machine,
    fill_sections,
    load_rows,
    save_rows,
)

parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
parser.add_argument(
    "groups",
    nargs="*",
    choices=GROUPS,
    metavar="GROUP",
    help=f"only print these, of {', '.join(GROUPS)}",
)
parser.add_argument(
    "--directory",
    type=Path,
    default=Path("benchmark-data"),
    help="the directory for recorded inputs and results",
)
args = parser.parse_args()
args.directory.mkdir(parents=True, exist_ok=True)
bench = Bench(args.directory.resolve())
results_directory = bench.directory / "results" / compute_run_key()
# An interrupted run resumes. Named groups are not saved, so no figure is the best of several.
tables = {} if args.groups else load_rows(results_directory, GROUPS)
for group in [group for group in args.groups or GROUPS if group not in tables]:
    print(f"\n{group}", flush=True)
    tables[group] = []
    for row in GROUPS[group](bench):
        print(" | ".join(row.cells), flush=True)
        tables[group].append(row)
    if not args.groups:
        save_rows(results_directory, group, tables[group])
bench.clear_store()
if not args.groups:
    PAGE_PATH.write_text(fill_sections(PAGE_PATH.read_text(), tables, describe_machine()))
