"""The Unix socket through which other commands reach a recorder, in its staging directory."""

import fcntl
import glob
import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from opstore.errors import OpstoreError
from opstore.store.directory import Store
lazy from opstore.store.writer import StoreWriter

_SUFFIX = ".control"
_COMMIT_REQUEST = "commit"
_COMMIT_TIMEOUT_SECONDS = 0.5


@contextmanager
def _open_short_path(path: str) -> Iterator[str]:
    """Yield an alias of `path` that fits the 107-byte limit of a socket address."""
    directory_descriptor = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory_descriptor}/{os.path.basename(path)}"
    finally:
        os.close(directory_descriptor)


class ControlSocket:
    """A listening socket that raises SIGIO in the recorder when a client connects."""

    def __init__(self, writer: StoreWriter, name: str) -> None:
        path = writer.allocate_staging_path()
        self._socket = socket.socket(socket.AF_UNIX)
        with suppress(OSError):  # A file system without sockets can still be recorded to.
            with open(f"{path}.name", "w") as file:
                file.write(name)
            with _open_short_path(path + _SUFFIX) as address:
                self._socket.bind(address)
            writer.chown_to_store_owner(f"{path}.name")
            writer.chown_to_store_owner(path + _SUFFIX)
            self._socket.listen()
        fcntl.fcntl(self._socket, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._socket, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def serve_requests(
        self, end_epoch: Callable[[dict[str, str]], str | None], commit_samples: Callable[[], None]
    ) -> None:
        """Answer each pending request with `commit_samples`, or with `end_epoch` of its labels."""
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                return
            with connection:
                try:
                    connection.settimeout(1)
                    request = json.loads(connection.recv(1 << 16))
                    if request == _COMMIT_REQUEST:
                        handle_request: Callable[[], str | None] = commit_samples
                    else:
                        labels = {str(key): str(value) for key, value in request.items()}
                        handle_request = partial(end_epoch, labels)
                except OSError, ValueError, AttributeError:
                    continue
                response = json.dumps(handle_request()).encode()
                with suppress(OSError):
                    connection.sendall(response)

    def close(self) -> None:
        self._socket.close()


def _iter_sockets(store: Store) -> Iterator[tuple[str, str]]:
    """Yield the recorder's name and the path of each socket in `store`, stale ones included."""
    for path in glob.glob(f"{glob.escape(store.path)}/tmp/*/*{_SUFFIX}"):
        with suppress(OSError), open(path.removesuffix(_SUFFIX) + ".name") as file:
            yield file.read(), path


def _connect_to_recorders(store: Store, exit_stack: ExitStack) -> dict[str, socket.socket]:
    """Return a connection for each running recorder, by name."""
    recorders = {}
    for name, path in _iter_sockets(store):
        with suppress(OSError), _open_short_path(path) as address:
            connection = exit_stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(address)
            recorders[name] = connection
    return recorders


def request_commit(store: Store, session_name: str) -> None:
    """Ask the recorder of `session_name` to commit, and wait briefly. It may be unreachable."""
    for name, path in _iter_sockets(store):
        if name in (session_name, session_name.rpartition("-")[0]):
            with (
                suppress(OSError),
                _open_short_path(path) as address,
                socket.socket(socket.AF_UNIX) as connection,
            ):
                connection.settimeout(_COMMIT_TIMEOUT_SECONDS)
                connection.connect(address)
                connection.sendall(json.dumps(_COMMIT_REQUEST).encode())
                connection.recv(1 << 16)


def request_epoch(store: Store, name: str | None, labels: dict[str, str]) -> str | None:
    """Make recorder `name` freeze its current epoch. Return the session name, or None if empty."""
    with ExitStack() as exit_stack:
        recorders = _connect_to_recorders(store, exit_stack)
        if not recorders:
            raise OpstoreError(f"no recorder is running in {store.path}")
        if name is None and len(recorders) == 1:
            [name] = recorders
        if name not in recorders:
            running_names = ", ".join(sorted(recorders))
            raise OpstoreError(f"choose a recorder with --name. These are running: {running_names}")
        connection = recorders.pop(name)
        for other_connection in recorders.values():
            other_connection.close()
        with suppress(ConnectionError):
            connection.sendall(json.dumps(labels).encode())
            if response := connection.recv(1 << 16):
                session_name: str | None = json.loads(response)
                return session_name
        raise OpstoreError(f"recorder {name} stopped before it answered")
