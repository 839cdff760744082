"""An open ELF file: its segments, sections and build-id."""

import errno
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Self
lazy import copy
lazy import hashlib
lazy import resource
lazy import tempfile

lazy import zstandard

from opstore.binary.debug_log import log_debug
from opstore.binary.elf_headers import (
    ET_DYN,
    PT_LOAD,
    PT_NOTE,
    get_machine_name,
    parse_file_header,
    parse_program_header,
)
from opstore.binary.elf_headers import Section as Section
from opstore.errors import FormatError
from opstore.user_cache import get_file_identity, read_entry, write_entry
lazy from opstore.binary.zip_members import ZipMember, find_stored_member

MAX_SECTION_BYTES = 4 << 30
_MAGIC = b"\x7fELF"
SHT_NOBITS = 8
SHF_EXECINSTR = 0x4
_SHF_COMPRESSED = 0x800
# A smaller file is hashed in less time than a cache entry is written.
_MIN_CACHED_HASH_BYTES = 1 << 18
_PREFIX_BYTES = 1 << 14  # One read covers the headers and notes, or all of a small file.
_PF_X = 1
_NT_GNU_BUILD_ID = 3
_ELFCOMPRESS_ZLIB = 1
_MAX_READ_BYTES = 1 << 30  # One call reads at most 2 GiB.
_COMPRESSION_HEADER = {32: "2I", 64: "I4xQ"}
_SECTION_HEADER = {32: "7I8xI", 64: "2I4QI12xQ"}

# What parsers raise for a malformed file: FormatError is a ValueError, and the other types come
# from unchecked reads of truncated fields. Catch these around parsing calls only.
MALFORMED = (ValueError, IndexError, OverflowError, struct.error)


def open_regular(path: str) -> int | None:
    """Return a descriptor for `path`, or None unless it is a readable regular file.

    The path comes from a profile, so devices and pipes are never opened.
    """
    try:
        if stat.S_ISREG(os.stat(path).st_mode):
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except ValueError:
        pass
    except OSError as error:
        # A file that this process has no descriptor for is not a missing file.
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
    return None


def count_free_descriptors() -> int:
    """Return how many more files this process may open."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))


def read_regular(path: str, max_size: int) -> bytes | None:
    """Return the bytes of the regular file at `path`, or None if it is unreadable or above `max_size`."""
    if (descriptor := open_regular(path)) is None:
        return None
    with open(descriptor, "rb") as file:
        return file.read() if os.fstat(descriptor).st_size <= max_size else None


def parse_build_id_note(notes: bytes, order: str, alignment: int = 4) -> str:
    """Return the GNU build-id among `notes` in hexadecimal, or ""."""
    position = 0
    while position + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from(f"{order}III", notes, position)
        start = -(-(position + 12 + name_size) // alignment) * alignment
        if kind == _NT_GNU_BUILD_ID and notes[position + 12 : position + 16] == b"GNU\0":
            return notes[start : start + size].hex()
        position = -(-(start + size) // alignment) * alignment
    return ""


def is_same_build_id(recorded: str, actual: str) -> bool:
    """Compare two build-ids as perf stores them: truncated to 20 bytes, and perhaps zero-padded."""
    return bool(actual) and recorded[:40].ljust(40, "0") == actual[:40].ljust(40, "0")


class Elf:
    """An ELF file that owns its descriptor. It uses pread, not mmap, since a build may truncate the file."""

    descriptor = -1
    member: ZipMember | None = None
    """Where the ELF file is, if `descriptor`, `path` and `status` are those of a zip file."""
    member_offset = 0
    """Its offset in the zip file that was mapped, even if this is an extracted copy."""

    def __init__(self, descriptor: int, path: str, mapped_offset: int = 0) -> None:
        """If the file is a zip file, open its member at `mapped_offset`."""
        self.descriptor = descriptor
        self.path = path
        try:
            self.status = os.fstat(descriptor)
            # A file with no link is a temporary one, whose identity never recurs.
            self.identity = get_file_identity(self.status) if self.status.st_nlink else None
            self.size = self.status.st_size
            self._prefix = os.pread(descriptor, _PREFIX_BYTES, 0)
            if mapped_offset and not self._prefix.startswith(_MAGIC):
                self._select_member(mapped_offset)
            self._parse_headers()
        except BaseException:
            self.close()
            raise

    def _select_member(self, mapped_offset: int) -> None:
        if member := find_stored_member(self.descriptor, mapped_offset):
            self.member, self.size, self._prefix = member, member.size, b""
            self.set_member_offset(member.offset)

    def set_member_offset(self, offset: int) -> None:
        """Set `member_offset`. What is derived from the file depends on it, and so is not cached."""
        self.member_offset, self.identity = offset, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _parse_headers(self) -> None:
        header_bytes = self.read(0, 64)
        if (
            header_bytes[:4] != _MAGIC
            or header_bytes[4] not in (1, 2)
            or header_bytes[5] not in (1, 2)
        ):
            raise FormatError("not an ELF file")
        self.bits = 32 * header_bytes[4]
        self.order = "<" if header_bytes[5] == 1 else ">"
        self.header = header = parse_file_header(header_bytes, self.order, self.bits)
        table = self._read_table(header.e_phoff, header.e_phentsize, header.e_phnum)
        self.program_headers = [
            parse_program_header(entry, self.order, self.bits) for entry in table
        ]
        self.sections = self._read_sections()
        self._section_by_name = {section.name: section for section in self.sections}
        self.build_id = self._read_build_id()

    @property
    def machine(self) -> str:
        """The name of the architecture, such as `EM_X86_64`."""
        return get_machine_name(self.header.e_machine)

    @property
    def is_go(self) -> bool:
        """Whether it has the section that every version and mode of Go's linker writes."""
        return ".noptrdata" in self._section_by_name

    def close(self) -> None:
        """Close the descriptor. Further calls do nothing."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close  # A safety net only.

    def duplicate(self) -> Elf:
        """Return a copy with a duplicated descriptor, which the caller closes."""
        descriptor = os.dup(self.descriptor)
        duplicate = copy.copy(self)
        duplicate.descriptor = descriptor
        return duplicate

    @classmethod
    def open(cls, path: str, mapped_offset: int = 0) -> Elf | None:
        """Return None, and log the reason, unless `path` is a readable ELF file."""
        reason = "it is missing, unreadable or not a regular file"
        if (descriptor := open_regular(path)) is not None:
            try:
                return cls(descriptor, path, mapped_offset)
            except (*MALFORMED, OSError) as error:
                reason = str(error)
        log_debug(__name__, "rejected file %r: %s", path, reason)
        return None

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Elf:
        """Open `data` through a temporary file. `path` is only a label."""
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.flush()
            return cls(os.dup(file.fileno()), path)

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`, or fewer at the end of the file."""
        size = min(size, self.size - offset)
        if 0 <= offset <= offset + size <= len(self._prefix):
            return self._prefix[offset : offset + size]
        data = b""
        offset += self.member.offset if self.member else 0
        while size > len(data) and (
            chunk := os.pread(
                self.descriptor, min(size - len(data), _MAX_READ_BYTES), offset + len(data)
            )
        ):
            data += chunk
        return data

    def _read_table(self, offset: int, entry_size: int, count: int) -> list[bytes]:
        if not offset or not entry_size:
            return []
        data = self.read(offset, entry_size * count)
        return [
            data[position - entry_size : position]
            for position in range(entry_size, len(data) + 1, entry_size)
        ]

    def _read_sections(self) -> list[Section]:
        header, layout = self.header, self.order + _SECTION_HEADER[self.bits]
        table = self._read_table(header.e_shoff, header.e_shentsize, header.e_shnum)
        headers = [struct.unpack_from(layout, entry) for entry in table]
        if header.e_shstrndx >= len(headers):
            return []
        *_, names_offset, names_size, _, _ = headers[header.e_shstrndx]
        names = self.read(names_offset, names_size)
        return [
            Section._make((get_table_string(names, fields[0]), *fields[1:])) for fields in headers
        ]

    def find_section(self, name: str) -> Section | None:
        """Return the section called `name`, or None if it is missing or SHT_NOBITS."""
        section = self._section_by_name.get(name) or self._section_by_name.get(
            name.replace(".debug", ".zdebug")
        )
        return section if section and section.kind != SHT_NOBITS else None

    def read_section(self, section: Section | str | None) -> bytes:
        """Return the decompressed data of `section`, or b"" if it is missing or SHT_NOBITS."""
        if isinstance(section, str):
            section = self.find_section(section)
        if section is None or section.kind == SHT_NOBITS:
            return b""
        raw = self.read(section.offset, section.size)
        if section.flags & _SHF_COMPRESSED:
            if len(raw) < (header_size := 12 if self.bits == 32 else 24):
                raise FormatError(f"compressed section {section.name!r} has only {len(raw)} bytes")
            algorithm, size = struct.unpack_from(self.order + _COMPRESSION_HEADER[self.bits], raw)
            return _decompress_section(raw[header_size:], size, algorithm == _ELFCOMPRESS_ZLIB)
        if section.name.startswith(".zdebug"):
            return _decompress_section(raw[12:], int.from_bytes(raw[4:12], "big"), True)
        return raw

    def list_load_segments(self, executable_only: bool = False) -> list[list[int]]:
        """Return the file offset, size and link-time address of each load segment."""
        if not self.program_headers and self.header.e_type == ET_DYN:
            # Older versions of `perf inject --jit` write sections only.
            return [
                [section.offset, section.size, section.address]
                for section in self.sections
                if section.flags & SHF_EXECINSTR
            ]
        return [
            [entry.p_offset, entry.p_filesz, entry.p_vaddr]
            for entry in self.program_headers
            if entry.p_type == PT_LOAD and (entry.p_flags & _PF_X or not executable_only)
        ]

    def list_mapped_segments(self) -> list[list[int]]:
        """Return the load segments with the offsets that they have in the file that was mapped."""
        return [[offset + self.member_offset, *rest] for offset, *rest in self.list_load_segments()]

    def read_at_address(self, address: int, size: int | None = None) -> bytes:
        """Read at a link-time address; with no size, up to the end of its segment."""
        for offset, length, start in self.list_load_segments():
            if start <= address < start + length:
                remaining_size = start + length - address
                return self.read(
                    offset + address - start, min(size or remaining_size, remaining_size)
                )
        return b""

    def _read_build_id(self) -> str:
        if note := self.read_section(".note.gnu.build-id"):
            return parse_build_id_note(note, self.order)
        for entry in self.program_headers:
            if entry.p_type == PT_NOTE:
                notes = self.read(entry.p_offset, min(entry.p_filesz, 1 << 16))
                if build_id := parse_build_id_note(
                    notes, self.order, 8 if entry.p_align == 8 else 4
                ):
                    return build_id
        return ""

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the file's bytes in chunks of 1 MiB."""
        return (self.read(position, 1 << 20) for position in range(0, self.size, 1 << 20))

    @cached_property
    def content_hash(self) -> str:
        """The SHA-256 of the file in hexadecimal, cached by file identity."""
        identity = self.identity if self.status.st_size >= _MIN_CACHED_HASH_BYTES else None
        if identity and (entry := read_entry(("sha256", identity))):
            return entry.hex()
        digest = hashlib.sha256()
        for chunk in self.iter_chunks():
            digest.update(chunk)
        if identity and self.is_unmodified():
            write_entry(("sha256", identity), digest.digest())
        return digest.hexdigest()

    def is_unmodified(self) -> bool:
        """Return whether the file is known not to have changed since it was opened."""
        return bool(self.identity) and self.identity == get_file_identity(os.fstat(self.descriptor))


def get_table_string(strings: bytes, offset: int) -> str:
    """Return the NUL-terminated string at `offset` of a string table."""
    return strings[offset : strings.find(b"\0", offset)].decode(errors="surrogateescape")


def _decompress_section(data: bytes, size: int, is_zlib: bool) -> bytes:
    if size > MAX_SECTION_BYTES:
        raise FormatError(
            f"a section's decompressed size, {size} bytes, exceeds the limit of 4 GiB"
        )
    try:
        if is_zlib:
            return zlib.decompressobj().decompress(data, size or 1)
        reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
        return b"".join(reader.read(1 << 22) for _ in range(0, size, 1 << 22))
    except (zlib.error, zstandard.ZstdError) as error:
        raise FormatError(f"a compressed section is damaged: {error}") from error
