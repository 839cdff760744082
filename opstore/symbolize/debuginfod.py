"""Files from debuginfod servers, through the cache that elfutils' client and gdb use."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
lazy import shutil
lazy import tempfile
lazy from http.client import HTTPException
lazy from urllib.error import HTTPError
lazy from urllib.request import urlopen

from opstore.binary.candidates import log_rejection
from opstore.binary.elf import MALFORMED, Elf, is_same_build_id
from opstore.errors import OpstoreError

_DEFAULT_TIMEOUT_SECONDS = 10
_CACHE_MISS_SECONDS = 600


def fetch_from_debuginfod(build_id: str, artifact: str) -> Iterator[Elf]:
    """Yield candidates for the `debuginfo` or `executable` of `build_id`, the cached one first.

    Without `DEBUGINFOD_URLS` there are none. The caller verifies and closes each candidate.
    """
    servers = os.environ.get("DEBUGINFOD_URLS", "").split()
    # A build-id may come from a stored session, and must not name another path.
    if not servers or not build_id or build_id.strip("0123456789abcdef"):
        return
    cache_path = os.path.join(_get_cache_directory(), build_id, artifact)
    if cached := Elf.open(cache_path):
        yield cached
    elif _is_recent_miss(cache_path):
        log_rejection("debuginfod cache", cache_path, "it records that no server has the file")
        return
    for server in _filter_servers(servers):
        if elf := _download_file(f"{server.rstrip('/')}/buildid/{build_id}/{artifact}"):
            if is_same_build_id(build_id, elf.build_id):
                _add_to_cache(elf, cache_path)
            yield elf


def _get_cache_directory() -> str:
    if directory := os.environ.get("DEBUGINFOD_CACHE_PATH"):
        return directory
    if os.path.isdir(directory := os.path.expanduser("~/.debuginfod_client_cache")):
        return directory
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache_home, "debuginfod_client")


def _is_recent_miss(cache_path: str) -> bool:
    """elfutils' client records a 404 as an empty file."""
    try:
        status = os.stat(cache_path)
    except OSError:
        return False
    return not status.st_size and time.time() - status.st_mtime < _CACHE_MISS_SECONDS


def _filter_servers(entries: list[str]) -> Iterator[str]:
    """Yield the URLs among `entries`. An `ima:` entry sets the policy for those after it."""
    policy = "ima:ignore"
    for entry in entries:
        if entry.startswith("ima:"):
            policy = entry
        elif policy == "ima:ignore":
            yield entry
        else:
            log_rejection(
                "debuginfod server", entry, f"opstore cannot check signatures for {policy}"
            )


def _get_timeout() -> float | None:
    text = os.environ.get("DEBUGINFOD_TIMEOUT")
    try:
        seconds = float(text or _DEFAULT_TIMEOUT_SECONDS)
    except ValueError:
        raise OpstoreError(f"DEBUGINFOD_TIMEOUT is {text!r}, not a number of seconds") from None
    return seconds if seconds > 0 else None


def _download_file(url: str) -> Elf | None:
    try:
        with urlopen(url, timeout=_get_timeout()) as response, tempfile.TemporaryFile() as download:
            shutil.copyfileobj(response, download)
            if getattr(response, "length", None):
                raise HTTPException(f"the response ends {response.length} bytes early")
            download.flush()
            return Elf(os.dup(download.fileno()), url)
    except HTTPError as response_error:
        log_rejection("debuginfod URL", url, f"HTTP status {response_error.code}")
        response_error.close()
    except (OSError, HTTPException, *MALFORMED) as error:
        log_rejection("debuginfod URL", url, repr(error))
    return None


def _add_to_cache(elf: Elf, cache_path: str) -> None:
    """A cache that cannot be written costs only speed."""
    with suppress(OSError):
        os.makedirs(directory := os.path.dirname(cache_path), 0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, delete_on_close=False) as file:
            file.writelines(elf.iter_chunks())
            file.close()
            os.rename(file.name, cache_path)
