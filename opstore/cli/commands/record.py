"""Sample a command, a process or the whole machine straight into the store. perf is not needed.

It exits as its command did, or with 125 if the recording failed.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import closing, suppress

from opstore.cli.allocator import tune_allocator
from opstore.cli.options import (
    EPOCH_EVERY,
    LABEL,
    MAX_SIZE,
    NAME,
    NO_IDLE,
    SEARCH_OPTIONS,
    STORE,
    TIME_RESOLUTION,
    get_search_options,
    parse_count,
    parse_positive_duration,
)
from opstore.cli.output import print_diagnostic
from opstore.cli.parser import Arguments, Command, Option
from opstore.errors import OpstoreError, UsageError
from opstore.maintenance.retention import Retention
from opstore.model.metadata import RunTotals
from opstore.perf.syscall import parse_cpu_list
from opstore.query.execution import QueryExecution
from opstore.query.profile import resolve_query
from opstore.query.request import Query
from opstore.query.selector import Selection
from opstore.recorder.child import Child
from opstore.recorder.jcmd import is_jvm
from opstore.recorder.main_loop import Recording, RecordOptions
from opstore.recorder.procfs import read_process_file
from opstore.recorder.runtime_environment import build_runtime_variables
from opstore.recorder.runtimes import Runtimes
from opstore.recorder.sampling_options import SamplingOptions
from opstore.recorder.signals import block_signals
from opstore.render.formats import render_table
from opstore.reports.diagnostics import describe_unnamed_runtime
from opstore.reports.flat import SymbolFilter, report_symbols
from opstore.reports.ranking import RowLimit
from opstore.store.directory import Store
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.units import parse_duration, parse_retention_period, parse_size

RECORDING_FAILED = 125
_SUMMARY_ROW_COUNT = 5
_LOW_CPU_SHARE, _MIN_WAIT_SECONDS = 0.7, 0.05


def build_options(args: Arguments) -> tuple[SamplingOptions, RecordOptions]:
    """Convert `args` to options. Raise `UsageError` for a missing target or a conflict."""
    pids = [pid for group in args.pid for pid in group]
    system_wide = (
        args.all_cpus
        or bool(args.cgroup)
        or (args.cpu is not None and not (pids or args.positionals))
    )
    if not (args.positionals or pids or system_wide) or (pids and system_wide):
        raise UsageError("give a command, or -p PID, or -a")
    if (args.keep is not None or args.max_size is not None) and not args.epoch_every:
        raise UsageError("--keep and --max-size go with --epoch-every")
    sampling_options = SamplingOptions(
        events=args.event,
        frequency=args.freq,
        period=args.count,
        call_graph=args.call_graph or "fp" * (args.stacks or args.off_cpu or args.runtime_symbols),
        pids=pids,
        cpus=args.cpu,
        cgroup=args.cgroup,
        sample_cpu=args.sample_cpu,
        no_idle=args.no_idle,
        ring_bytes=args.ring_size,
        off_cpu=args.off_cpu,
    )
    record_options = RecordOptions(
        system_wide=system_wide,
        name=args.name,
        labels=dict(args.label),
        delay=args.delay,
        duration=args.duration,
        epoch_seconds=args.epoch_every,
        time_resolution=args.time_resolution,
        retention=Retention(1, args.keep, args.max_size) if args.epoch_every else None,
        search_paths=SymbolSearchPaths(**get_search_options(args)),
        log_message=log_message,
        runtime_symbols=args.runtime_symbols,
    )
    return sampling_options, record_options


def run_record(args: Arguments) -> int:
    """Record the selected target and return the exit status."""
    sampling_options, record_options = build_options(args)
    tune_allocator()
    store, remedy = Store(args.store), describe_runtime_remedy(args, sampling_options.pids)
    if args.positionals:
        return record_command(store, sampling_options, record_options, args.positionals, remedy)
    with (
        block_signals(),
        Runtimes(record_options.runtime_symbols, record_options.log_message) as runtimes,
    ):
        run_recording(store, sampling_options, record_options, None, runtimes, remedy)
    return 0


def describe_runtime_remedy(args: Arguments, pids: Sequence[int]) -> str:
    """Return how to repeat this recording with `--runtime-symbols`, or "" if that was given."""
    # Only a JVM can be asked for its names once it is running.
    needs_restart = bool(pids) and not any(map(is_jvm, pids))
    if args.runtime_symbols and not needs_restart:
        return ""
    # The session's name is taken now.
    omitted = {"runtime-symbols", "name" * (not args.epoch_every), "pid" * needs_restart}
    argv = ["opstore", "record", "--runtime-symbols"]
    argv += args.format_options(lambda name: name not in omitted)
    command = args.positionals
    if needs_restart:
        command = read_process_file(pids[0], "cmdline").removesuffix("\0").split("\0")
    argv += ["--", *command] if command else []
    return f"{'restart the process with' if needs_restart else 'run'}: {shlex.join(argv)}"


def log_message(message: str) -> None:
    """Print `message` to stderr. A closed stderr must not end the recording."""
    with suppress(OSError):
        print_diagnostic(message)


def record_command(
    store: Store,
    sampling_options: SamplingOptions,
    record_options: RecordOptions,
    argv: list[str],
    runtime_remedy: str = "",
) -> int:
    """Record `argv` and return its exit status, or `RECORDING_FAILED`.

    The command is waited for even if the recording fails, because it may control the terminal.
    """
    # With -p, the command only sets the length of the recording.
    sets_variables = record_options.runtime_symbols and not sampling_options.pids
    variables = (
        build_runtime_variables(os.environ, sampling_options.call_graph) if sets_variables else {}
    )
    runtimes = Runtimes(record_options.runtime_symbols, record_options.log_message)
    with closing(Child(argv, variables)) as child, block_signals(), runtimes:
        if runtimes.symbols and sets_variables:
            ancestor_pid = child.pid if record_options.system_wide else None
            runtimes.symbols.track_new_processes(os.environ, argv, ancestor_pid)
        try:
            run_recording(store, sampling_options, record_options, child, runtimes, runtime_remedy)
        except (OpstoreError, OSError) as error:
            if not child.has_started or child.poll_status() is not None:
                raise
            cause = error.strerror if isinstance(error, OSError) else error
            print_diagnostic(
                f"the recording in {store.path} failed: {cause}; waiting for {argv[0]} to end"
            )
            child.wait()
            return RECORDING_FAILED
        if child.poll_status() is None:
            print_diagnostic(f"the recording is over; waiting for {argv[0]} to end")
        return child.wait()


def run_recording(
    store: Store,
    sampling_options: SamplingOptions,
    record_options: RecordOptions,
    child: Child | None,
    runtimes: Runtimes,
    runtime_remedy: str,
) -> None:
    """Record to completion, printing the start message and the summary. Signals must be blocked."""
    with Recording(store, sampling_options, record_options, child, runtimes) as recording:
        recording.open()
        start_message = f"recording {recording.rotator.name}: {recording.describe_sampling()}"
        name = recording.run(
            on_start=lambda: print_diagnostic(start_message, *recording.event_set.warnings)
        )
    run_notes = []
    if child and child.totals and not (record_options.system_wide or sampling_options.pids):
        run_notes = [describe_run(child.totals, sampling_options.off_cpu)]
    if name:
        next_command = f"opannotate {shlex.quote(name)} {'--inclusive' if sampling_options.call_graph else '-s'}"
        if record_options.runtime_symbols:
            next_command += " --hide-native"
        if record_options.epoch_seconds:
            next_command = f"opstore trend {shlex.quote(f'{recording.rotator.stem}-*')}"
        print_summary(store, name, [*run_notes, f"next: {next_command}"], runtime_remedy)
    else:
        print_diagnostic(
            "no samples were taken, so no session was made. Run for longer, or raise -F.",
            *run_notes,
        )


def describe_run(run: RunTotals, has_off_cpu: bool) -> str:
    """Return the command's times and its share of time on CPU, with the remedy if that is low."""
    cpu_seconds = run.user + run.system
    share = cpu_seconds / (run.elapsed or 1)
    text = (
        f"{run.elapsed:.3f} s elapsed, {share:.0%} on CPU "
        f"({run.user:.3f} s user, {run.system:.3f} s system)"
    )
    is_low = share < _LOW_CPU_SHARE and run.elapsed - cpu_seconds > _MIN_WAIT_SECONDS
    return text + ": add --off-cpu to see where it waited" * (is_low and not has_off_cpu)


def print_summary(store: Store, name: str, notes: list[str], runtime_remedy: str) -> None:
    """Print the top symbols of session `name` to stderr, since stdout belongs to the command."""
    query = Query(Selection.parse_selectors(store, [f"session:{name}"]))
    execution = QueryExecution(resolve_query(query))
    table = report_symbols(execution, ["image"], SymbolFilter(), RowLimit(_SUMMARY_ROW_COUNT))
    render_table(table, "text", sys.stderr)
    sessions = execution.profile.sessions
    if general_note := describe_unnamed_runtime(sessions):
        table.notes = [note.removesuffix(general_note).removesuffix("; ") for note in table.notes]
        notes = [*notes, runtime_remedy and describe_unnamed_runtime(sessions, runtime_remedy)]
    print_diagnostic(*filter(None, [*table.notes, *notes]))


COMMAND = Command(
    run_record,
    "(-- COMMAND | -p PID | -a)",
    [
        NAME,
        LABEL,
        Option(
            "event",
            "what to count; `opstore events` lists them (default: cycles, else cpu-clock)",
            "EVENT",
            "e",
            repeats=True,
        ),
        Option("freq", "samples a second (default: 4000)", "HZ", "F", parse_count),
        Option("count", "take a sample every N events", "N", "c", parse_count),
        Option("stacks", "record stacks, by frame pointers", short="g"),
        Option(
            "call-graph",
            "record stacks by fp, lbr, or dwarf[,BYTES], which needs no frame pointers",
            "METHOD",
        ),
        Option("off-cpu", "also record how long threads wait, and where; implies -g"),
        Option("runtime-symbols", "name Python, Node.js and Java functions; implies -g"),
        Option(
            "pid",
            "sample running processes",
            "PID,...",
            "p",
            lambda text: [*map(parse_count, text.split(","))],
            repeats=True,
        ),
        Option("all-cpus", "sample the whole machine", short="a"),
        Option("cpu", "sample only on these CPUs, such as 0-3,8", "LIST", "C", parse_cpu_list),
        Option("cgroup", "sample only this cgroup", "PATH", "G"),
        Option("sample-cpu", "note each sample's CPU, as -a does"),
        Option(
            "delay", "begin to sample after this long", "DURATION", "D", parse_duration, default=0
        ),
        Option(
            "duration", "stop sampling after this long", "DURATION", convert=parse_positive_duration
        ),
        NO_IDLE,
        TIME_RESOLUTION,
        EPOCH_EVERY,
        Option(
            "keep",
            "remove this recorder's epochs when they are this old, such as 30d",
            "DURATION",
            convert=parse_retention_period,
        ),
        MAX_SIZE,
        Option("ring-size", "the size of each CPU's ring, such as 4M", "SIZE", "m", parse_size),
        *SEARCH_OPTIONS,
        STORE,
    ],
    "opstore record -g --name before -- ./app input.txt\n"
    "opstore record -a -F 99 --name host --epoch-every 10m --keep 30d",
    runs_program=True,
    failure_status=RECORDING_FAILED,
)
