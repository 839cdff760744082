"""Sampling options, and their translation to perf_event_attr."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opstore.errors import OpstoreError, UsageError
from opstore.perf import abi
from opstore.perf.abi import Attr, Flag, Read, Sample
from opstore.perf.event_names import CONTEXT_SWITCHES, SOFTWARE, SOFTWARE_EVENTS
from opstore.perf.syscall import is_clock_event

DEFAULT_FREQUENCY = 4000
DEFAULT_STACK_BYTES = 8192
MAX_STACK_BYTES = 65528
_USER_REGISTERS = {"x86_64": 0xFF0FFF, "aarch64": (1 << 33) - 1}
_BRANCH_USER = 1
_MIN_TIMER_PERIOD_NS = 10_000
_TRACKING = Flag.MMAP | Flag.MMAP2 | Flag.COMM | Flag.COMM_EXEC | Flag.TASK


@dataclass
class SamplingOptions:
    """The events, rate and targets to sample. Invalid combinations raise `UsageError`."""

    events: Sequence[str] = ()
    frequency: int | None = None
    period: int | None = None
    call_graph: str = ""
    """Empty, fp, lbr, dwarf or dwarf,BYTES."""
    pids: Sequence[int] = ()
    """If empty, sampling is system-wide."""
    starts_at_exec: bool = False
    cpus: Sequence[int] | None = None
    cgroup: str | None = None
    sample_cpu: bool = False
    no_idle: bool = False
    ring_bytes: int | None = None
    off_cpu: bool = False

    def __post_init__(self) -> None:
        if self.frequency is not None and self.period is not None:
            raise UsageError("give a frequency or a count, not both")
        if self.off_cpu and (self.cpus is not None or self.cgroup):
            raise UsageError(
                "--off-cpu cannot be combined with --cpu or --cgroup: "
                "a thread that runs elsewhere would appear to be waiting"
            )
        if self.off_cpu and self.call_graph == "lbr":
            raise UsageError("--off-cpu needs --call-graph fp or dwarf, not lbr")
        if 0 in (self.frequency, self.period):
            raise UsageError("a frequency or a count must be at least 1")
        method, comma, size_text = self.call_graph.partition(",")
        has_size = (
            method == "dwarf" and size_text.isdecimal() and 0 < int(size_text) <= MAX_STACK_BYTES
        )
        if method not in ("", "fp", "lbr", "dwarf") or (comma and not has_size):
            raise UsageError(
                f"the call graph is fp, lbr, dwarf, or dwarf,BYTES up to {MAX_STACK_BYTES}"
            )

    def build_tracking_attr(self) -> Attr:
        """Return a dummy event that reports mmaps and forks even while sampling is disabled."""
        attr = Attr(SOFTWARE, config=SOFTWARE_EVENTS.index("dummy"), period=1)
        attr.flags = int(_TRACKING | Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV | Flag.WATERMARK)
        attr.flags |= Flag.ENABLE_ON_EXEC * self.starts_at_exec
        attr.flags |= (Flag.CGROUP | Flag.KSYMBOL) * (not self.pids)
        attr.read_format = int(Read.LOST)
        return self._add_common_fields(attr)

    def build_switch_attr(self) -> Attr:
        """Return an event that samples each switch-out, and reports every switch."""
        event_type, config = CONTEXT_SWITCHES
        return Attr(event_type, config=config, period=1, flags=Flag.CONTEXT_SWITCH.value)

    def build_sampling_attr(self, event_attr: Attr, max_frequency: int, at_exec: bool) -> Attr:
        """Return `event_attr` with the rate and sample fields set.

        `max_frequency` limits only the default frequency.
        """
        attr = self._add_common_fields(event_attr)
        attr.read_format = int(Read.LOST)
        attr.flags |= Flag.ENABLE_ON_EXEC * (self.starts_at_exec and at_exec)
        attr.sample_type |= Sample.CGROUP * (not self.pids)
        if not attr.period:
            attr.period = self.period or self.frequency or min(DEFAULT_FREQUENCY, max_frequency)
            attr.flags |= Flag.FREQ * (self.period is None)
        if is_clock_event(attr) and not attr.flags & Flag.FREQ:
            # The kernel's timer never fires sooner, but its samples would claim the shorter period.
            attr.period = max(attr.period, _MIN_TIMER_PERIOD_NS)
        # A clock's period includes skipped ticks. With this field and a fixed period, other
        # software events would be sampled on every occurrence.
        attr.sample_type |= Sample.PERIOD * bool(attr.flags & Flag.FREQ or is_clock_event(attr))
        method, _, size_text = self.call_graph.partition(",")
        attr.sample_type |= Sample.CALLCHAIN * bool(method)
        if method == "dwarf":
            if not (registers := _USER_REGISTERS.get(os.uname().machine)):
                raise OpstoreError("--call-graph dwarf works on x86-64 and AArch64. Use -g.")
            attr.sample_type |= Sample.REGS_USER | Sample.STACK_USER
            attr.flags |= Flag.EXCLUDE_CALLCHAIN_USER
            attr.regs_user, attr.stack_user = (
                registers,
                -(-int(size_text or DEFAULT_STACK_BYTES) // 8) * 8,
            )
        elif method == "lbr":
            attr.sample_type |= Sample.BRANCH_STACK
            attr.branch_sample_type = abi.BRANCH_CALL_STACK | _BRANCH_USER
        attr.sample_type, attr.flags = int(attr.sample_type), int(attr.flags)
        return attr

    def _add_common_fields(self, attr: Attr) -> Attr:
        fields = Sample.IDENTIFIER | Sample.IP | Sample.TID | Sample.TIME
        fields |= Sample.CPU * (self.sample_cpu or not self.pids or self.cpus is not None)
        flags = attr.flags | Flag.DISABLED | Flag.SAMPLE_ID_ALL | Flag.USE_CLOCKID
        flags |= Flag.INHERIT * bool(self.pids)
        return replace(
            attr, sample_type=int(fields), flags=int(flags), clockid=time.CLOCK_MONOTONIC
        )
