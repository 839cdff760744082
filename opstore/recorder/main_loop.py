"""The recorder's main loop: saves samples each second until the target exits or a signal arrives."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from math import inf

from opstore.maintenance.retention import Retention
from opstore.model.metadata import OFF_CPU_EVENT, SessionMetadata, generate_id
from opstore.model.time_axis import create_time_axis
from opstore.perf.abi import Flag
from opstore.recorder import procfs
from opstore.recorder.child import Child
from opstore.recorder.control import ControlSocket
from opstore.recorder.event_set import PerfEventSet
from opstore.recorder.journaling import Journaler
from opstore.recorder.live_converter import LiveConverter, RecordBatch
from opstore.recorder.ring_reader import RingBufferReader
from opstore.recorder.rotation import SessionRotator
from opstore.recorder.runtimes import Runtimes
from opstore.recorder.sampling_options import SamplingOptions
from opstore.recorder.signals import STOP_SIGNALS, wait_for_signal, wake_main_thread
from opstore.store.directory import Store
from opstore.store.writer import StoreWriter
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.unwind.unwinder import Unwinder

_FLUSH_SECONDS = 1.0


@dataclass
class RecordOptions:
    """The name, schedule and retention of a recording. Times are in seconds."""

    log_message: Callable[[str], None]
    """Receives a line for each removal by `retention`, unreadable session and unsampled CPU."""
    system_wide: bool = False
    name: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    delay: float = 0
    duration: float | None = None
    epoch_seconds: float | None = None
    time_resolution: float | None = None
    """The length of an interval. None is the default, and 0 keeps no times."""
    retention: Retention | None = None
    search_paths: SymbolSearchPaths = field(default_factory=SymbolSearchPaths)
    runtime_symbols: bool = False


class Recording(ExitStack):
    """Owns the resources of one recording. Call `open`, then `run`, with signals blocked."""

    def __init__(
        self,
        store: Store,
        sampling_options: SamplingOptions,
        options: RecordOptions,
        child: Child | None,
        runtimes: Runtimes | None = None,
    ) -> None:
        super().__init__()
        self._runtimes = runtimes or self.enter_context(
            Runtimes(options.runtime_symbols, options.log_message)
        )
        if child and not (options.system_wide or sampling_options.pids):
            sampling_options = replace(sampling_options, pids=[child.pid], starts_at_exec=True)
        self._store, self._sampling_options, self._options, self._child = (
            store,
            sampling_options,
            options,
            child,
        )
        self._stop_request_count = 0

    def open(self) -> None:
        """Open the events, lock the session name and start the ring reader thread."""
        options = self._options
        self.event_set = PerfEventSet(self._sampling_options, at_exec=not options.delay)
        self.callback(self._runtimes.adopt_event_set, self.event_set)
        processes = self._runtimes.processes
        if not self._sampling_options.starts_at_exec:
            # A process may exit right after its first mapping, and no record has its start time.
            for pid in self._sampling_options.pids or procfs.list_pids():
                processes.inspect_process(procfs.read_tgid(pid))
        converter = LiveConverter(self.event_set, processes.add_mapping)
        self._converter = self.enter_context(closing(converter))
        converter.host.find_process_info = processes.find_process_info
        writer = self.enter_context(StoreWriter(self._store, lock_per_commit=True))
        rotator = SessionRotator(
            writer,
            options.name,
            self._build_metadata(),
            converter.host,
            options.search_paths,
            options.retention,
            options.log_message,
            create_time_axis(options.time_resolution, options.epoch_seconds),
        )
        self.rotator = self.enter_context(closing(rotator))
        self._journaler = self.enter_context(closing(Journaler(converter, rotator, self._store)))
        self._control = self.enter_context(closing(ControlSocket(writer, rotator.stem)))
        self._unwinder = Unwinder(
            lambda image: rotator.open_image_files(image, converter.mapped_files.attach_descriptors)
        )
        # Load kernel symbols before the workload starts: they dominate the first commit's cost.
        for image in converter.tasks.mapped_images.images:
            if image.kind == "kernel":
                rotator.open_image_files(image, converter.mapped_files.attach_descriptors)
        self._ring_reader = RingBufferReader(converter, wake_main_thread)
        self._ring_reader.start()
        self.callback(self._ring_reader.stop_thread)

    def describe_sampling(self) -> str:
        """Return the events and their rates as text for the start message."""
        rates = []
        # The first event only tracks maps and forks.
        for event, attr in list(
            zip(self.event_set.events, self.event_set.attr_table.attrs, strict=True)
        )[1:]:
            if event == OFF_CPU_EVENT:
                rates.append("off-CPU time")
            elif attr.flags & Flag.FREQ:
                rates.append(f"{event.name} at {attr.period:,} Hz")
            else:
                rates.append(f"every {attr.period:,} {event.name}")
        return ", ".join(rates) + (", with stacks" if self._sampling_options.call_graph else "")

    def run(self, on_start: Callable[[], None]) -> str | None:
        """Record to completion. Return the last session's name, or None if there were no samples.

        `on_start` is called once, before the command is executed.
        """
        self._runtimes.request_jvm_maps()
        if not self._options.delay:
            self._start_sampling(self._sampling_options.starts_at_exec)
        on_start()
        self.event_set.warnings.clear()
        if self._child:
            self._child.start()
        self._run_flush_loop()
        end_time, end_clock_time = time.time(), time.monotonic_ns()
        self.event_set.disable_events()
        self._commit_last_samples(end_clock_time)
        self._runtimes.request_jvm_maps()
        run_totals = (
            self._child.totals if self._child and self._sampling_options.starts_at_exec else None
        )
        return self.rotator.finish_recording(self._converter.get_counters(), end_time, run_totals)

    def _start_sampling(self, at_exec: bool) -> None:
        if not at_exec:
            self.event_set.enable_events()
        self.rotator.begin_epoch()
        if self._converter.switches:
            self._converter.switches.start_tracking(at_exec)

    def _run_flush_loop(self) -> None:
        options, now = self._options, time.monotonic()
        epoch_seconds = options.epoch_seconds or inf
        start_deadline = now + (options.delay or inf)
        flush_deadline = now + _FLUSH_SECONDS
        epoch_deadline = now + options.delay + epoch_seconds
        end_deadline = now + options.delay + (options.duration or inf)
        while not self._has_ended() and (now := time.monotonic()) < end_deadline:
            if now >= start_deadline:
                self._start_sampling(at_exec=False)
                start_deadline = inf
            if now >= epoch_deadline:
                self._end_epoch({})
                epoch_deadline = max(epoch_deadline + epoch_seconds, time.monotonic())
                flush_deadline = now + _FLUSH_SECONDS
            if now >= flush_deadline:
                if not self._journaler.append_batches(batches := self._ring_reader.take_batches()):
                    self._commit_batches(batches)
                flush_deadline = now + _FLUSH_SECONDS
            while self.event_set.warnings:
                options.log_message(self.event_set.warnings.pop(0))
            self._control.serve_requests(self._end_epoch, self._commit_pending_samples)
            signal_info = wait_for_signal(
                min(start_deadline, flush_deadline, epoch_deadline, end_deadline) - time.monotonic()
            )
            if signal_info.si_signo == signal.SIGIO:  # A batch is full, or a client connected.
                flush_deadline = 0
            elif signal_info.si_signo in STOP_SIGNALS:
                self._stop_request_count += not self._child or self._child.forward_signal(
                    signal_info
                )

    def _has_ended(self) -> bool:
        if self._child:
            # A command is recorded while it shuts down, until a second stop request.
            return self._child.poll_status() is not None or self._stop_request_count > 1
        pids = self._sampling_options.pids
        have_exited = bool(pids) and not any(map(procfs.is_running, pids))
        return have_exited or self._stop_request_count > 0

    def _commit_pending_samples(self) -> None:
        self._commit_batches(self._ring_reader.take_batches())

    def _commit_last_samples(self, end_time: int) -> None:
        """Store the rest of an epoch. `end_time`, on the samples' clock, ends every open wait."""
        batches = self._ring_reader.take_batches(completely=True)
        batches[-1].ends_epoch = True
        for batch in batches:
            batch.complete_time = min(batch.complete_time, end_time)
        self._commit_batches(batches)
        self._journaler.close()

    def _commit_batches(self, batches: list[RecordBatch]) -> None:
        """Store the journal's samples and those of `batches`, which is emptied to free memory."""
        converter = self._converter
        complete_time, file_versions = batches[-1].complete_time, batches[-1].file_versions
        blocks = []
        while batches:
            sample_converters = converter.create_converters(
                batches.pop(0), self._unwinder, self.rotator.time_axis
            )
            blocks += [sample_converter.convert_samples() for sample_converter in sample_converters]
        self.rotator.commit_blocks(
            blocks, converter.mapped_files.attach_descriptors, converter.get_counters()
        )
        self._journaler.mark_committed(complete_time, file_versions)

    def _end_epoch(self, labels: dict[str, str]) -> str | None:
        end_time = time.time()
        self._commit_last_samples(time.monotonic_ns())
        self._runtimes.request_jvm_maps()
        name = self.rotator.rotate_epoch(labels, self._converter.get_counters(), end_time)
        self._runtimes.discard_exited()
        return name

    def _build_metadata(self) -> SessionMetadata:
        options, pids, uname = self._options, self._sampling_options.pids, os.uname()
        program = procfs.read_comm(pids[0]) if pids else "system"
        if self._child and self._sampling_options.starts_at_exec:
            program = os.path.basename(self._child.program)
        return SessionMetadata(
            generate_id(),
            labels=frozendict(options.labels),
            host=uname.nodename,
            kernel=uname.release,
            arch=uname.machine,
            cpu=procfs.read_cpu_model(),
            program=program,
            calls="stacks" if self._sampling_options.call_graph else "",
        )
