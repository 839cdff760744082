"""The kernel objects of a recording: an event per thread and CPU, and a ring per CPU."""

import errno
import mmap
import os
import resource
import select
import threading
from contextlib import suppress
from dataclasses import replace

from opstore.errors import OpstoreError
from opstore.model.metadata import OFF_CPU_EVENT, Event
from opstore.perf.abi import Flag
from opstore.perf.attr_table import EventAttrTable
from opstore.perf.event_names import (
    CONTEXT_SWITCHES,
    SOFTWARE,
    SOFTWARE_EVENTS,
    get_event_name,
    get_event_unit,
)
from opstore.perf.syscall import read_sysctl
from opstore.recorder.diagnostics import (
    explain_kernel_only_event,
    explain_missing_wait_stacks,
    explain_open_error,
    explain_ring_error,
)
from opstore.recorder.event_descriptors import (
    DISABLE,
    ENABLE,
    open_with_fallback,
    read_ids,
    send_ioctl,
    sum_lost_counts,
)
from opstore.recorder.events import EventSpec, get_default_events, parse_events
from opstore.recorder.online_cpus import OnlineCpuMonitor
from opstore.recorder.procfs import (
    find_cgroup_directory,
    list_pids,
    list_process_trees,
    list_threads,
    read_thread_states,
)
from opstore.recorder.rings import RingSet
from opstore.recorder.sampling_options import SamplingOptions

_FLAG_PID_CGROUP = 4
_TOTAL_RING_BYTES = 8 << 20
_DEFAULT_RING_BYTES = 512 << 10
_MIN_RING_BYTES = 4 * mmap.PAGESIZE
_KERNEL_EVENTS = (CONTEXT_SWITCHES, (SOFTWARE, SOFTWARE_EVENTS.index("cpu-migrations")))


class PerfEventSet:
    """Opens the events that `options` describes, with sampling disabled.

    With `options.starts_at_exec` and `at_exec`, the target's exec enables sampling.
    """

    def __init__(self, options: SamplingOptions, at_exec: bool = True) -> None:
        self.options = options
        self.attr_table = EventAttrTable()
        self.events: list[Event] = []
        self.warnings: list[str] = []
        self.poller = select.epoll()
        self.rings = RingSet(self._handle_overflow)
        self._descriptors: list[int] = []
        self._tracking_descriptors: list[int] = []
        self._sampling_descriptors: list[int] = []
        self._cpu_by_descriptor: dict[int, int] = {}
        self._specs: list[EventSpec] = []
        self._cgroup_descriptor: int | None = None
        self._is_enabled = options.starts_at_exec and at_exec
        # Guards the descriptor lists, which the reader thread changes when a CPU comes online.
        self._lock = threading.Lock()
        self._unregistered_ids: list[tuple[int, list[int]]] = []
        self._retired_lost_count = self._tracking_lost_count = 0
        self._gap_start_time: int | None = None
        self._switch_gap_start_time: int | None = None
        self._switch_lost_count = 0
        self.unopened_tids: set[int] = set()
        """The targets' threads that started during the open, and so may have no events."""
        self._cpu_monitor = OnlineCpuMonitor()
        # Children that predate the recording are not sampled.
        self._excluded_pids = set(list_pids()) if options.pids else set()
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        try:
            self._open_events(at_exec)
        except BaseException:
            self.close()
            raise

    @property
    def samples_kernel(self) -> bool:
        """Whether any event samples kernel mode."""
        return any(not attr.flags & Flag.EXCLUDE_KERNEL for attr in self.attr_table.attrs)

    def _open_events(self, at_exec: bool) -> None:
        options, cpus, specs = self.options, sorted(self._cpu_monitor.cpus), self._parse_specs()
        if offline_cpus := sorted(set(options.cpus or ()) - set(cpus)):
            raise OpstoreError(f"CPU {offline_cpus[0]} is not online")
        threads = sorted({tid for pid in options.pids for tid in list_threads(pid)}) or [-1]
        tracking_spec = EventSpec(specs[0].name, options.build_tracking_attr(), None)
        ring_bytes = options.ring_bytes or max(_TOTAL_RING_BYTES // len(cpus), _DEFAULT_RING_BYTES)
        ring_bytes = max(1 << (ring_bytes.bit_length() - 1), mmap.PAGESIZE)
        while not self._open_rings(tracking_spec, threads, cpus, ring_bytes):
            ring_bytes //= 2
        self._ring_bytes = ring_bytes
        if not options.starts_at_exec:
            send_ioctl(self._descriptors, ENABLE)

        if options.cgroup:
            self._cgroup_descriptor = os.open(find_cgroup_directory(options.cgroup), os.O_RDONLY)
            self._descriptors.append(self._cgroup_descriptor)
        max_frequency = read_sysctl("perf_event_max_sample_rate") or 1000
        for spec in specs:
            spec = replace(
                spec, attr=options.build_sampling_attr(spec.attr, max_frequency, at_exec)
            )
            self._add_event(spec, self._open_sampling_event(spec, threads, cpus))
            if (
                spec.attr.flags & Flag.EXCLUDE_KERNEL
                and (spec.attr.type, spec.attr.config) in _KERNEL_EVENTS
            ):
                raise OpstoreError(explain_kernel_only_event(spec.name))
        if options.off_cpu:
            self._open_switch_event(threads, cpus, at_exec)

    def _open_switch_event(self, threads: list[int], cpus: list[int], at_exec: bool) -> None:
        options = self.options
        attr = options.build_sampling_attr(options.build_switch_attr(), 1, at_exec)
        spec = EventSpec(OFF_CPU_EVENT.name, attr)
        self._add_event(spec, self._open_sampling_event(spec, threads, cpus))
        self.events[-1] = OFF_CPU_EVENT
        # Switch records need no permission, but a switch's sample is always in kernel mode.
        if spec.attr.flags & Flag.EXCLUDE_KERNEL:
            self.warnings.append(explain_missing_wait_stacks())
        if options.pids:
            tids = {tid for pid in self.list_sampled_pids() for tid in read_thread_states(pid)}
            self.unopened_tids = tids - set(threads)

    def _parse_specs(self) -> list[EventSpec]:
        specs = [spec for text in self.options.events for spec in parse_events(text)]
        # Only a clock can be added to off-CPU time.
        return specs or (
            parse_events("cpu-clock") if self.options.off_cpu else get_default_events()
        )

    def _open_sampling_event(
        self, spec: EventSpec, threads: list[int], cpus: list[int]
    ) -> list[int]:
        targets, flags = threads, 0
        if self._cgroup_descriptor is not None:
            targets, flags = [self._cgroup_descriptor], _FLAG_PID_CGROUP
        selected_cpus = sorted({*cpus} & {*(self.options.cpus or cpus)} & {*(spec.cpus or cpus)})
        cpu_descriptors = self._open_on_targets(spec, targets, selected_cpus, flags)
        self.rings.attach_events(cpu_descriptors, self._ring_bytes)
        descriptors = [descriptor for _, descriptor in cpu_descriptors]
        self._sampling_descriptors += descriptors
        return descriptors

    def _open_tracking_event(
        self, spec: EventSpec, threads: list[int], cpus: list[int], ring_bytes: int
    ) -> list[int]:
        cpu_descriptors = self._open_on_targets(spec, threads, cpus, 0)
        self.rings.attach_events(cpu_descriptors, ring_bytes)
        descriptors = [descriptor for _, descriptor in cpu_descriptors]
        for descriptor in descriptors:
            self.poller.register(descriptor, select.EPOLLIN)
        self._tracking_descriptors += descriptors
        return descriptors

    def _open_rings(
        self, spec: EventSpec, threads: list[int], cpus: list[int], ring_bytes: int
    ) -> bool:
        """Open the tracking event and its rings. Return False if `ring_bytes` cannot be locked."""
        spec.attr.wakeup = ring_bytes // 8
        try:
            descriptors = self._open_tracking_event(spec, threads, cpus, ring_bytes)
        except OSError as error:
            can_shrink = not self.options.ring_bytes and ring_bytes > _MIN_RING_BYTES
            if not (can_shrink and error.errno in (errno.EPERM, errno.ENOMEM)):
                raise explain_ring_error(error) from error
            self._close_descriptors()
            return False
        self._add_event(replace(spec, name="tracking"), descriptors)
        return True

    def list_sampled_pids(self) -> set[int]:
        """Return the targets and their later descendants, or every process if there is no target."""
        if not self.options.pids:
            return set(list_pids())
        return list_process_trees(self.options.pids, self._excluded_pids)

    def open_new_cpus(self) -> None:
        """Open the events on CPUs that came online. A failure is appended to `warnings`."""
        for cpu, check_time in self._cpu_monitor.poll_new_cpus():
            # A task's events outlive a CPU's offline period. System-wide events do not.
            if cpu not in self.rings.by_cpu or not self.options.pids:
                self._begin_gap(check_time)
                self._begin_switch_gap(check_time)
                try:
                    with self._lock:
                        self._open_cpu(cpu)
                except (OSError, OpstoreError) as error:
                    self.warnings.append(f"CPU {cpu} came online, but is not sampled: {error}")

    def _open_cpu(self, cpu: int) -> None:
        self._retire_cpu(cpu)
        threads = [] if self.options.pids else [-1]
        for pid in self.list_sampled_pids() if self.options.pids else ():
            with suppress(OpstoreError):  # The process has just exited.
                threads += list_threads(pid)
        tracking_spec, *specs = self._specs
        descriptors = self._open_tracking_event(tracking_spec, threads, [cpu], self._ring_bytes)
        self._unregistered_ids.append((0, read_ids(descriptors)))
        send_ioctl(descriptors, ENABLE)
        # A PMU lists only its online CPUs.
        cpus_by_name = {spec.name: spec.cpus for spec in self._parse_specs()}
        for event_index, spec in enumerate(specs, 1):
            spec.cpus = cpus_by_name.get(spec.name, spec.cpus)
            descriptors = self._open_sampling_event(spec, threads, [cpu])
            self._unregistered_ids.append((event_index, read_ids(descriptors)))
            if self._is_enabled:
                send_ioctl(descriptors, ENABLE)

    def _retire_cpu(self, cpu: int) -> None:
        """Close the events of `cpu`'s previous online period. Its ring stays mapped."""
        for descriptor in self._tracking_descriptors + self._sampling_descriptors:
            if self._cpu_by_descriptor[descriptor] != cpu:
                continue
            send_ioctl([descriptor], DISABLE)
            if descriptor in self._sampling_descriptors:
                self._retired_lost_count += sum_lost_counts([descriptor])
                self._sampling_descriptors.remove(descriptor)
            else:
                self._tracking_lost_count -= sum_lost_counts([descriptor])
                self._tracking_descriptors.remove(descriptor)
            if descriptor != self.rings.by_cpu[cpu].descriptor:
                self._descriptors.remove(descriptor)
                os.close(descriptor)

    def register_new_ids(self) -> None:
        """Add the sample ids of new CPUs to `attr_table`, on the thread that reads it."""
        while self._unregistered_ids:
            self.attr_table.add_ids(*self._unregistered_ids.pop())

    def _open_on_targets(
        self, spec: EventSpec, targets: list[int], cpus: list[int], flags: int
    ) -> list[tuple[int, int]]:
        cpu_descriptors: list[tuple[int, int]] = []
        requested_flags = spec.attr.flags
        for target in targets:
            for cpu in cpus:
                try:
                    descriptor = open_with_fallback(spec, target, cpu, flags)
                except OSError as error:
                    if error.errno == errno.ESRCH and (cpu_descriptors or target != targets[-1]):
                        break  # That thread has just ended.
                    raise explain_open_error(error, spec, -1 if flags else target, cpu) from error
                self._descriptors.append(descriptor)
                self._cpu_by_descriptor[descriptor] = cpu
                cpu_descriptors.append((cpu, descriptor))
        if (spec.attr.flags & ~requested_flags) & Flag.EXCLUDE_KERNEL:
            self.warnings = [
                "the kernel is not accessible, so only user space is sampled: see `opstore doctor`"
            ]
        return cpu_descriptors

    def _add_event(self, spec: EventSpec, descriptors: list[int]) -> None:
        name = get_event_name(spec.attr, spec.name)
        if any(event.name == name for event in self.events):
            raise OpstoreError(f"event {name} is specified twice")
        self.attr_table.add_attr(spec.attr, read_ids(descriptors))
        self._specs.append(spec)
        self.events.append(Event(name, get_event_unit(spec.attr)))

    def enable_events(self) -> None:
        """Start sampling."""
        with self._lock:
            self._is_enabled = True
            send_ioctl(self._sampling_descriptors, ENABLE)

    def disable_events(self) -> None:
        """Stop sampling. The tracking event stays enabled."""
        with self._lock:
            self._is_enabled = False
            send_ioctl(self._sampling_descriptors, DISABLE)

    def read_lost_count(self) -> int:
        """Return the kernel's lost-sample count, which may include skipped timer ticks."""
        with self._lock:
            return self._retired_lost_count + sum_lost_counts(self._sampling_descriptors)

    def may_have_overflowed(self) -> bool:
        """Return whether any ring, as of its last drain, can have dropped a sample."""
        with self._lock:
            return any(ring.may_have_overflowed for ring in self.rings.by_cpu.values())

    def _begin_gap(self, start_time: int) -> None:
        self._gap_start_time = min(start_time, self._gap_start_time or start_time)

    def take_gap_start_time(self) -> int | None:
        """Return since when sideband records are missing, if any were lost since the last call."""
        start_time, self._gap_start_time = self._gap_start_time, None
        return start_time

    def _begin_switch_gap(self, start_time: int) -> None:
        self._switch_gap_start_time = min(start_time, self._switch_gap_start_time or start_time)

    def take_switch_gap_start_time(self) -> int | None:
        """Return since when context switches are missing, if any were lost since the last call."""
        start_time, self._switch_gap_start_time = self._switch_gap_start_time, None
        return start_time

    def _may_have_lost_switches(self) -> bool:
        """Return whether a sampling event lost records, given that a ring was full."""
        if not self.options.off_cpu:
            return False
        previous_count, self._switch_lost_count = self._switch_lost_count, self.read_lost_count()
        return self._switch_lost_count > previous_count or not self._specs[-1].attr.read_format

    def _has_lost_sideband(self) -> bool:
        """Return whether the tracking event lost records. Linux before 6.0 does not say."""
        previous_count = self._tracking_lost_count
        self._tracking_lost_count = sum_lost_counts(self._tracking_descriptors)
        return self._tracking_lost_count > previous_count or not self._specs[0].attr.read_format

    def wait_readable(self, timeout_seconds: float) -> None:
        """Block until a ring is readable or `timeout_seconds` elapse."""
        for descriptor, events in self.poller.poll(timeout_seconds):
            if events & select.EPOLLHUP:
                self.poller.unregister(descriptor)

    def _handle_overflow(self, start_time: int) -> None:
        if self._has_lost_sideband():
            self._begin_gap(start_time)
        if self._may_have_lost_switches():
            self._begin_switch_gap(start_time)

    def _close_descriptors(self) -> None:
        self.rings.close()
        while self._descriptors:
            with suppress(OSError):
                os.close(self._descriptors.pop())

    def close(self) -> None:
        self._close_descriptors()
        self._cpu_monitor.close()
        self.poller.close()
