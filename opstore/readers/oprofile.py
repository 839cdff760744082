"""Reads the sample files of an OProfile session or oparchive. Paths encode image and event."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from opstore.binary.elf import open_regular
from opstore.convert.image_names import get_image_name
from opstore.errors import FormatError
from opstore.model.context import NO_ID, Context
from opstore.model.image import ANON, KERNEL, VDSO, Image
from opstore.model.metadata import Event
from opstore.profile.arrays import Ints
from opstore.profile.block import Block, SampleRows, Stacks, build_block
from opstore.readers.base import Probe, Reader

_PATH = re.compile(
    r"(?P<program>\{.+?)/\{dep\}/(?P<image>\{.+?)(?:/\{cg\}/(?P<callee>\{.+))?"
    r"/(?P<event>[^/]+)\.(?P<period>\d{1,10})\.(?P<mask>\d{1,10})"
    r"\.(?P<pid>all|\d{1,9})\.(?P<tid>all|\d{1,9})\.(?P<cpu>all|\d{1,9})",
    re.DOTALL,
)
_ANONYMOUS = re.compile(r"\{anon:(.*)\}/(\d{1,9})\.0x([0-9a-f]{1,15})\.0x[0-9a-f]+")
# Magic, version, the image's mtime, the table's capacity, and its nodes in use plus one.
_HEADER = struct.Struct("<4sI32xQ24xII24x")
_MAGIC, _VERSION = b"DAE\n", 0x13
_NODE = np.dtype([("key", "<u8"), ("count", "<u4"), ("next", "<u4")])
_BUCKET_BYTES = 4
_DEFAULT_SUBDIRECTORIES = (
    "",
    "current",
    "samples/current",
    "oprofile_data/samples/current",
    "var/lib/oprofile/samples/current",
)
_MAX_SEARCHED_DIRECTORIES = 5000


def _has_samples(directory: str) -> bool:
    return any(
        os.path.isdir(os.path.join(directory, root_marker)) for root_marker in ("{root}", "{kern}")
    )


def find_samples_directory(directory: str) -> str | None:
    """Return the session's sample directory under `directory`, or None.

    An oparchive keeps the path of the recording, so subdirectories are searched too. Raise
    `FormatError` if there are several sessions.
    """
    for subdirectory in _DEFAULT_SUBDIRECTORIES:
        if _has_samples(path := os.path.join(directory, subdirectory)):
            return path
    session_paths = []
    for path, subdirectories, _ in islice(os.walk(directory), _MAX_SEARCHED_DIRECTORIES):
        if _has_samples(path):
            subdirectories.clear()
            if path.endswith("/samples/current"):
                session_paths.append(path)
    if len(session_paths) > 1:
        raise FormatError(
            f"it contains several OProfile sessions; name one: {', '.join(sorted(session_paths))}"
        )
    return session_paths[0] if session_paths else None


def detect_reader(probe: Probe) -> Reader | None:
    """Return a reader if the input directory contains an OProfile session."""
    root = probe.source.directory
    if root and (samples_directory := find_samples_directory(root)):
        return OProfileReader(samples_directory, root)
    return None


@dataclass
class _SampleFile:
    path: str
    fields: dict[str, str]
    image_mtime: int
    node_count: int


class OProfileReader(Reader):
    """Reads `samples_directory`, looking for archived binaries under `archive_root`."""

    def __init__(self, samples_directory: str, archive_root: str) -> None:
        super().__init__()
        self._samples_directory = samples_directory
        self._archive_root = os.path.abspath(archive_root)

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield one block for each non-empty sample file, all in epoch 0."""
        files = list(self._iter_sample_files())
        # A file of arcs has the mtime of its callers' image only.
        mtimes = {file.fields["image"]: file.image_mtime for file in files}
        for file in files:
            if file.node_count > 1:
                yield 0, self._build_block(file, mtimes.get(file.fields["callee"], 0))

    def _iter_sample_files(self) -> Iterator[_SampleFile]:
        def raise_error(error: OSError) -> None:
            raise error

        for directory, _, file_names in sorted(
            os.walk(self._samples_directory, onerror=raise_error)
        ):
            for path in (os.path.join(directory, name) for name in sorted(file_names)):
                if match := _PATH.fullmatch(os.path.relpath(path, self._samples_directory)):
                    yield _SampleFile(path, match.groupdict(""), *self._read_header(path))

    def _read_header(self, path: str) -> tuple[int, int]:
        if (descriptor := open_regular(path)) is None:
            raise FormatError(f"{path} cannot be opened")
        with open(descriptor, "rb") as file:
            header, file_stat = file.read(_HEADER.size), os.fstat(descriptor)
        magic, version, mtime, capacity, node_count = _HEADER.unpack(
            header.ljust(_HEADER.size, b"\0")
        )
        if (magic, version) != (_MAGIC, _VERSION):
            raise FormatError(
                f"{path} is not a little-endian sample file of version {_VERSION:#x}: "
                f"its magic is {magic!r} and its version {version:#x}"
            )
        expected_size = _HEADER.size + capacity * (_NODE.itemsize + _BUCKET_BYTES)
        if node_count > capacity or file_stat.st_size != expected_size or mtime >= 2**63:
            raise FormatError(
                f"{path} is damaged, or was not written by a 64-bit OProfile: "
                f"it has {file_stat.st_size} bytes (expected {expected_size}), {node_count} of {capacity} nodes "
                f"in use and image mtime {mtime}"
            )
        end_time = max(self.metadata.ended, int(file_stat.st_mtime))
        self.metadata = self.metadata._replace(started=end_time, ended=end_time)
        return mtime, node_count

    def _build_block(self, file: _SampleFile, callee_mtime: int) -> Block:
        fields = file.fields
        nodes = np.fromfile(file.path, _NODE, file.node_count, offset=_HEADER.size)[1:]
        samples, keys = nodes["count"].astype(np.int64), nodes["key"]
        period = int(fields["period"]) or 1
        if samples.sum(dtype=float) * period >= 2**63:
            raise FormatError(
                f"{file.path} has {samples.sum()} samples of period {period}, "
                "which exceeds the limit of 2^63"
            )
        zeros = np.zeros(len(nodes), np.int32)
        if fields["callee"]:
            callee, callee_offsets = self._resolve_image(
                fields["callee"], callee_mtime, keys & 0xFFFFFFFF
            )
            caller, caller_offsets = self._resolve_image(
                fields["image"], file.image_mtime, keys >> 32
            )
            images = [callee, caller]
            offsets = np.stack([callee_offsets, caller_offsets], axis=1).ravel()
            stacks = Stacks(np.tile([0, 1], len(nodes)), offsets, zeros + 2)
        else:
            image, offsets = self._resolve_image(fields["image"], file.image_mtime, keys)
            images, stacks = [image], Stacks(zeros, offsets)
        pid, tid, cpu = (
            NO_ID if fields[name] == "all" else int(fields[name]) for name in ("pid", "tid", "cpu")
        )
        context = Context(os.path.basename(fields["program"]), pid, tid, cpu)
        rows = SampleRows(
            event=zeros,
            node=zeros,
            context=zeros,
            is_truncated=zeros,
            samples=samples,
            period=samples * period,
        )
        block = build_block([_parse_event(fields)], images, [context], stacks, rows)
        if not fields["callee"]:
            return block
        self.metadata = self.metadata._replace(calls="arcs")
        return replace(block, rows=SampleRows(), arcs=block.rows, sum_squared_periods=[0.0])

    def _resolve_image(self, image_spec: str, mtime: int, keys: Ints) -> tuple[Image, Ints]:
        """Return the image that `image_spec` denotes, and `keys` as offsets in it."""
        offsets = keys.astype(np.int64) & (2**62 - 1)
        if anonymous_match := _ANONYMOUS.fullmatch(image_spec):
            if "vdso" in anonymous_match[1]:
                return Image(VDSO, "vdso"), offsets
            image = Image(ANON, "anon", f"{self.metadata.id} {anonymous_match[2]}")
            image = image.with_mapping(pid=int(anonymous_match[2]))
            return image, offsets + int(anonymous_match[3], 16)
        root_marker, _, path = image_spec.partition("/")
        name = get_image_name(f"/{path}")
        if path == "no-vmlinux":  # Its keys are runtime addresses, which are never stored.
            image = Image(KERNEL, "kernel", path)
            image = image.with_mapping(text_symbol="")
            image = image.with_source(error="OProfile ran with no vmlinux")
            return image, np.zeros_like(offsets)
        if name == KERNEL or path == "proc/kallsyms":
            return Image(KERNEL, "kernel"), offsets
        if root_marker == "{kern}" or name.startswith("["):
            return Image(name if name.startswith("[") else f"[{path}]", "module", path), offsets
        image = Image(name, "file", str(mtime))
        image = image.with_mapping(mtime=mtime)
        archived_path = self._archive_root + name
        if os.path.isfile(archived_path) and int(os.path.getmtime(archived_path)) == mtime:
            image = image.with_mapping(path=archived_path)
        return image, offsets


def _parse_event(fields: dict[str, str]) -> Event:
    name, mask = fields["event"], int(fields["mask"])
    is_cycles = name in ("CPU_CLK_UNHALTED", "CPU_CYCLES", "CYCLES", "PM_RUN_CYC")
    return Event(f"{name}:{mask:#x}" if mask else name, "cycles" if is_cycles else "count")
