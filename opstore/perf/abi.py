"""Constants and layouts from linux/perf_event.h and from the perf.data format."""

import struct
from dataclasses import astuple, dataclass
from enum import IntEnum, IntFlag


class Record(IntEnum):
    """The `PERF_RECORD_*` types."""

    MMAP = 1
    LOST = 2
    COMM = 3
    EXIT = 4
    THROTTLE = 5
    FORK = 7
    SAMPLE = 9
    MMAP2 = 10
    LOST_SAMPLES = 13
    SWITCH = 14
    SWITCH_CPU_WIDE = 15
    KSYMBOL = 17
    CGROUP = 19
    CALLCHAIN_DEFERRED = LAST_FROM_KERNEL = 22
    HEADER_ATTR = 64
    HEADER_EVENT_TYPE = 65
    HEADER_TRACING_DATA = 66
    HEADER_BUILD_ID = 67
    FINISHED_ROUND = 68
    AUXTRACE = 71
    THREAD_MAP = 73
    CPU_MAP = 74
    EVENT_UPDATE = 78
    HEADER_FEATURE = 80
    COMPRESSED = 81
    COMPRESSED2 = 83
    LAST_FROM_PERF = 84


class Sample(IntFlag):
    """The `PERF_SAMPLE_*` bits of `sample_type`."""

    IP = 1 << 0
    TID = 1 << 1
    TIME = 1 << 2
    ADDR = 1 << 3
    READ = 1 << 4
    CALLCHAIN = 1 << 5
    ID = 1 << 6
    CPU = 1 << 7
    PERIOD = 1 << 8
    STREAM_ID = 1 << 9
    RAW = 1 << 10
    BRANCH_STACK = 1 << 11
    REGS_USER = 1 << 12
    STACK_USER = 1 << 13
    WEIGHT = 1 << 14
    DATA_SRC = 1 << 15
    IDENTIFIER = 1 << 16
    TRANSACTION = 1 << 17
    REGS_INTR = 1 << 18
    PHYS_ADDR = 1 << 19
    CGROUP = 1 << 21
    WEIGHT_STRUCT = 1 << 24


class Read(IntFlag):
    """The `PERF_FORMAT_*` bits of `read_format`."""

    TIME_ENABLED = 1 << 0
    TIME_RUNNING = 1 << 1
    ID = 1 << 2
    GROUP = 1 << 3
    LOST = 1 << 4


class Flag(IntFlag):
    """The bit-fields of `perf_event_attr`, in little-endian order."""

    DISABLED = 1 << 0
    INHERIT = 1 << 1
    EXCLUDE_USER = 1 << 4
    EXCLUDE_KERNEL = 1 << 5
    EXCLUDE_HV = 1 << 6
    EXCLUDE_IDLE = 1 << 7
    MMAP = 1 << 8
    COMM = 1 << 9
    FREQ = 1 << 10
    ENABLE_ON_EXEC = 1 << 12
    TASK = 1 << 13
    WATERMARK = 1 << 14
    SAMPLE_ID_ALL = 1 << 18
    EXCLUDE_GUEST = 1 << 20
    EXCLUDE_CALLCHAIN_KERNEL = 1 << 21
    EXCLUDE_CALLCHAIN_USER = 1 << 22
    MMAP2 = 1 << 23
    COMM_EXEC = 1 << 24
    USE_CLOCKID = 1 << 25
    CONTEXT_SWITCH = 1 << 26
    KSYMBOL = 1 << 29
    CGROUP = 1 << 32


PRECISE_SHIFT = 15
MODE_MASK, MODE_KERNEL, MODE_USER = 7, 1, 2
MISC_MMAP_DATA = MISC_EXEC = 1 << 13
"""Means non-executable on an MMAP, exec on a COMM, and synthesized by perf on a FORK."""
MISC_MMAP_BUILD_ID = 1 << 14
MISC_SWITCH_OUT, MISC_SWITCH_OUT_PREEMPT = 1 << 13, 1 << 14
MISC_BUILD_ID_SIZE = MISC_DROPPED_BY_BPF = 1 << 15
BRANCH_CALL_STACK, BRANCH_HW_INDEX, BRANCH_COUNTERS = 1 << 11, 1 << 17, 1 << 19
REGS_ABI_64 = 2
DEFAULT_MAX_STACK = 127
"""The default of the sysctl kernel.perf_event_max_stack."""
MAX_DEFERRED_STACK = 510
"""The capacity of the kernel's buffer for a deferred callchain, which no setting changes."""

_ATTR_FORMAT = "IIQQQQQIIQQQQIiQIHHIIQQ"
_ATTR_SIZE = struct.calcsize(f"<{_ATTR_FORMAT}")
# The leading fields of a sample, each one word.
_FIXED_FIELDS = (
    *(Sample.IDENTIFIER, Sample.IP, Sample.TID, Sample.TIME, Sample.ADDR),
    *(Sample.ID, Sample.STREAM_ID, Sample.CPU, Sample.PERIOD),
)
_TRAILER_FIELDS = (
    Sample.TID,
    Sample.TIME,
    Sample.ID,
    Sample.STREAM_ID,
    Sample.CPU,
    Sample.IDENTIFIER,
)


@dataclass
class Attr:
    """struct perf_event_attr."""

    type: int = 0
    size: int = _ATTR_SIZE
    config: int = 0
    period: int = 0
    sample_type: int = 0
    read_format: int = 0
    flags: int = 0
    wakeup: int = 0
    bp_type: int = 0
    config1: int = 0
    config2: int = 0
    branch_sample_type: int = 0
    regs_user: int = 0
    stack_user: int = 0
    clockid: int = 0
    regs_intr: int = 0
    aux_watermark: int = 0
    max_stack: int = 0
    reserved: int = 0
    aux_sample_size: int = 0
    aux_action: int = 0
    sig_data: int = 0
    config3: int = 0

    @classmethod
    def parse(cls, data: bytes, byte_order: str) -> Attr:
        """Decode an attribute of any size. Missing fields are 0, and unknown ones are ignored."""
        attr = cls(*struct.unpack_from(byte_order + _ATTR_FORMAT, data.ljust(_ATTR_SIZE, b"\0")))
        if byte_order == ">":  # Big-endian ABIs allocate bit-fields from the high bit.
            attr.flags = int(f"{attr.flags:064b}"[::-1], 2)
        return attr

    def pack(self) -> bytes:
        """Return the struct in native byte order."""
        return struct.pack("=" + _ATTR_FORMAT, *astuple(self))

    def get_field_positions(self) -> dict[int, int]:
        """Return the word index of each fixed sample field. The header is word 0."""
        present_fields = [field for field in _FIXED_FIELDS if self.sample_type & field.value]
        return {field: word_index for word_index, field in enumerate(present_fields, 1)}

    def get_trailer_positions(self) -> dict[int, int]:
        """Return the negative word index of each `sample_id` field of a non-sample."""
        if not self.flags & Flag.SAMPLE_ID_ALL.value:
            return {}
        present_fields = [field for field in _TRAILER_FIELDS if self.sample_type & field.value]
        return {
            field: word_index
            for word_index, field in enumerate(present_fields, -len(present_fields))
        }
