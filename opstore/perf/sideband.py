"""Sideband records as objects. Forks, exits and most comms and mmaps are in `sideband_table`."""

import struct
from collections.abc import Callable
from functools import partial

from opstore.model.record import Record
from opstore.perf import abi

KERNEL_PID = 0xFFFFFFFF
_KSYMBOL_UNREGISTER = 1


class MmapRecord(Record):
    """A mapping of `path` from file `offset` at address `start`."""

    pid: int
    start: int
    size: int
    offset: int
    path: str
    inode: tuple[int, int] | None = None
    """The inode's number and generation."""
    build_id: str = ""
    executable: bool = True


class CommRecord(Record):
    """A change of a thread's name, by exec or by renaming."""

    pid: int
    tid: int
    name: str
    is_exec: bool


class CgroupRecord(Record):
    """The path of a cgroup id."""

    id: int
    path: str


class KsymbolRecord(Record):
    """Code that the kernel generated at run time, such as a BPF program."""

    start: int
    size: int
    name: str


class LossRecord(Record):
    """An increment of the loss counter named `counter`."""

    counter: str
    amount: int


class ProcessSnapshot(Record):
    """A process's thread names and executable mappings, read from /proc at `time`."""

    pid: int
    time: int
    comms: list[CommRecord]
    mappings: list[MmapRecord]


class SidebandGap(Record):
    """The start of an interval in which sideband records were lost. `snapshots` follow it."""

    end_time: int
    snapshots: list[ProcessSnapshot]


type Sideband = (
    MmapRecord
    | CommRecord
    | CgroupRecord
    | KsymbolRecord
    | LossRecord
    | ProcessSnapshot
    | SidebandGap
)
_MAP_FIELDS = {byte_order: struct.Struct(f"{byte_order}8xI4xQQQ") for byte_order in "<>"}
_INODE_FIELDS = {byte_order: struct.Struct(f"{byte_order}48xQQ") for byte_order in "<>"}


def decode_c_string(data: bytes, start: int) -> str:
    """Return the NUL-terminated string at `start`, preserving non-UTF-8 bytes."""
    return data[start:].partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _decode_mmap(
    misc: int, data: bytes, byte_order: str, time: int, path_offset: int = 72
) -> MmapRecord | None:
    pid, start, size, offset = _MAP_FIELDS[byte_order].unpack_from(data)
    mode = misc & abi.MODE_MASK
    if mode > abi.MODE_USER:
        return None  # A guest or hypervisor mapping.
    inode, build_id = None, ""
    if path_offset == 72 and misc & abi.MISC_MMAP_BUILD_ID:
        (build_id_size,) = struct.unpack_from("40xB", data)
        build_id = data[44 : 44 + min(build_id_size, 20)].hex()
    elif path_offset == 72:
        inode = _INODE_FIELDS[byte_order].unpack_from(data)
    pid = KERNEL_PID if mode == abi.MODE_KERNEL else pid
    is_executable = not misc & abi.MISC_MMAP_DATA
    return MmapRecord(
        pid, start, size, offset, decode_c_string(data, path_offset), inode, build_id, is_executable
    )


def _decode_cgroup(misc: int, data: bytes, byte_order: str, time: int) -> CgroupRecord:
    return CgroupRecord(struct.unpack_from(f"{byte_order}8xQ", data)[0], decode_c_string(data, 16))


def _decode_ksymbol(misc: int, data: bytes, byte_order: str, time: int) -> KsymbolRecord | None:
    start, size, flags = struct.unpack_from(f"{byte_order}8xQI2xH", data)
    return (
        None
        if flags & _KSYMBOL_UNREGISTER
        else KsymbolRecord(start, size, decode_c_string(data, 24))
    )


def _decode_lost(misc: int, data: bytes, byte_order: str, time: int) -> LossRecord:
    return LossRecord("lost_in_ring", struct.unpack_from(f"{byte_order}16xQ", data)[0])


def _decode_lost_samples(misc: int, data: bytes, byte_order: str, time: int) -> LossRecord | None:
    if misc & abi.MISC_DROPPED_BY_BPF:
        return None
    # Perf appends read-back totals with time 0, which duplicate the ring buffers' losses.
    return LossRecord(
        "lost" if time else "lost_read_back", struct.unpack_from(f"{byte_order}8xQ", data)[0]
    )


DECODERS: dict[int, Callable[[int, bytes, str, int], Sideband | None]] = {
    abi.Record.MMAP: partial(_decode_mmap, path_offset=40),
    abi.Record.MMAP2: _decode_mmap,
    abi.Record.CGROUP: _decode_cgroup,
    abi.Record.KSYMBOL: _decode_ksymbol,
    abi.Record.LOST: _decode_lost,
    abi.Record.LOST_SAMPLES: _decode_lost_samples,
    abi.Record.THROTTLE: lambda *_: LossRecord("throttled", 1),
}
"""Each takes a record's misc, bytes, byte order and time. None means the record is ignored."""


def decode_sideband(
    record_type: int, misc: int, data: bytes, byte_order: str, time: int
) -> Sideband | None:
    """Decode a record whose type is in `DECODERS`. Return None if it is ignored."""
    return DECODERS[record_type](misc, data, byte_order, time)
