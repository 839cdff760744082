"""Has the calling interpreter, and the runtimes that it starts, describe their generated code."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from opstore.errors import OpstoreError
from opstore.recorder.runtime_environment import build_runtime_variables


@contextmanager
def enable_runtime_symbols(call_graph: str) -> Iterator[None]:
    """Set the runtimes' variables for a `with` block, and activate Python's stack trampoline.

    The trampoline stays active: CPython 3.15.1 crashes at exit if it was activated repeatedly.
    """
    with ExitStack() as stack:
        if not sys.is_stack_trampoline_active():
            _activate_trampoline(uses_jitdump=call_graph.startswith("dwarf"))
        for name, value in build_runtime_variables(os.environ, call_graph).items():
            stack.callback(_restore_variable, name, os.environ.get(name), value)
            os.environ[name] = value
        yield


def _activate_trampoline(uses_jitdump: bool) -> None:
    pid = os.getpid()
    path = f"/tmp/jit-{pid}.dump" if uses_jitdump else f"/tmp/perf-{pid}.map"
    is_new_file = not os.path.lexists(path)
    try:
        sys.activate_stack_trampoline("perf_jit" if uses_jitdump else "perf")
    except ValueError as error:
        raise OpstoreError(
            f"runtime_symbols is not available in this interpreter: {error}"
        ) from None
    if is_new_file:
        # The interpreter keeps the file open, and appends to it in a later block.
        atexit.register(_remove_file, path, pid)


def _remove_file(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits the exit handlers.
        with suppress(OSError):
            os.unlink(path)


def _restore_variable(name: str, old_value: str | None, set_value: str) -> None:
    if os.environ.get(name) != set_value:
        return  # The block has changed it.
    if old_value is None:
        del os.environ[name]
    else:
        os.environ[name] = old_value
