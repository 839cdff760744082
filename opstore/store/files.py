"""Atomic and durable file writes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO
lazy import ctypes

from opstore.errors import OpstoreError
from opstore.store.directory import get_invoking_user


def sync_directory(path: str) -> None:
    """Make the entries of the directory `path` durable."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_file_system(path: str) -> None:
    """Sync the file system of `path` with one call of syncfs, which `os` does not provide."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    finally:
        os.close(descriptor)


def write_synced(path: str, data: bytes) -> None:
    """Create the private file `path` with `data`, and sync it."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def check_overwrite(path: str, force: bool) -> None:
    """Raise `OpstoreError` if `path` is an existing file and `force` is false."""
    if os.path.isfile(path) and not force:
        raise OpstoreError(f"{path} exists. Choose another name, or add --force to replace it.")


@contextmanager
def open_output_file(path: str, force: bool = False) -> Iterator[BinaryIO]:
    """Open `path` for writing, or stdout for `-`. A file is private, and appears atomically."""
    check_overwrite(path, force)
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        with open(1 if path == "-" else path, "wb", closefd=path != "-") as stream:
            yield stream
        return
    directory = os.path.dirname(os.path.abspath(path))
    try:
        descriptor, temporary_path = tempfile.mkstemp(".partial", ".opstore-", directory)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        with suppress(PermissionError):  # vfat has no owners.
            os.chown(temporary_path, *get_invoking_user())
        check_overwrite(path, force)
        os.rename(temporary_path, path)
        sync_directory(directory)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary_path)
