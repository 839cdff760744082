"""Run two shell commands alternately, record each run, and compare them as soon as that is decisive.

Each run is a session NAME-before-N or NAME-after-N. The commands' output is discarded.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from math import log

from opstore.cli.commands import diff, record
from opstore.cli.options import (
    FORMAT,
    INCLUSIVE,
    THRESHOLD,
    TOP,
    parse_count,
    parse_positive_duration,
)
from opstore.cli.output import parse_selection, print_diagnostic, print_table
from opstore.cli.parser import Arguments, Command, Option
from opstore.cli.progress import show_progress_bar
from opstore.errors import OpstoreError, UsageError
from opstore.query.execution import QueryExecution
from opstore.query.profile import resolve_query
from opstore.query.request import Query
from opstore.reports.diff.compare import Comparison
from opstore.reports.diff.gate import Gate
from opstore.reports.diff.run_totals import ELAPSED
from opstore.reports.flat import SymbolFilter
from opstore.reports.ranking import RowLimit
from opstore.store.directory import Store
from opstore.store.file_readers import ReadScope
from opstore.store.writer import check_name
from opstore.units import format_count

SIDES = ("before", "after")
_MIN_RUN_COUNT = 4
_DEFAULT_ROW_COUNT, _DEFAULT_THRESHOLD = 15, 0.5
_ERROR_TAIL_BYTES = 400
# A comparison reads every run, so geometric steps keep the total cost linear in the run count.
_COMPARISON_STEP_DIVISOR = 10
_SUFFICIENT_MARGIN = 0.02
# A run is one command from start to end, in one session.
_UNUSED_RECORD_OPTIONS = (
    *("name", "pid", "all-cpus", "cgroup", "duration", "epoch-every", "keep", "max-size"),
    *("verbose", "help"),
)
_RECORD_OPTIONS = [o for o in record.COMMAND.options if o.name not in _UNUSED_RECORD_OPTIONS]


def select_name(store: Store, requested_name: str | None) -> str:
    """Return `requested_name`, or else bench-N, if no session of the store starts with it."""
    session_names = store.list_names()

    def is_taken(name: str) -> bool:
        prefixes = tuple(f"{name}-{side}-" for side in SIDES)
        return any(session_name.startswith(prefixes) for session_name in session_names)

    if requested_name is None:
        names = (f"bench-{number}" for number in range(1, len(session_names) + 2))
        return next(name for name in names if not is_taken(name))
    check_name(requested_name)
    if is_taken(requested_name):
        raise OpstoreError(
            f"the store has runs named {requested_name} already. Choose another --name."
        )
    return requested_name


def _read_tail(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(max(os.path.getsize(path) - _ERROR_TAIL_BYTES, 0))
        return file.read()


def run_side(args: Arguments, side: str, recorder_argv: list[str]) -> None:
    """Run the command of `side` beneath `recorder_argv`. Raise `OpstoreError` if it fails."""
    with tempfile.TemporaryDirectory(prefix="opstore-bench-") as directory:
        # The shell redirects its own stderr, so the pipe has only the recorder's messages.
        error_path = os.path.join(directory, "stderr")
        script = f"exec 2>>{shlex.quote(error_path)}; eval {shlex.quote(getattr(args, side))}"
        completed = subprocess.run(
            [*recorder_argv, "sh", "-c", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        if not (status := completed.returncode):
            return
        recorder_message = completed.stderr.rstrip().rpartition(b"\n")[2]
        subject, output = "the recording of", recorder_message
        if os.path.exists(error_path):
            subject, output = "the command of", _read_tail(error_path)
            if recorder_argv and status == record.RECORDING_FAILED:  # Either may use that status.
                subject, output = "the command or recording of", output + b"\n" + recorder_message
    text = " | ".join(filter(None, output.decode(errors="backslashreplace").splitlines()))
    raise OpstoreError(
        f"cannot judge: {subject} --{side} ended with status {status}" + f": {text}" * bool(text)
    )


def record_run(args: Arguments, name: str, side: str, run_number: int) -> str:
    """Record one run in a process of its own, as `opstore record` would. Return its session's name."""
    session_name = f"{name}-{side}-{run_number:03}"
    argv = [sys.executable, "-P", "-m", "opstore", "record", "--name", session_name]
    argv += args.format_options(lambda name: any(o.name == name for o in _RECORD_OPTIONS))
    run_side(args, side, [*argv, "--label", f"bench={name}", "--label", f"side={side}", "--"])
    if session_name not in Store(args.store):
        raise OpstoreError(f"cannot judge: --{side} gave no samples. Run for longer, or raise -F.")
    return session_name


def compare_runs(args: Arguments, names: dict[str, list[str]], inclusive: bool) -> Comparison:
    """Return the comparison of the sessions `names` of each side, paired in order."""
    selections = (
        parse_selection(args, [f"session:{name}" for name in names[side]]) for side in SIDES
    )
    before, after = (QueryExecution(resolve_query(Query(selection))) for selection in selections)
    return Comparison(before, after, "symbol", inclusive, is_paired=True)


def create_gate(args: Arguments, names: dict[str, list[str]]) -> Gate:
    """Return the gate on the runs so far. As in `diff`, it judges inclusive cost if it can."""
    has_stacks = Store(args.store).open_session(names["before"][0]).metadata.calls == "stacks"
    return Gate(
        compare_runs(args, names, has_stacks), args.fail_above, args.min_share, SymbolFilter()
    )


def is_decisive(args: Arguments, names: dict[str, list[str]]) -> bool:
    """Without a gate, elapsed time must be known to within 2%, or half of its change."""
    with ReadScope():
        if args.fail_above is not None:
            return create_gate(args, names).is_decisive()
        change = compare_runs(args, names, False).compare_run_totals()[ELAPSED]
    return log(change.high / change.ratio) <= max(_SUFFICIENT_MARGIN, abs(log(change.ratio)) / 2)


def run_alternately(args: Arguments, name: str) -> tuple[dict[str, list[str]], str]:
    """Return the sessions of each side, and why no more were recorded."""
    deadline, next_comparison = time.monotonic() + args.max_time, _MIN_RUN_COUNT
    names: dict[str, list[str]] = {side: [] for side in SIDES}
    with show_progress_bar("runs a side", counts_bytes=False) as progress:
        for side in SIDES * args.warmup:
            run_side(args, side, [])
        for run_number in range(1, args.max_runs + 1):
            # Each side goes first equally often, so a steady drift favours neither.
            for side in SIDES if run_number % 2 else reversed(SIDES):
                names[side].append(record_run(args, name, side, run_number))
            if progress:
                progress(run_number, args.max_runs)
            if run_number >= next_comparison:
                if is_decisive(args, names):
                    return names, "the result is decisive"
                next_comparison = run_number + max(run_number // _COMPARISON_STEP_DIVISOR, 1)
            if time.monotonic() >= deadline:
                return names, "--max-time is over"
    return names, "that is --max-runs"


def run_command(args: Arguments) -> int:
    """Run the command that the module docstring describes, and return its exit status."""
    if not (args.before and args.after):
        raise UsageError("give --before COMMAND and --after COMMAND")
    if args.max_runs < 2:
        raise UsageError(f"--max-runs is {args.max_runs}, but a comparison needs at least 2")
    name = select_name(Store(args.store), args.name)
    names, stop_reason = run_alternately(args, name)
    limit = RowLimit(args.top, args.threshold or 0)
    if args.top is None and args.threshold is None and args.format in ("text", "markdown"):
        limit = RowLimit(_DEFAULT_ROW_COUNT, _DEFAULT_THRESHOLD)
    with ReadScope():
        table = compare_runs(args, names, args.inclusive).build_table(SymbolFilter(), limit)
        print_diagnostic(
            f"stopped after {format_count(len(names['before']), 'run')} a side: {stop_reason}"
        )
        if args.fail_above is not None:
            return diff.print_verdict(table, create_gate(args, names), args)
    print_table(table, args)
    return 0


COMMAND = Command(
    run_command,
    "--before COMMAND --after COMMAND",
    [
        Option("before", "the shell command to compare with", "COMMAND"),
        Option("after", "the shell command to judge", "COMMAND"),
        *diff.GATE_OPTIONS,
        Option(
            "max-runs",
            "stop after this many runs a side (default: 100)",
            "N",
            convert=parse_count,
            default=100,
        ),
        Option(
            "max-time",
            "start no further pair of runs after this long (default: 10m)",
            "DURATION",
            convert=parse_positive_duration,
            default=600,
        ),
        Option(
            "warmup",
            "unrecorded runs of each command first (default: 1)",
            "N",
            convert=parse_count,
            default=1,
        ),
        Option("name", "the start of the sessions' names (default: bench-N)", "NAME"),
        INCLUSIVE,
        TOP,
        THRESHOLD,
        FORMAT,
        *_RECORD_OPTIONS,
    ],
    "opstore bench --before 'base/app input' --after 'head/app input' --fail-above 5",
    positional_range=(0, 0),
)
