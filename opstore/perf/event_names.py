"""The kernel's generic events by name, and the name and unit of a recorded event."""

import re

from opstore.perf.abi import Attr, Flag, Sample

HARDWARE, SOFTWARE, TRACEPOINT, CACHE, RAW = range(5)
HARDWARE_EVENTS = (
    *("cycles", "instructions", "cache-references", "cache-misses", "branches", "branch-misses"),
    *("bus-cycles", "stalled-cycles-frontend", "stalled-cycles-backend", "ref-cycles"),
)
SOFTWARE_EVENTS = (
    *("cpu-clock", "task-clock", "page-faults", "context-switches", "cpu-migrations"),
    *("minor-faults", "major-faults", "alignment-faults", "emulation-faults", "dummy"),
)
CONTEXT_SWITCHES = (SOFTWARE, SOFTWARE_EVENTS.index("context-switches"))
"""The type and config of that event."""
_BPF_OUTPUT = 10
_CACHES = ("L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node")
_OPERATIONS = (("loads", "load"), ("stores", "store"), ("prefetches", "prefetch"))
_MODIFIERS = re.compile(r"(?<=/)[ukhIGHpPSDWebR]+$|:[ukhIGHpPSDWebR]+(?=/?$)")
_SAMPLING_TERMS = re.compile(r"(?<=[/,])(?:period|freq|call-graph|stack-size|max-stack)=\w+,?")


def list_generic_events() -> dict[str, tuple[int, int]]:
    """Return the type and config of each CPU-independent event, by name."""
    events = {name: (HARDWARE, config) for config, name in enumerate(HARDWARE_EVENTS)}
    events |= {name: (SOFTWARE, config) for config, name in enumerate(SOFTWARE_EVENTS)}
    for cache, cache_name in enumerate(_CACHES):
        for operation, (plural, singular) in enumerate(_OPERATIONS):
            config = cache | operation << 8
            events[f"{cache_name}-{plural}"] = (CACHE, config)
            events[f"{cache_name}-{singular}-misses"] = (CACHE, config | 1 << 16)
    return events


def get_event_name(attr: Attr, recorded_name: str = "") -> str:
    """Return the canonical name: `:u` and `:k` are kept, sampling modifiers dropped."""
    name = (
        _SAMPLING_TERMS.sub("", _MODIFIERS.sub("", recorded_name))
        .replace(",/", "/")
        .removesuffix("//")
    )
    if not name:
        name_by_encoding = {encoding: name for name, encoding in list_generic_events().items()}
        default_name = (
            f"r{attr.config:x}" if attr.type == RAW else f"type{attr.type}/{attr.config:#x}/"
        )
        name = name_by_encoding.get((attr.type, attr.config), default_name)
    privilege_level = {Flag.EXCLUDE_KERNEL.value: "u", Flag.EXCLUDE_USER.value: "k"}.get(
        attr.flags & (Flag.EXCLUDE_USER | Flag.EXCLUDE_KERNEL)
    )
    return (
        f"{name}{'' if name.endswith('/') else ':'}{privilege_level}" if privilege_level else name
    )


def is_perf_off_cpu_event(attr: Attr, recorded_name: str) -> bool:
    """Return whether the event is that of `perf record --off-cpu`, and has durations."""
    return (
        (attr.type, attr.config) == (SOFTWARE, _BPF_OUTPUT)
        and recorded_name.partition(":")[0] == "offcpu-time"
        and bool(attr.sample_type & (Sample.RAW | Sample.PERIOD))
    )


def get_event_unit(attr: Attr) -> str:
    """Return the unit of the event's period: `nanoseconds`, `cycles` or `count`."""
    if attr.type == SOFTWARE and attr.config <= 1:
        return "nanoseconds"
    generic_config = attr.config & 0xFFFFFFFF  # On hybrid CPUs the PMU is in the high half.
    is_cycles = attr.type == HARDWARE and generic_config in (0, 6, 7, 8, 9)
    return "cycles" if is_cycles else "count"
