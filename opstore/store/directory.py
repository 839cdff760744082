"""The store: a directory in which each session is a file. Finding it, and reading from it."""

import os

from opstore.errors import NoMatchError
lazy from opstore.store.live import LiveSession
lazy from opstore.store.session import Session
lazy from opstore.store.snapshot import Snapshot

STORE_NAME = "opstore_data"
FROZEN_SUFFIX = ".opsnap"
LIVE_SUFFIX = ".oplive"
LATEST_HINT = "cache/latest"


def get_invoking_user() -> tuple[int, int]:
    """Return the user and group that opstore works for: under sudo, whoever ran sudo."""
    if os.geteuid() == 0 and "SUDO_UID" in os.environ:
        return int(os.environ["SUDO_UID"]), int(os.environ.get("SUDO_GID", -1))
    return os.geteuid(), -1


def is_content_hash(text: object) -> bool:
    """Return whether `text` is a SHA-256 in lowercase hex."""
    return isinstance(text, str) and len(text) == 64 and not text.strip("0123456789abcdef")


def _find_nearest_store() -> str:
    directory = working_directory = os.getcwd()
    while True:
        path = os.path.join(directory, STORE_NAME)
        # Any user can create /tmp/opstore_data, so another user's directory is skipped.
        if os.path.isdir(path) and os.lstat(path).st_uid in (os.geteuid(), get_invoking_user()[0]):
            return path
        parent = os.path.dirname(directory)
        if parent == directory:
            return os.path.join(working_directory, STORE_NAME)
        directory = parent


class Store:
    """Read access to the store at `path`, else `$OPSTORE_DIR`, else the nearest `opstore_data`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = os.path.abspath(path or os.environ.get("OPSTORE_DIR") or _find_nearest_store())

    def get_frozen_path(self, name: str) -> str:
        """Return the path of the snapshot `name`, whether or not it exists."""
        return f"{self.path}/{name}{FROZEN_SUFFIX}"

    def get_live_path(self, name: str) -> str:
        """Return the path of the live session `name`, whether or not it exists."""
        return f"{self.path}/{name}{LIVE_SUFFIX}"

    def get_blob_path(self, content_hash: str) -> str:
        """Return the path of the blob `content_hash`, whether or not it exists."""
        return f"{self.path}/kept/{content_hash}"

    def find_blob(self, content_hash: str) -> str | None:
        """Return the path of the blob `content_hash`, or None if it is not stored."""
        path = self.get_blob_path(content_hash)
        return path if is_content_hash(content_hash) and os.path.isfile(path) else None

    def find_session_path(self, name: str) -> str | None:
        """Return the path of session `name`, or None. A snapshot takes precedence."""
        if "/" in name or name.startswith("."):
            return None
        if os.path.isfile(path := self.get_frozen_path(name)):
            return path
        return path if os.path.isdir(path := self.get_live_path(name)) else None

    def __contains__(self, name: str) -> bool:
        # Looking twice finds a session that is frozen between the first two probes.
        return bool(self.find_session_path(name) or self.find_session_path(name))

    def list_names(self) -> list[str]:
        """Return the session names, sorted."""
        if not os.path.isdir(self.path):
            return []
        with os.scandir(self.path) as entries:
            names = {
                entry.name[: -len(FROZEN_SUFFIX)]
                for entry in entries
                if (entry.name.endswith(FROZEN_SUFFIX) and entry.is_file())
                or (entry.name.endswith(LIVE_SUFFIX) and entry.is_dir())
            }
        return sorted(name for name in names if name and name[0] != ".")

    def get_added_time(self, name: str) -> int:
        """Return when samples were last added, in ns: the modification time of the session."""
        try:
            return os.stat(self.find_session_path(name) or "").st_mtime_ns
        except FileNotFoundError:
            return 0

    def list_names_by_added_time(self) -> list[str]:
        """Return the session names, ordered by `get_added_time`."""
        return sorted(self.list_names(), key=self.get_added_time)

    def find_latest_name(self) -> str:
        """Return the session that most recently received samples. Raises `NoMatchError`."""
        if name := self.read_latest_hint():
            return name
        if not (names := self.list_names()):
            raise NoMatchError(
                f"there are no sessions in {self.path}. "
                "Make one with `opstore record -- COMMAND` or `opstore import perf.data`."
            )
        return max(names, key=self.get_added_time)

    def read_latest_hint(self) -> str | None:
        """Return the cached name of the latest session, unless the directory has changed since."""
        try:
            with open(f"{self.path}/{LATEST_HINT}", "rb") as hint:
                hinted_mtime, _, name = os.fsdecode(hint.read()).partition(" ")
            mtime = os.stat(self.path).st_mtime_ns
        except OSError:
            return None
        # A file system with coarse times cannot show that nothing changed.
        return name if hinted_mtime == str(mtime) and mtime % 10**7 and name in self else None

    def open_session(self, name: str) -> Session:
        """Open the session `name`. Raises `NoMatchError`."""
        for _ in range(2 if "/" not in name else 0):
            try:
                return Snapshot(name, self.get_frozen_path(name))
            except FileNotFoundError, IsADirectoryError:
                pass
            if os.path.isdir(self.get_live_path(name)):
                try:
                    return LiveSession(name, self.get_live_path(name))
                except FileNotFoundError as error:
                    if os.path.isdir(self.get_live_path(name)):
                        raise NoMatchError(f"{error.filename} is missing") from error
        raise NoMatchError.from_candidates("session", name, self.list_names())
