"""The cache under $XDG_CACHE_HOME: private, bounded, checksummed and optional."""

import os
import stat

import pytest

from opstore import user_cache
from opstore.user_cache import get_file_identity, read_entry, write_entry


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "opstore"


def test_entry_is_private_and_found_only_by_its_key(cache_directory):
    write_entry(("table", 1), b"data")
    assert read_entry(("table", 1)) == b"data" and read_entry(("table", 2)) is None
    modes = [
        stat.S_IMODE(path.stat().st_mode) for path in (cache_directory, *cache_directory.iterdir())
    ]
    assert modes == [0o700, 0o600]


def test_large_entry_survives_its_deletion_while_in_use(cache_directory):
    write_entry(("table",), data := bytes(range(256)) * 4096)
    entry = read_entry(("table",))
    next(cache_directory.iterdir()).unlink()
    assert entry == data


def test_entry_with_any_changed_or_missing_byte_is_a_miss(cache_directory):
    write_entry(("table",), b"data")
    (path,) = cache_directory.iterdir()
    content = path.read_bytes()
    for index, byte in enumerate(content):
        for damaged in content[:index], content[:index] + bytes([byte ^ 1]) + content[index + 1 :]:
            path.write_bytes(damaged)
            assert read_entry(("table",)) is None


def test_directory_that_others_can_write_is_ignored(cache_directory):
    write_entry(("first",), b"data")
    cache_directory.chmod(0o777)
    write_entry(("second",), b"data")
    assert read_entry(("first",)) is None and len(list(cache_directory.iterdir())) == 1


def test_unwritable_cache_is_not_an_error(cache_directory):
    cache_directory.parent.write_text("a file")
    write_entry(("table",), b"data")
    assert read_entry(("table",)) is None


def test_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(user_cache, "MAX_BYTES", 100_000)
    monkeypatch.setattr(user_cache, "_BYTES_BETWEEN_TRIMS", 1)
    write_entry(("oldest",), bytes(10_000))
    os.utime(next(cache_directory.iterdir()), (0, 0))
    for index in range(30):
        write_entry((index,), bytes(10_000))
    assert 10_000 < sum(path.stat().st_size for path in cache_directory.iterdir()) <= 100_000
    assert read_entry(("oldest",)) is None


def test_overwritten_file_with_its_old_size_and_mtime_has_another_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(user_cache, "_SETTLING_NS", 0)
    path = tmp_path / "binary"
    path.write_bytes(b"old")
    old_status = path.stat()
    while path.stat().st_ctime_ns == old_status.st_ctime_ns:
        path.write_bytes(b"new")
        os.utime(path, ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert get_file_identity(path.stat()) != get_file_identity(old_status)
