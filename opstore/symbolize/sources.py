"""Which source files may be read. A binary can name any path, so few qualify."""

import os
from typing import NamedTuple
lazy import hashlib

from opstore.binary.elf import read_regular

MAX_SOURCE_BYTES = 1 << 26
_SUFFIXES = frozenset(
    """c h cc cpp cxx c++ hh hpp hxx h++ inc inl ipp tcc tpp def i ii s asm cu cuh m mm rs go zig d
    swift nim f f90 f95 f03 for adb ads pas pp ml hs y yy l ll pyx pxd pxi odin cr v
    py pyw js mjs cjs jsx ts mts cts tsx java kt scala rb php lua""".split()  # noqa: SIM905
)
_PROJECT_MARKERS = (".git", ".hg", ".jj", ".svn")


class Source(NamedTuple):
    """A source file's bytes, and its modification time in ns."""

    content: bytes
    modified_at: int

    @property
    def content_hash(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def was_compiled(self, md5: bytes, built_at: int) -> bool:
        """Return whether this is the compiled text: by `md5` if present, else by mtime against `built_at`."""
        if any(md5):
            digest = hashlib.md5(self.content, usedforsecurity=False).digest()
            return digest in (md5, md5[::-1])
        return self.modified_at <= built_at


def find_project_root() -> str | None:
    """Return the top of the checkout around the working directory, else that directory."""
    directory = working_directory = os.getcwd()
    while directory not in ("/", os.path.expanduser("~")):
        if any(os.path.exists(os.path.join(directory, marker)) for marker in _PROJECT_MARKERS):
            return directory
        directory = os.path.dirname(directory)
    return None if working_directory == "/" else working_directory


def is_beneath(path: str, root: str) -> bool:
    """Return whether `path` is under `root`, after resolving symbolic links."""
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(root), ""))


def read_source(path: str, root: str, chosen_by_user: bool) -> Source | None:
    """Read `path` if it is under `root` and may be source code. `chosen_by_user` relaxes the name check."""
    real_path = os.path.realpath(path) if "\0" not in path else ""
    if not is_beneath(real_path or "/", root):
        return None
    is_hidden = "/." in real_path[len(os.path.realpath(root)) :]
    has_source_suffix = real_path.rpartition(".")[2].lower() in _SUFFIXES
    # Rust keeps sources in .cargo, and C++ has headers with no suffix. A file like .env is neither.
    is_plain_source = has_source_suffix and not is_hidden
    may_be_source = has_source_suffix or not is_hidden
    if not (may_be_source if chosen_by_user else is_plain_source):
        return None
    content = read_regular(real_path, MAX_SOURCE_BYTES)
    return None if content is None else Source(content, os.stat(real_path).st_mtime_ns)
