"""What a recorder knows of JIT runtimes. It outlives the recording, as the command may."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

from opstore.recorder.event_set import PerfEventSet
from opstore.recorder.jit_processes import JitProcesses
from opstore.recorder.mapped_files import iter_mappings
from opstore.recorder.runtime_symbols import RuntimeSymbols

_POLL_SECONDS = 0.05


class Runtimes(ExitStack):
    """Owns the registry of JIT processes and, with `runtime_symbols`, the files that it causes."""

    def __init__(self, runtime_symbols: bool, log_message: Callable[[str], None]) -> None:
        super().__init__()
        self.processes = self.enter_context(closing(JitProcesses()))
        self.symbols: RuntimeSymbols | None = None
        if runtime_symbols:
            self.symbols = self.enter_context(closing(RuntimeSymbols(self.processes, log_message)))

    def request_jvm_maps(self) -> None:
        """With `runtime_symbols`, have each running JVM write its perf map."""
        if self.symbols:
            self.symbols.request_jvm_maps()

    def discard_exited(self) -> None:
        """Forget the processes that exited before the previous call, and left nothing to remove."""
        self.processes.discard_exited(self.symbols.has_files if self.symbols else lambda _: False)

    def adopt_event_set(self, event_set: PerfEventSet) -> None:
        """Take over the events of a recording that has ended, and close them.

        With `runtime_symbols` they first track mappings until this object is closed, since the
        command may start more runtimes, whose files must be removed too.
        """
        if not self.symbols:
            event_set.close()
            return
        self.callback(event_set.close)
        event_set.disable_events()
        stop_event = threading.Event()
        thread = threading.Thread(target=self._track_mappings, args=(event_set, stop_event))
        thread.start()
        self.callback(thread.join)
        self.callback(stop_event.set)

    def _track_mappings(self, event_set: PerfEventSet, stop_event: threading.Event) -> None:
        is_stopped = False
        while not is_stopped:
            is_stopped = stop_event.wait(_POLL_SECONDS)
            for mapping in iter_mappings(event_set.rings.drain_records(completely=True)):
                self.processes.add_mapping(mapping)
