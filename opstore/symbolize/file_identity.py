"""Comparing a file with what a recording says about a mapping, apart from the build-id."""

import os
import struct
import sys
from collections.abc import Callable
from functools import cache
lazy import ctypes
lazy import fcntl

from opstore.binary.elf import Elf
from opstore.binary.elf_headers import PT_LOAD
from opstore.model.host import RecordingHost
from opstore.model.image import Image
from opstore.symbolize.injected import has_injected_extent, is_injected_path
lazy from opstore.symbolize.recording_clock import estimate_mapping_time, is_long_before_mapping

# File times come from a coarser clock than samples do.
CLOCK_TOLERANCE_NS = 10_000_000
_FS_IOC_GETVERSION = 0x80087601
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_PAGE_SIZES = {1 << 12, 1 << 14, 1 << 16, os.sysconf("SC_PAGE_SIZE")}
PACKAGE_DIRECTORIES = ("/usr/bin/", "/usr/sbin/", "/usr/lib", "/bin/", "/sbin/", "/lib", "/nix/")
MODIFIED = "it changed after it was recorded"


def explain_identity_mismatch(elf: Elf, image: Image, host: RecordingHost) -> str:
    """Return "" if `elf` is the inode that was mapped and has not changed since, else the reason.

    An overwrite keeps the inode and its generation, and `cp -p` also sets an old mtime, so the ctime
    decides. It must precede the mapping, unless the file was never written after its creation.
    """
    status = elf.status
    if image.mapping.mtime is not None:
        return "" if int(status.st_mtime) == image.mapping.mtime else MODIFIED
    inode, generation = image.mapping.inode or (0, 0)
    if not inode or not host.is_this_host():
        return "it has no recorded build-id, and no inode of this machine identifies it"
    if not has_recorded_inode(elf, image) or explain_layout_mismatch(elf, image):
        return MODIFIED
    if is_injected_path(image.name):
        # Perf dates the mapping back, but writes the file before it completes its output.
        return "" if status.st_ctime_ns <= host.ended_at + CLOCK_TOLERANCE_NS else MODIFIED
    born_at = read_birth_time(elf.descriptor)
    is_same_inode = _read_inode_generation(elf) == generation
    is_packaged = _is_packaged(elf, born_at)
    if is_same_inode and (is_packaged or 0 <= status.st_ctime_ns - born_at <= CLOCK_TOLERANCE_NS):
        return ""
    mapped_born_at = born_at if is_same_inode else 0
    if is_long_before_mapping(status.st_ctime_ns, image, host, mapped_born_at):
        return ""
    earliest, latest = estimate_mapping_time(image, host, mapped_born_at)
    if status.st_ctime_ns <= earliest + CLOCK_TOLERANCE_NS:
        return ""
    if is_packaged and (born_at or status.st_ctime_ns) <= latest:
        return ""
    if status.st_mtime_ns > latest:
        return MODIFIED
    if status.st_ctime_ns > latest:
        return "its ctime is later than the recording, so it may have been overwritten"
    return "it has no recorded build-id, and the recording cannot be dated against its ctime"


def explain_layout_mismatch(elf: Elf, image: Image) -> str:
    """Return "" if loading `elf` could produce the recorded mapping, else the reason."""
    if not image.mapping.extent:
        return ""
    offset, size = image.mapping.extent
    if is_injected_path(image.name) and has_injected_extent(elf, offset, size):
        return ""
    offset -= elf.member_offset
    segments = [entry for entry in elf.program_headers if entry.p_type == PT_LOAD]
    for page_size in _PAGE_SIZES:
        for index, segment in enumerate(segments):
            start = segment.p_offset // page_size * page_size
            sizes = [segment.p_filesz, segment.p_memsz]
            if not index:  # The loader reserves the range of all segments with the first one.
                sizes.append(segments[-1].p_vaddr + segments[-1].p_memsz - segment.p_vaddr)
            ends = [-(-(segment.p_offset + length) // page_size) * page_size for length in sizes]
            if offset == start and offset + size in ends:
                return ""
            # A running process may have split the mapping before perf read it from /proc.
            is_part = start <= offset and offset + size <= ends[1]
            if is_part and image.mapping.predates_recording:
                return ""
    return f"none of its load segments maps {size:#x} bytes at offset {offset:#x}, as recorded"


def has_recorded_inode(elf: Elf, image: Image) -> bool:
    """Return whether the inode number matches, and the generation too where both sides have one."""
    inode, generation = image.mapping.inode or (0, 0)
    if is_injected_path(image.name):
        generation = 0  # Perf always writes 1.
    return elf.status.st_ino == inode and (
        not generation or _read_inode_generation(elf) in (None, generation)
    )


def _is_packaged(elf: Elf, born_at: int) -> bool:
    """A package manager sets the archive's mtime, and replaces a file instead of overwriting it."""
    status = elf.status
    return (
        elf.path.startswith(PACKAGE_DIRECTORIES)
        and status.st_mtime_ns % 10**9 == 0
        and status.st_mtime_ns <= (born_at or status.st_ctime_ns)
    )


def _read_inode_generation(elf: Elf) -> int | None:
    try:
        return int.from_bytes(
            fcntl.ioctl(elf.descriptor, _FS_IOC_GETVERSION, bytes(8))[:4], sys.byteorder
        )
    except OSError:
        return None


@cache
def _load_statx() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), "statx", None)


def read_birth_time(descriptor: int) -> int:
    """Return the inode's birth time in ns, or 0. Not every build of Python has `os.statx`."""
    statx, buffer = _load_statx(), ctypes.create_string_buffer(256)
    if not statx or statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, buffer):
        return 0
    mask, seconds, nanoseconds = struct.unpack_from("=I76xqI", buffer)
    return seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else 0
