"""The metadata of a perf.data, from a file's header and features or from a pipe's records."""

import struct
from collections import Counter
from typing import IO

from opstore.errors import FormatError
from opstore.model.host import RecordingHost
from opstore.model.metadata import OFF_CPU_EVENT, Event
from opstore.perf import abi
from opstore.perf.abi import Attr, Flag, Record, Sample
from opstore.perf.attr_table import MAX_EVENTS, EventAttrTable
from opstore.perf.event_names import (
    CONTEXT_SWITCHES,
    TRACEPOINT,
    get_event_name,
    get_event_unit,
    is_perf_off_cpu_event,
)
from opstore.perf.sideband import decode_c_string
from opstore.readers.perfdata.target_maps import count_mapped_cpus, parse_thread_map
lazy from opstore.perf.transitions import SchedSwitchLayout
lazy from opstore.readers.perfdata.tracing_data import (
    parse_sched_switch_layout,
    parse_tracepoint_names,
)

BYTE_ORDERS = {b"PERFILE2": "<", b"2ELIFREP": ">"}
PIPE_HEADER_SIZE = 16
MAX_SECTION_BYTES = 1 << 28
_BUILD_ID, _HOSTNAME, _OSRELEASE, _ARCH, _CPUDESC, _EVENT_DESC = 2, 3, 4, 6, 8, 12
_TRACING_DATA, _CPU_COUNT, _SAMPLE_TIME, DIR_FORMAT, _CLOCK_DATA = 1, 7, 21, 24, 29
_STRING_FEATURES = (_HOSTNAME, _OSRELEASE, _ARCH, _CPUDESC)
_UPDATE_NAME = 2
_SCHED_SWITCH = "sched:sched_switch"
_CLOCK_REALTIME, _CLOCK_MONOTONIC = 0, 1
HEADER_RECORDS = (
    *(Record.HEADER_ATTR, Record.HEADER_EVENT_TYPE, Record.HEADER_BUILD_ID),
    *(Record.EVENT_UPDATE, Record.HEADER_FEATURE, Record.THREAD_MAP, Record.CPU_MAP),
)


class PerfHeader:
    """The event attributes, event names and recording host parsed so far."""

    def __init__(self, byte_order: str) -> None:
        self.order = byte_order
        self.attr_table = EventAttrTable()
        self.host = RecordingHost()
        self.cpu = ""
        self.features: set[int] = set()
        self._event_names: dict[int, str] = {}
        self._tracepoints: dict[int, str] = {}
        self.target_tids: list[int] = []
        self.sched_switch_layout: SchedSwitchLayout | None = None
        self._online_cpu_count = 0
        self._recorded_cpu_count: int | None = None

    @property
    def is_system_wide(self) -> bool:
        """Whether perf recorded every thread."""
        return self.target_tids == [-1]

    def has_switch_records(self) -> bool:
        """Return whether perf was run with --switch-events."""
        return any(attr.flags & Flag.CONTEXT_SWITCH for attr in self.attr_table.attrs)

    def find_switch_event(self) -> int | None:
        """Return the event that samples context switches, preferring one that samples them all."""
        candidates = [
            (attr.period != 1 or bool(attr.flags & Flag.FREQ), index)
            for index, (attr, event) in enumerate(
                zip(self.attr_table.attrs, self.list_events(), strict=False)
            )
            if (attr.type, attr.config) == CONTEXT_SWITCHES
            or (attr.type == TRACEPOINT and event.name.startswith(_SCHED_SWITCH))
        ]
        return min(candidates)[1] if candidates else None

    def has_every_switch(self, switch_event: int) -> bool:
        """Return whether each switch-in and switch-out of the recorded threads has a record."""
        attrs = self.attr_table.attrs
        if (
            not self.attr_table.has_times
            or not all(attr.sample_type & Sample.TID for attr in attrs)
            or (self._recorded_cpu_count or self._online_cpu_count) < self._online_cpu_count
        ):
            return False
        attr = attrs[switch_event]
        # Another thread's sample shows a switch-in, so all threads must have been recorded.
        return self.has_switch_records() or bool(
            self.is_system_wide
            and self.sched_switch_layout
            and (attr.type, attr.period) == (TRACEPOINT, 1)
            and attr.sample_type & Sample.RAW
            and not attr.flags & Flag.FREQ
        )

    def list_events(self) -> list[Event]:
        """Return one event for each attribute. A duplicate name gets the suffix `#N`."""
        events: list[Event] = []
        name_counts: Counter[str] = Counter()
        for index, attr in enumerate(self.attr_table.attrs):
            default_name = self._tracepoints.get(attr.config, "") if attr.type == TRACEPOINT else ""
            name = get_event_name(attr, self._event_names.get(index) or default_name)
            name_counts[name] += 1
            name += f"#{name_counts[name]}" if name_counts[name] > 1 else ""
            is_off_cpu = index in self.attr_table.off_cpu_events
            events.append(OFF_CPU_EVENT if is_off_cpu else Event(name, get_event_unit(attr)))
        return events

    def read_file_header(self, file: IO[bytes], file_size: int) -> tuple[int, int]:
        """Parse the header. Return the data offset and size (0 if perf was killed)."""

        def read_section(offset: int, length: int) -> bytes:
            if offset + length > file_size or length > MAX_SECTION_BYTES:
                raise FormatError(
                    f"its header has a section of {length} bytes at offset {offset}, but the file "
                    f"has {file_size} bytes and the section limit is {MAX_SECTION_BYTES}"
                )
            file.seek(offset)
            return file.read(length)

        header = read_section(0, min(104, file_size)).ljust(104, b"\0")
        entry_size, attrs_offset, attrs_size, data_offset, data_size = self._unpack("16x5Q", header)
        if (
            entry_size < 80
            or not 0 < attrs_size // entry_size <= MAX_EVENTS
            or data_offset > file_size
        ):
            raise FormatError(
                f"its header is truncated or lists no events: attr_size is {entry_size}, "
                f"attrs.size {attrs_size}, data.offset {data_offset} and the file size {file_size}"
            )
        attrs, id_bytes = read_section(attrs_offset, attrs_size), 0
        for end in range(entry_size, attrs_size + 1, entry_size):
            ids = read_section(*self._unpack("QQ", attrs, end - 16))
            if (id_bytes := id_bytes + len(ids)) > file_size:
                raise FormatError(
                    f"its event id sections total {id_bytes} of the file's {file_size} bytes"
                )
            self._add_event(attrs[end - entry_size : end - 16], ids)

        feature_bitmap = self._decode_feature_bitmap(header)
        self.features = {bit for bit in range(256) if feature_bitmap >> bit & 1}
        table_offset = data_offset + data_size
        if data_size and table_offset + 16 * len(self.features) <= file_size:
            table = read_section(table_offset, 16 * len(self.features))
            for index, feature in enumerate(sorted(self.features)):
                offset, length = self._unpack("QQ", table, 16 * index)
                if offset + length <= file_size and feature in (
                    *_STRING_FEATURES,
                    _TRACING_DATA,
                    _CPU_COUNT,
                    _BUILD_ID,
                    _EVENT_DESC,
                    _SAMPLE_TIME,
                    _CLOCK_DATA,
                ):
                    self._read_feature(feature, read_section(offset, length))
        return data_offset, data_size

    def _decode_feature_bitmap(self, header: bytes) -> int:
        """Infer the writer's word size from the hostname bit, which perf always sets."""
        for layout, width in (("72x4Q", 64), ("72x8I", 32)):
            bitmap_words = self._unpack(layout, header)
            if bitmap_words[0] >> _HOSTNAME & 1 or width == 32:
                return sum(word << width * index for index, word in enumerate(bitmap_words))
        return 0

    def read_record(self, record_type: int, data: bytes) -> None:
        """Apply a record whose type is in `HEADER_RECORDS`."""
        if record_type == Record.HEADER_ATTR:
            end = 8 + self._unpack("12xI", data)[0]
            self._add_event(data[8:end], data[end:])
        elif record_type == Record.HEADER_FEATURE:
            self._read_feature(self._unpack("8xQ", data)[0], data[16:])
        elif record_type == Record.HEADER_BUILD_ID:
            self._read_build_ids(data)
        elif record_type == Record.HEADER_EVENT_TYPE:
            self._tracepoints[self._unpack("8xQ", data)[0]] = decode_c_string(data, 16)
        elif record_type == Record.THREAD_MAP:
            self.target_tids = parse_thread_map(data, self.order)
        elif record_type == Record.CPU_MAP:
            self._recorded_cpu_count = count_mapped_cpus(data, self.order)
        elif record_type == Record.EVENT_UPDATE:
            update_type, event_id = self._unpack("8xQQ", data)
            if update_type == _UPDATE_NAME and event_id in self.attr_table.by_id:
                self._set_event_name(self.attr_table.by_id[event_id], decode_c_string(data, 24))

    def read_tracing_data(self, data: bytes) -> None:
        """Name tracepoints from the payload of a HEADER_TRACING_DATA record."""
        self._tracepoints |= parse_tracepoint_names(data)
        self.sched_switch_layout = parse_sched_switch_layout(data)

    def _set_event_name(self, index: int, name: str) -> None:
        self._event_names[index] = name
        attrs = self.attr_table.attrs
        if index < len(attrs) and is_perf_off_cpu_event(attrs[index], name):
            self.attr_table.off_cpu_events.add(index)

    def _add_event(self, encoded_attr: bytes, ids: bytes) -> None:
        attr = Attr.parse(encoded_attr, self.order)
        self.attr_table.add_attr(attr, self._unpack(f"{len(ids) // 8}Q", ids))
        if attr.flags & Flag.USE_CLOCKID:
            self.host.clock_id = attr.clockid
            self.host.monotonic_clock |= attr.clockid == _CLOCK_MONOTONIC
            if attr.clockid == _CLOCK_REALTIME:
                self.host.clock_offset = 0

    def _read_feature(self, feature: int, data: bytes) -> None:
        if feature == _HOSTNAME:
            self.host.hostname = decode_c_string(data, 4)
        elif feature == _OSRELEASE:
            self.host.kernel = decode_c_string(data, 4)
        elif feature == _ARCH:
            self.host.arch = decode_c_string(data, 4)
        elif feature == _CPUDESC:
            self.cpu = decode_c_string(data, 4)
        elif feature == _TRACING_DATA:
            self.sched_switch_layout = parse_sched_switch_layout(data)
        elif feature == _CPU_COUNT and len(data) >= 8:
            self._online_cpu_count = self._unpack("4xI", data)[0]
        elif feature == _BUILD_ID:
            self._read_build_ids(data)
        elif feature == _SAMPLE_TIME:
            last_time = self._unpack("QQ", data)[1]
            # After --off-cpu, it is the placeholder timestamp of the last total.
            self.host.last_time = last_time if last_time < 2**63 else 0
        elif feature == _CLOCK_DATA:
            version, wall_time, clock_time = self._unpack("I4xqq", data)
            if version == 1 and wall_time > 0 and clock_time > 0:
                self.host.clock_offset = wall_time - clock_time
        elif feature == _EVENT_DESC:
            count, attr_size = self._unpack("II", data)
            position = 8
            for index in range(count):
                id_count, length = self._unpack("II", data, position + attr_size)
                position += attr_size + 8
                self._set_event_name(index, decode_c_string(data[position : position + length], 0))
                position += length + 8 * id_count

    def _read_build_ids(self, data: bytes) -> None:
        position = 0
        while position + 36 < len(data):
            misc, size = self._unpack("4xHH", data, position)
            entry = data[position : position + size]
            if len(entry) <= 36:
                raise FormatError(
                    f"its build-id entry at offset {position} has only {len(entry)} bytes"
                )
            length = min(entry[32], 20) if misc & abi.MISC_BUILD_ID_SIZE else 20
            if misc & abi.MODE_MASK <= abi.MODE_USER:
                self.host.build_ids[decode_c_string(entry, 36)] = entry[12 : 12 + length].hex()
            position += size

    def _unpack(self, layout: str, data: bytes, offset: int = 0) -> tuple[int, ...]:
        try:
            return struct.unpack_from(self.order + layout, data, offset)
        except struct.error:
            raise FormatError(
                f"its header is malformed: a field at offset {offset} needs "
                f"{struct.calcsize(self.order + layout)} bytes, but its section has {len(data)}"
            ) from None
