"""Records a `with` block of the calling process."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from opstore.api import reports
from opstore.api.recorder_messages import receive_message
from opstore.api.runtime_symbols import enable_runtime_symbols
from opstore.errors import OpstoreError
from opstore.store.directory import Store


class Recorded:
    """A handle to the session that `record` writes."""

    def __init__(self, name: str, store: Store) -> None:
        self.name = name
        self._store = store

    def open(self) -> reports.Profile:
        """Return the profile of the samples committed so far."""
        return reports.open(f"session:{self.name}", store=self._store.path)


@contextmanager
def record(
    name: str | None = None,
    *,
    events: reports.Names = (),
    frequency: int | None = None,
    period: int | None = None,
    stacks: bool | str = False,
    off_cpu: bool = False,
    runtime_symbols: bool = False,
    time_resolution: float | str | None = None,
    labels: Mapping[str, str] = {},
    store: reports.Path | None = None,
) -> Iterator[Recorded]:
    """Sample this process and its new children for the length of a `with` block.

    `off_cpu` adds the time that threads wait. `runtime_symbols` names the Python functions that
    the block calls, and those of the runtimes that it starts. `time_resolution` is in seconds, or
    is text as for `--time-resolution`.

    The recorder is a separate process, so it neither appears in the profile nor needs the GIL.
    If it fails, `OpstoreError` is raised on entry to the block or on exit from it.
    """
    session_store = Store(store)
    options = [f"--pid={os.getpid()}", f"--store={session_store.path}"]
    options += [f"--event={event}" for event in reports.normalize_names(events)]
    options += [f"--label={key}={value}" for key, value in labels.items()]
    options += ["--off-cpu"] * off_cpu + ["--runtime-symbols"] * runtime_symbols
    if time_resolution is not None:
        text = time_resolution if isinstance(time_resolution, str) else f"{time_resolution:.9f}s"
        options.append(f"--time-resolution={text}")
    call_graph = "fp" if stacks is True else stacks or None
    option_values = {"name": name, "freq": frequency, "count": period, "call-graph": call_graph}
    options += [
        f"--{option}={value}" for option, value in option_values.items() if value is not None
    ]
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, encoding="ascii") as pipe:
        try:
            recorder = _spawn_recorder(write_descriptor, options)
        finally:
            os.close(write_descriptor)
        with recorder:
            try:
                message = receive_message(pipe)
            except BaseException:  # After a KeyboardInterrupt, the recorder must not keep running.
                recorder.terminate()
                raise
            if has_started := "started" in message:
                try:
                    with (
                        enable_runtime_symbols(call_graph or "")
                        if runtime_symbols
                        else nullcontext()
                    ):
                        yield Recorded(message["started"], session_store)
                finally:
                    recorder.terminate()
                message = receive_message(pipe)
    if "failed" in message:
        raise OpstoreError(message["failed"])
    if recorder.returncode or not has_started:
        raise OpstoreError(f"the recorder exited unexpectedly with status {recorder.returncode}")


def _spawn_recorder(pipe_descriptor: int, options: list[str]) -> subprocess.Popen[bytes]:
    # Without the limit, importing numpy would start a thread for each core.
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "opstore.cli.record_worker", str(pipe_descriptor), *options],
        stdin=subprocess.DEVNULL,
        pass_fds=[pipe_descriptor],
        env=os.environ | variables,
        start_new_session=True,
    )
