"""Where binaries and debug files are looked for, in order. Callers verify what is found."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain

from opstore.binary.candidates import (
    log_acceptance,
    reject_candidate,
    select_candidate,
)
from opstore.binary.elf import (
    SHF_EXECINSTR,
    SHT_NOBITS,
    Elf,
    get_table_string,
    is_same_build_id,
)
from opstore.errors import FormatError
lazy from opstore.binary.dwarf.supplement import read_supplement_link
lazy from opstore.symbolize.debuginfod import fetch_from_debuginfod

SYSTEM_DEBUG_DIR = "/usr/lib/debug"


class SymbolSearchPaths:
    """The search options. The caller closes each file that a method returns or yields."""

    def __init__(
        self,
        root: str | None = None,
        debug_dirs: Sequence[str] = (),
        buildid_dir: str | None = None,
        kallsyms: str | None = None,
        source_root: str | None = None,
    ) -> None:
        self.root = root
        self.debug_dirs = debug_dirs
        self.buildid_dir = (
            buildid_dir or os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug")
        )
        self.kallsyms = kallsyms
        self.source_root = source_root

    def list_rooted_paths(self, path: str) -> list[str]:
        """Return the candidates for a recorded `path`: under `root` if it is set, then `path` itself."""
        rooted_paths = [self.root + os.path.normpath(f"/{path}")] if self.root else []
        return [*rooted_paths, path]

    def iter_binaries(self, path: str, build_id: str, mapped_offset: int = 0) -> Iterator[Elf]:
        """Yield the candidates for a binary, in order. The caller verifies them.

        A zip file stands for its member at `mapped_offset`.
        """
        paths = self.list_rooted_paths(path) if path.startswith("/") else []
        paths += [os.path.join(directory, os.path.basename(path)) for directory in self.debug_dirs]
        if build_id:
            paths += self._match_debug_dir_files(build_id) + self._list_build_id_paths(build_id, "")
            paths += [self.get_perf_cache_path(build_id, name) for name in ("elf", "vdso", "")]
        for candidate in chain(
            _open_candidates(paths, mapped_offset), fetch_from_debuginfod(build_id, "executable")
        ):
            if _is_debug_only(candidate):
                reject_candidate("binary", candidate, "it is a debug file, with no code")
            else:
                yield candidate

    def find_debug_file(self, path: str, build_id: str, binary: Elf | None) -> Elf | None:
        """Return the first file with DWARF, or else the first with the symbols the binary lacks."""
        link = binary.read_section(".gnu_debuglink") if binary else b""
        link_name = os.path.basename(get_table_string(link, 0))
        # What is at the recorded path may be a later build, so it needs the binary to check it by.
        # A file of the binary's size has no sections to add.
        is_rebuilt = (
            binary and build_id and binary.path != path and not _has_size(path, binary.size)
        )
        rebuilt_paths = [path] if is_rebuilt else []
        symbols_only: Elf | None = None
        match_key = "build-id" if build_id else "CRC"
        for candidate in chain(
            _open_candidates(rebuilt_paths), self._iter_debug_candidates(path, build_id, link_name)
        ):
            try:
                mismatch = _explain_debug_mismatch(candidate, binary, build_id, link)
            except FormatError as error:
                mismatch = str(error)
            if mismatch:
                reject_candidate("debug file", candidate, mismatch)
            elif candidate.find_section(".debug_info"):
                if symbols_only:
                    reject_candidate("debug file", symbols_only, "a later candidate has DWARF")
                log_acceptance(
                    "debug file", candidate.path, f"its {match_key} matches, and it has DWARF"
                )
                return candidate
            elif symbols_only:
                reject_candidate(
                    "debug file", candidate, "an earlier candidate also has .symtab only"
                )
            else:
                symbols_only = candidate
        if symbols_only:
            log_acceptance(
                "debug file", symbols_only.path, f"its {match_key} matches, and it has .symtab"
            )
        return symbols_only

    def _iter_debug_candidates(self, path: str, build_id: str, link: str) -> Iterator[Elf]:
        name, binary_directory = os.path.basename(path), os.path.dirname(path)
        names = [link, f"{name}.debug", name]
        paths = [os.path.join(directory, file) for directory in self.debug_dirs for file in names]
        paths += self._match_debug_dir_files(build_id) + self.list_rooted_paths(path)[:-1]
        paths += self._list_build_id_paths(build_id, ".debug") if build_id else []
        for directory in (
            binary_directory,
            f"{binary_directory}/.debug",
            SYSTEM_DEBUG_DIR + binary_directory,
        ):
            paths += self.list_rooted_paths(f"{directory}/{link}") if link else []
        paths += [f"{directory}{binary_directory}/{link}" for directory in self.debug_dirs if link]
        if build_id:
            paths += [self.get_perf_cache_path(build_id, name) for name in ("debug", "elf")]
        yield from _open_candidates(paths)
        yield from fetch_from_debuginfod(build_id, "debuginfo")

    def find_vmlinux(self, release: str, build_id: str) -> Elf | None:
        """Return the kernel binary that has `build_id`, or None."""
        paths = [f"{SYSTEM_DEBUG_DIR}/boot/vmlinux-{release}", f"/boot/vmlinux-{release}"]
        paths += [f"{prefix}/lib/modules/{release}/vmlinux" for prefix in (SYSTEM_DEBUG_DIR, "")]
        candidates = _open_candidates(
            [rooted for path in paths for rooted in self.list_rooted_paths(path)]
        )
        if vmlinux := select_by_build_id("vmlinux", candidates, build_id):
            return vmlinux
        return self.find_debug_file("/vmlinux", build_id, None) if build_id else None

    def find_shared_debug_file(self, debug: Elf) -> Elf | None:
        """Return the file that the .gnu_debugaltlink or .debug_sup of `debug` identifies, or None."""
        if not (link := read_supplement_link(debug)):
            return None
        name, build_id = link.path, link.checksum
        paths = [os.path.join(directory, os.path.basename(name)) for directory in self.debug_dirs]
        paths += self.list_rooted_paths(
            os.path.join(os.path.dirname(os.path.realpath(debug.path)), name)
        )
        if build_id:
            paths += self._match_debug_dir_files(build_id)
            paths += self._list_build_id_paths(build_id, ".debug")
        candidates = chain(_open_candidates(paths), fetch_from_debuginfod(build_id, "debuginfo"))
        return select_candidate("dwz file", candidates, link.explain_mismatch, "its id matches")

    def iter_split_files(self, binary_path: str, dwo_path: str) -> Iterator[Elf]:
        """Yield the .dwo and .dwp candidates for `dwo_path`. The caller verifies them."""
        name, package = os.path.basename(dwo_path), f"{binary_path}.dwp"
        paths = self.list_rooted_paths(dwo_path) + self.list_rooted_paths(package)
        paths += self.list_rooted_paths(os.path.join(os.path.dirname(binary_path), name))
        for directory in self.debug_dirs:
            paths += [
                os.path.join(directory, name),
                os.path.join(directory, os.path.basename(package)),
            ]
        return _open_candidates(paths)

    def get_perf_cache_path(self, build_id: str, name: str) -> str:
        """Return the path of the file `name` for `build_id` in perf's build-id cache."""
        entry = f"{self.buildid_dir.removesuffix('/')}/.build-id/{build_id[:2]}/{build_id[2:]}"
        return f"{entry}/{name}" if name else entry

    def _match_debug_dir_files(self, build_id: str) -> list[str]:
        entries = self._debug_dir_files if build_id else []
        return [path for path, actual in entries if is_same_build_id(build_id, actual)]

    @cached_property
    def _debug_dir_files(self) -> list[tuple[str, str]]:
        """The path and build-id of each ELF file that lies directly in a debug directory."""
        paths: list[str] = []
        for directory in self.debug_dirs:
            with suppress(OSError):
                paths += [os.path.join(directory, name) for name in sorted(os.listdir(directory))]
        entries = []
        for elf in _open_candidates(paths):
            with elf:
                entries.append((elf.path, elf.build_id))
        return entries

    def _list_build_id_paths(self, build_id: str, suffix: str) -> list[str]:
        directories = [*self.debug_dirs, *self.list_rooted_paths(SYSTEM_DEBUG_DIR)]
        return [
            f"{directory}/.build-id/{build_id[:2]}/{build_id[2:]}{suffix}"
            for directory in directories
        ]


def explain_build_id_mismatch(candidate: Elf, build_id: str) -> str:
    """Return "" if `candidate` has `build_id`, and otherwise a message with both ids."""
    if is_same_build_id(build_id, candidate.build_id):
        return ""
    return f"its build-id is {candidate.build_id!r}, not {build_id!r}"


def select_by_build_id(role: str, candidates: Iterator[Elf], build_id: str) -> Elf | None:
    """Return the first candidate that has `build_id`. Close those before it."""
    return select_candidate(
        role,
        candidates,
        lambda elf: explain_build_id_mismatch(elf, build_id),
        "its build-id matches",
    )


def _explain_debug_mismatch(candidate: Elf, binary: Elf | None, build_id: str, link: bytes) -> str:
    has_dwarf = candidate.find_section(".debug_info")
    if not (has_dwarf or candidate.find_section(".symtab")):
        return "it has neither .debug_info nor .symtab"
    if build_id and (mismatch := explain_build_id_mismatch(candidate, build_id)):
        return mismatch
    if not build_id and not _has_crc(candidate, link):
        return "there is no build-id, and no .gnu_debuglink with its CRC"
    if binary and not has_dwarf and binary.find_section(".symtab"):
        return "it has no .debug_info, and the binary already has .symtab"
    if binary and not _has_same_code(binary, candidate):
        return "its executable sections differ from the binary's"
    return ""


def _open_candidates(paths: Sequence[str], mapped_offset: int = 0) -> Iterator[Elf]:
    return (elf for path in dict.fromkeys(paths) if (elf := Elf.open(path, mapped_offset)))


def _has_size(path: str, size: int) -> bool:
    try:
        return os.stat(path).st_size == size
    except OSError, ValueError:
        return False


def _is_debug_only(elf: Elf) -> bool:
    """Such a file has the binary's build-id, but neither its code nor its offsets."""
    return any(section.name == ".text" and section.kind == SHT_NOBITS for section in elf.sections)


def _has_same_code(binary: Elf, debug: Elf) -> bool:
    """A linker can be told which build-id to use, so two programs may share one."""
    debug_sections = {section.name: section for section in debug.sections}
    for section in binary.sections:
        if section.flags & SHF_EXECINSTR and (debug_section := debug_sections.get(section.name)):
            if (section.address, section.size) != (debug_section.address, debug_section.size):
                return False
            if debug_section.kind != SHT_NOBITS and debug.read_section(
                debug_section
            ) != binary.read_section(section):
                return False
    return True


def _has_crc(debug: Elf, link: bytes) -> bool:
    crc = 0
    for chunk in debug.iter_chunks() if link else ():
        crc = zlib.crc32(chunk, crc)
    return link[-4:] == crc.to_bytes(4, "little" if debug.order == "<" else "big")
