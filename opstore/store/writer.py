"""Changing a store. Everything is staged privately, then published by one rename."""

import os
import shutil
import time
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
lazy from collections.abc import Iterator

from opstore.errors import OpstoreError, UsageError
from opstore.model.metadata import generate_id
from opstore.store.directory import LATEST_HINT, LIVE_SUFFIX, Store, get_invoking_user
from opstore.store.files import sync_directory, write_synced
from opstore.store.live import LiveSession
from opstore.store.live_writer import LiveWriter
from opstore.store.locks import WHOLE_STORE, BusyError, acquire_lock
from opstore.store.session_data import SessionData
from opstore.store.snapshot import Snapshot, encode_fast_snapshot

MAX_NAME_BYTES = 200
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "ceph", "9p", "afs", "lustre", "fuse.sshfs")


def check_name(name: str) -> None:
    """Raise `UsageError` unless `name` is a valid session name."""
    has_valid_length = 0 < len(os.fsencode(name)) <= MAX_NAME_BYTES
    if not has_valid_length or name[0] in ".-" or "/" in name or not name.isprintable():
        raise UsageError(
            f"{name!r} cannot name a session: use up to {MAX_NAME_BYTES} bytes of printable text, "
            "with no slash, and no dot or dash at the start"
        )


def is_network_filesystem(path: str) -> bool:
    """Return whether `path` is on a network file system, where LMDB is unsafe."""
    device = os.stat(path).st_dev
    device_number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        types = [
            line.split(" - ")[1].split()[0] for line in mounts if line.split()[2] == device_number
        ]
    return any(name in _NETWORK_FILE_SYSTEMS for name in types)


def _make_directories(path: str, mode: int = 0o777) -> None:
    """Create `path` and its parents. Under sudo, the invoking user owns each new directory."""
    if not os.path.exists(parent := os.path.dirname(path)):
        _make_directories(parent)
    os.makedirs(path, mode, exist_ok=True)
    with suppress(PermissionError):
        os.lchown(path, *get_invoking_user())


class StoreWriter(AbstractContextManager["StoreWriter"]):
    """Holds a staging directory and the store lock, which is exclusive if `exclusive`.

    With `lock_per_commit`, the caller holds the store lock per commit instead, with `lock_store`.
    """

    def __init__(
        self, store: Store, exclusive: bool = False, lock_per_commit: bool = False
    ) -> None:
        self.store = store
        self._lock_per_commit = lock_per_commit
        self._is_exclusive = exclusive
        self._lock_path = os.path.join(store.path, "lock")
        self._exit_stack = ExitStack()
        self._has_unsynced_removals = False
        self._pending_hint: str | None = None

    def __enter__(self) -> StoreWriter:
        with ExitStack() as exit_stack:
            self._create_store()
            if not self._lock_per_commit:
                exit_stack.enter_context(
                    acquire_lock(self._lock_path, WHOLE_STORE, shared=not self._is_exclusive)
                )
            self._remove_stale_staging_directories()
            staging_id = generate_id()
            exit_stack.enter_context(acquire_lock(self._lock_path, f"tmp/{staging_id}"))
            self.chown_to_store_owner(self._lock_path)
            self._staging_directory = os.path.join(self.store.path, "tmp", staging_id)
            os.mkdir(self._staging_directory, 0o700)
            self.chown_to_store_owner(self._staging_directory)
            exit_stack.callback(shutil.rmtree, self._staging_directory, ignore_errors=True)
            for entry in os.listdir(self.store.path) if self._is_exclusive else ():
                if entry.endswith(LIVE_SUFFIX):
                    self._finish_freezing(entry.removesuffix(LIVE_SUFFIX))
            exit_stack.callback(self.sync_removals)
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def lock_store(self, exclusive: bool = False) -> AbstractContextManager[None]:
        """Hold the store lock for one commit, so that a long recording does not block `gc`."""
        return acquire_lock(self._lock_path, WHOLE_STORE, shared=not exclusive, wait=not exclusive)

    def _create_store(self) -> None:
        path = self.store.path
        if not os.path.isdir(path):
            _make_directories(path, 0o700)
            with suppress(FileExistsError):
                write_synced(os.path.join(path, ".gitignore"), b"*\n")
            self.chown_to_store_owner(os.path.join(path, ".gitignore"))
        for name in ("tmp", "kept", "cache"):
            directory = os.path.join(path, name)
            with suppress(FileExistsError):
                os.mkdir(directory, 0o700)
                self.chown_to_store_owner(directory)
            if os.path.islink(directory) and name == "tmp":
                raise OpstoreError(f"{directory} must not be a symbolic link")

    def _remove_stale_staging_directories(self) -> None:
        staging_root = os.path.join(self.store.path, "tmp")
        for name in os.listdir(staging_root):
            # The store may be a directory with the user's own tmp/, so only our names are taken.
            if len(name) == len(generate_id()) and not name.strip("0123456789abcdef"):
                with suppress(BusyError), acquire_lock(self._lock_path, f"tmp/{name}", wait=False):
                    shutil.rmtree(os.path.join(staging_root, name), ignore_errors=True)

    def chown_to_store_owner(self, path: str) -> None:
        """When running as root, change the owner of `path` to the owner of the store."""
        if os.geteuid() == 0 and (owner := os.stat(self.store.path)).st_uid != 0:
            with suppress(PermissionError):
                os.lchown(path, owner.st_uid, owner.st_gid)

    def allocate_staging_path(self) -> str:
        """Return an unused path on the store's file system. It is removed when the writer exits."""
        return os.path.join(self._staging_directory, generate_id())

    @contextmanager
    def lock_session(self, name: str, wait: bool = True) -> Iterator[None]:
        """Lock the session `name`. Raises `OpstoreError` at once if it is being recorded."""
        check_name(name)
        if self.is_recording(name):
            raise OpstoreError(
                f"session {name} is being recorded. Stop the recorder, or run `opstore epoch`."
            )
        with acquire_lock(self._lock_path, f"session/{name}", wait=wait):
            self._finish_freezing(name)
            yield

    def _finish_freezing(self, name: str) -> None:
        """Remove the live session left by an interrupted freeze, if it has the snapshot's id."""
        frozen, live = self.store.get_frozen_path(name), self.store.get_live_path(name)
        if os.path.isfile(frozen) and os.path.isdir(live):
            with suppress(OpstoreError, FileNotFoundError):
                if Snapshot(name, frozen).metadata.id == LiveSession(name, live).metadata.id:
                    self._remove_directory(live)

    @contextmanager
    def lock_new_session(self, name: str | None, program: str = "") -> Iterator[str]:
        """Lock and yield an unused session name: `name`, or else PROGRAM-N."""
        if name is not None:
            self.check_name_available(name)
            with self.lock_session(name):
                self.check_name_available(name)
                yield name
            return
        prefix = "".join(char if char.isalnum() or char in "_+.-" else "_" for char in program[:40])
        prefix = prefix.lstrip(".-") or "profile"
        names = [
            existing for existing in self.store.list_names() if existing.startswith(f"{prefix}-")
        ]
        suffixes = [existing[len(prefix) + 1 :].partition("-")[0] for existing in names]
        number = max((int(text) for text in suffixes if text.isdecimal()), default=0)
        while True:
            number += 1
            with ExitStack() as exit_stack:
                try:
                    exit_stack.enter_context(
                        self.lock_session(name := f"{prefix}-{number}", wait=False)
                    )
                except BusyError, OpstoreError:
                    continue
                if name not in self.store:
                    yield name
                    return

    def lock_recording(self, name: str) -> AbstractContextManager[None]:
        """Mark the session `name` as being recorded, for the duration of the context."""
        return acquire_lock(self._lock_path, f"recording/{name}")

    def is_recording(self, name: str) -> bool:
        """Return whether a recorder holds the session `name`."""
        try:
            with acquire_lock(self._lock_path, f"recording/{name}", shared=True, wait=False):
                return False
        except BusyError:
            return True

    def check_name_available(self, name: str) -> None:
        """Raise `OpstoreError` if the session `name` exists."""
        if name in self.store:
            raise OpstoreError(
                f"session {name} exists. Choose another name, or run `opstore rm {name}` first."
            )

    def publish_session(self, name: str, session_data: SessionData) -> None:
        """Add a live session; on a network disk, where LMDB is unsafe, a frozen one."""
        if is_network_filesystem(self.store.path):
            self.publish_snapshot(name, encode_fast_snapshot(session_data))
            return
        LiveWriter.create(staged_path := self.allocate_staging_path(), session_data).close()
        for entry in os.listdir(staged_path):
            self.chown_to_store_owner(os.path.join(staged_path, entry))
        sync_directory(staged_path)
        self._rename_into_store(staged_path, self.store.get_live_path(name), None)
        self.mark_added(name)

    def publish_snapshot(self, name: str, data: bytes, added_at: int | None = None) -> None:
        """Add a snapshot. With `added_at`, replace a session and preserve its added time."""
        write_synced(staged_path := self.allocate_staging_path(), data)
        latest = self.store.read_latest_hint()
        was_frozen = os.path.isfile(self.store.get_frozen_path(name))
        self._rename_into_store(staged_path, self.store.get_frozen_path(name), added_at)
        if not was_frozen:
            self._remove_directory(self.store.get_live_path(name))
        if added_at is None:
            self.mark_added(name)
        else:
            self._write_latest_hint(latest)

    def mark_added(self, name: str) -> None:
        """Set the added time of session `name` to now, which makes it the latest."""
        now = time.time_ns()
        os.utime(self.store.find_session_path(name) or "", ns=(now, now))
        self._write_latest_hint(name)

    def rename_session(self, old_name: str, new_name: str) -> None:
        """Rename a session durably. The caller holds the locks of both names."""
        path = self.store.find_session_path(old_name) or ""
        latest = self.store.read_latest_hint()
        os.rename(path, os.path.join(self.store.path, new_name + os.path.splitext(path)[1]))
        sync_directory(self.store.path)
        self._write_latest_hint(new_name if latest == old_name else latest)

    def remove_session(self, name: str) -> None:
        """Remove a session. An exclusive writer defers `sync_removals` until it exits."""
        if not self._has_unsynced_removals:
            self._pending_hint = self.store.read_latest_hint()
        self._has_unsynced_removals = True
        self._remove_directory(self.store.get_live_path(name))
        with suppress(FileNotFoundError):
            os.unlink(self.store.get_frozen_path(name))
        if not self._is_exclusive:  # A deferred hint could overwrite that of a concurrent writer.
            self.sync_removals()

    def sync_removals(self) -> None:
        """Make all removals so far durable, with one directory sync and one write of the hint."""
        if self._has_unsynced_removals:
            self._has_unsynced_removals = False
            sync_directory(self.store.path)
            self._write_latest_hint(self._pending_hint)

    def _rename_into_store(self, staged_path: str, path: str, added_at: int | None) -> None:
        self.chown_to_store_owner(staged_path)
        if added_at is not None:
            os.utime(staged_path, ns=(added_at, added_at))
        os.rename(staged_path, path)
        sync_directory(self.store.path)

    def _remove_directory(self, directory: str) -> None:
        if os.path.isdir(directory):
            os.rename(directory, staged_path := self.allocate_staging_path())
            shutil.rmtree(staged_path, ignore_errors=True)

    def _write_latest_hint(self, latest: str | None) -> None:
        """Cache the name of the latest session for readers. A failure to write it is ignored."""
        self._pending_hint = latest
        with suppress(OSError):
            hint_text = f"{os.stat(self.store.path).st_mtime_ns} {latest or '/'}"
            staged_path = self.allocate_staging_path()
            with open(os.open(staged_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as hint:
                hint.write(os.fsencode(hint_text))
            self.chown_to_store_owner(staged_path)
            os.rename(staged_path, os.path.join(self.store.path, LATEST_HINT))
