"""Vendor event names, from libpfm4 if it is installed."""

import ctypes
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

from opstore.errors import UsageError
from opstore.perf.abi import Attr, Flag

_KERNEL_AND_USER = 1 | 8
_OS_NONE, _OS_PERF_EVENT_EXTENDED = 0, 2
_NOT_FOUND = -4
_CORE_PMU = _UNIT_MASK = 1
_MAX_PMUS = 2048
_COPIED_FLAGS = Flag.EXCLUDE_USER.value | Flag.EXCLUDE_KERNEL.value | Flag.FREQ.value | 3 << 15


def _build_int_fields(names: str) -> list[tuple[str, type[c_int]]]:
    return [(name, c_int) for name in names.split()]


# The structures of perfmon/pfmlib.h. A size of 0 asks for the first version of each.
class _Encoding(ctypes.Structure):
    _fields_ = (
        *(("attr", c_void_p), ("full_name", c_void_p), ("size", c_size_t)),
        *_build_int_fields("index cpu flags padding"),
    )


class _PmuInfo(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("description", c_char_p), ("size", c_size_t)),
        *_build_int_fields("pmu type events first_event encodings counters fixed_counters flags"),
    )


_COMMON_FIELDS = (
    *(("name", c_char_p), ("description", c_char_p), ("equivalent", c_char_p)),
    *(("size", c_size_t), ("code", c_uint64)),
)


class _EventInfo(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        *_build_int_fields("pmu data_type index attributes reserved flags"),
    )


class _AttributeInfo(ctypes.Structure):
    _fields_ = (
        *_COMMON_FIELDS,
        *_build_int_fields("type index padding control flags"),
        ("default", c_uint64),
    )


@cache
def _load_library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libpfm.so.4")
    except OSError:
        return None
    library.pfm_strerror.restype = c_char_p
    return None if library.pfm_initialize() else library


def is_installed() -> bool:
    """Return whether libpfm4 loads and initializes."""
    return _load_library() is not None


def encode_event(name: str) -> Attr | None:
    """Return the attributes of event `name`, or None if it or the library is missing."""
    if not (library := _load_library()) or not name.isascii():
        return None
    buffer = ctypes.create_string_buffer(Attr().pack(), 512)
    encoding = _Encoding(attr=ctypes.addressof(buffer))
    status = library.pfm_get_os_event_encoding(
        name.encode(), _KERNEL_AND_USER, _OS_PERF_EVENT_EXTENDED, byref(encoding)
    )
    if status == _NOT_FOUND:
        return None
    if status:
        cause = library.pfm_strerror(status).decode()
        event = name.rpartition("::")[2].partition(":")[0]
        raise UsageError(
            f"libpfm4 cannot encode {name}: {cause}. `opstore events '{event}*'` lists its forms"
        )
    attr = Attr.parse(buffer.raw, "<" if sys.byteorder == "little" else ">")
    return Attr(
        type=attr.type,
        config=attr.config,
        config1=attr.config1,
        config2=attr.config2,
        period=attr.period,
        flags=attr.flags & _COPIED_FLAGS,
    )


def iter_events() -> Iterator[tuple[str, str]]:
    """Yield the name and description of each event of this CPU, once for each unit mask."""
    if not (library := _load_library()):
        return
    for pmu_id in range(_MAX_PMUS):
        pmu = _PmuInfo()
        if library.pfm_get_pmu_info(pmu_id, byref(pmu)) or pmu.type != _CORE_PMU:
            continue
        is_present = pmu.flags & (1 if sys.byteorder == "little" else 1 << 31)
        index = pmu.first_event if is_present else -1
        while index >= 0:
            yield from _list_event_variants(library, index)
            index = library.pfm_get_event_next(index)


def _list_event_variants(library: ctypes.CDLL, index: int) -> list[tuple[str, str]]:
    event, variants = _EventInfo(), []
    if library.pfm_get_event_info(index, _OS_NONE, byref(event)):
        return []
    for attribute_index in range(event.attributes):
        mask = _AttributeInfo()
        status = library.pfm_get_event_attr_info(index, attribute_index, _OS_NONE, byref(mask))
        if not status and mask.type == _UNIT_MASK:
            variants.append((event.name + b":" + mask.name, mask.description))
    return [
        (name.decode(), " ".join((description or b"").decode(errors="replace").split()))
        for name, description in variants or [(event.name, event.description)]
    ]
