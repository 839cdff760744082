"""Calling a function in several processes, for work that is mostly Python code."""

import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function(item)` for each item: the first in this process, the others in one each.

    The arguments must be picklable, and `function` must have no side effects. A call that fails
    in its process is repeated in this one, which raises its exception.
    """
    with ExitStack() as exit_stack:
        connections = [exit_stack.enter_context(_start_call(function, item)) for item in items[1:]]
        results = [function(item) for item in items[:1]]
        for item, connection in zip(items[1:], connections, strict=True):
            try:
                results.append(connection.recv())
            except EOFError, OSError:
                results.append(function(item))
        return results


@contextmanager
def _start_call[Item](function: Callable[[Item], object], item: Item) -> Iterator[Connection]:
    """Yield the connection on which the result arrives. It closes with none if the call fails."""
    # A forked child would share the open LMDB transactions of this process.
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    # Unpickling imports modules, and `start` would wait for that.
    call = pickle.dumps((function, item))
    process = context.Process(target=_send_result, args=(call, sender), daemon=True)
    with receiver:
        # `OSError` means that no process can be started, which leaves the call to this one.
        with sender, _exclude_working_directory(), suppress(OSError):
            process.start()
        try:
            yield receiver
        finally:
            if process.pid:
                process.kill()
                process.join()


@contextmanager
def _exclude_working_directory() -> Iterator[None]:
    """Keep new interpreters, which run as `python -c`, from importing the user's files."""
    os.putenv("PYTHONSAFEPATH", "1")
    try:
        yield
    finally:
        os.putenv("PYTHONSAFEPATH", os.environ.get("PYTHONSAFEPATH", ""))


def _send_result(call: bytes, sender: Connection) -> None:
    with sender, suppress(Exception, KeyboardInterrupt):
        function, item = pickle.loads(call)
        sender.send(function(item))
