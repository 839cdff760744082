"""Images: the binaries, kernels and other code that samples fall in."""

from enum import Enum, auto
lazy from collections.abc import Sequence
lazy from typing import Any, Literal

from opstore.model.addresses import FileOffset, LinkAddress
from opstore.model.record import Record
lazy from opstore.model.frame import Frame

KERNEL = "[kernel]"
VDSO = "[vdso]"
ANON = "[anon]"
HIDDEN = "[hidden]"
INJECTED = "[jit]"
"""The name that the files of `perf inject --jit` share."""
UNKNOWN_IMAGE, ANON_IMAGE = 0, 1
"""The ids of the first two images of every recording."""

type LoadSegment = Sequence[int]
"""File offset, size in the file, link-time address."""
type ImageKind = Literal[
    "file", "kernel", "module", "trampoline", "vdso", "anon", "jit", "records", "unknown"
]
type LocationRecords = Sequence[tuple[int, Sequence[Frame]]]
"""For each location of a presymbolized image, its address and its frames, innermost first."""


class JitdumpReference(Record):
    """A jitdump that describes the code of an image."""

    key: str
    """The key of the image whose offsets are positions in the dump."""
    path: str
    created: int
    """The timestamp in its header, or 0 if the header was not flushed yet."""
    clock_offset: int
    """The recording's clock minus the dump's, in ns."""
    end_time: int
    """Later loads do not apply: the process was forked from the dump's writer at this time."""


class Mapping(Record):
    """What the recording says about an image: the evidence for finding its file or its symbols."""

    mapped_at: int = 0
    """Wall-clock time of the first mapping, in ns."""
    inode: tuple[int, int] | None = None
    """The inode's number and generation. The recorder puts the file's mtime in place of the latter."""
    mtime: int | None = None
    """The file's modification time in seconds, from OProfile."""
    path: str = ""
    """A path at which the file is known to be, other than its recorded one."""
    pid: int | None = None
    """For anonymous memory, the process that it belongs to."""
    predates_recording: bool = False
    """Whether the mapping, or the process of anonymous memory, is older than the recording."""
    started_at: int = 0
    """For anonymous memory, the wall-clock time in ns at which /proc says that the process started."""
    uid: int | None = None
    """For anonymous memory, the user that /proc says the process ran as."""
    ancestors: tuple[tuple[int, int], ...] = ()
    """For anonymous memory, the pid and `mapped_at` of each process that it was inherited from by fork.

    The parent is first. The time is 0 for a process that is older than the recording.
    """
    is_32_bit: bool = False
    """For the vDSO, whether it is that of a 32-bit process."""
    text_symbol: str = "_stext"
    """The kernel symbol that offsets count from. Empty if the kernel's address was hidden."""
    text_size: int = 0
    clock_time: int = 0
    """`mapped_at` on the recording's clock."""
    extent: tuple[int, int] | None = None
    """The file offset and size of the first executable mapping."""
    recorded_path: str = ""
    """The mapped file's path, if the image has been given another name."""
    member_offset: int = 0
    """For a binary inside a zip file, where it starts. `segments` and locations include this."""
    jitdumps: tuple[JitdumpReference, ...] = ()
    """For kind `jit`, its dumps. Those that the process inherited come first."""
    window: tuple[int, int] | None = None
    """For kind `jit`, the time range of samples whose offsets are runtime addresses."""


class SymbolStatus(Enum):
    UNRESOLVED = auto()
    """No symbolizer has looked at the image."""
    FAILED = auto()
    PARTIAL = auto()
    """Some symbols were found, and `error` says why others are missing."""
    COMPLETE = auto()


class SymbolSource(Record):
    """Where an image's symbols came from, and the blobs that are kept with it, by SHA-256."""

    origin: str = ""
    """The source of the symbols, in words."""
    error: str = ""
    """Why some or all symbols are missing."""
    binary_hash: str = ""
    built_at: int = 0
    """The binary's modification time, in ns."""
    debug_hashes: frozendict[str, str] = frozendict()
    """By role: `debug`, `shared`, or the path of a .dwo file."""
    source_hashes: frozendict[str, tuple[str, bool]] = frozendict()
    """By path, with whether the blob is the text that was compiled."""

    @property
    def status(self) -> SymbolStatus:
        if self.origin:
            return SymbolStatus.PARTIAL if self.error else SymbolStatus.COMPLETE
        return SymbolStatus.FAILED if self.error else SymbolStatus.UNRESOLVED


class Image(Record):
    """An image is identified by `name` and `key`. Reports add up images of one name and `build`."""

    name: str
    kind: ImageKind
    key: str = ""
    """Provisional until `build` is set. It is opaque: nothing parses it."""
    build: str = ""
    build_id: str = ""
    segments: tuple[LoadSegment, ...] = ()
    mapping: Mapping = Mapping()
    source: SymbolSource = SymbolSource()
    records: LocationRecords = ()
    """For kind `records`, indexed by offset. A stored segment loads them only on request."""
    lines: frozendict[int, tuple[str, int]] = frozendict()
    """For kind `jit`, the file and line at sampled offsets. They are loaded with `records`."""

    @property
    def file_path(self) -> str:
        """The path of the file that was mapped."""
        return self.mapping.recorded_path or self.name

    def with_mapping(self, **changes: Any) -> Image:
        """Return the image with the given fields of `mapping` replaced."""
        return self._replace(mapping=self.mapping._replace(**changes))

    def with_source(self, **changes: Any) -> Image:
        """Return the image with the given fields of `source` replaced."""
        return self._replace(source=self.source._replace(**changes))

    def get_link_address(self, offset: FileOffset) -> LinkAddress:
        """Return the address that reports print for `offset`: for a binary, objdump's."""
        for start, size, address in self.segments:
            if start <= offset < start + size:
                return LinkAddress(offset - start + address)
        return LinkAddress(self.records[offset][0] if self.records else offset)
