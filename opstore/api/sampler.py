"""Streams samples to the caller's event loop."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from opstore.api.reports import Names, normalize_names
from opstore.convert.converter import SampleConverter
from opstore.model.image import Image
from opstore.recorder.event_set import PerfEventSet
from opstore.recorder.live_converter import LiveConverter
from opstore.recorder.ring_reader import RingBufferReader
from opstore.recorder.sampling_options import SamplingOptions
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.symbolize.symbolizer import Symbolizer
from opstore.unwind.unwinder import Unwinder
lazy from opstore.binary.elf import Elf
lazy from opstore.profile.block import Block

_DEFAULT_FREQUENCY = 1000


class Location(NamedTuple):
    """A stack frame: its symbol, its image, and the offset in that image."""

    symbol: str
    image: str
    offset: int


class Sample(NamedTuple):
    """One symbolized sample."""

    time: int
    """In nanoseconds, as time.monotonic_ns() counts."""
    event: str
    period: int
    comm: str
    pid: int
    tid: int
    stack: tuple[Location, ...]
    """The sampled location, then its callers if stacks are enabled."""


def _build_stacks(block: Block) -> list[tuple[Location, ...]]:
    """Return the stack of each row of `block`, innermost frame first."""
    names = block.symbols.columns.name
    columns = (block.symbols.symbol_id_by_location, block.location_image, block.location_offset)
    locations = [
        Location(names[symbol], block.images[image].name, offset)
        for symbol, image, offset in zip(*(column.tolist() for column in columns), strict=True)
    ]
    frames, depths = block.tree.expand_paths(block.rows.node)
    frame_locations = (locations[frame] for frame in frames.tolist())
    return [tuple(islice(frame_locations, depth)) for depth in depths.tolist()]


class Sampler(AbstractContextManager["Sampler"]):
    """Samples a process, by default this one, until it is closed. Nothing is stored."""

    def __init__(
        self,
        pid: int | None = None,
        *,
        events: Names = (),
        frequency: int | None = None,
        period: int | None = None,
        stacks: bool | str = False,
    ) -> None:
        call_graph = "fp" if stacks is True else stacks or ""
        if frequency is None and period is None:
            frequency = _DEFAULT_FREQUENCY
        options = SamplingOptions(
            normalize_names(events), frequency, period, call_graph, [pid or os.getpid()]
        )
        self._pending_samples: deque[Sample] = deque()
        with ExitStack() as exit_stack:
            self._event_set = exit_stack.enter_context(closing(PerfEventSet(options)))
            self._converter = exit_stack.enter_context(closing(LiveConverter(self._event_set)))
            self._symbolizer = exit_stack.enter_context(
                closing(Symbolizer(self._converter.host, SymbolSearchPaths(), None))
            )
            self._unwinder = Unwinder(self._open_image_files)
            self._ready_descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            exit_stack.callback(os.close, self._ready_descriptor)
            # Only the first poll sees a ring as readable, and registering it in a loop polls it.
            self._ring_reader = RingBufferReader(self._converter, self._signal_ready, 1)
            self._ring_reader.start()
            exit_stack.callback(self._ring_reader.stop_thread)
            self._event_set.enable_events()
            self._exit_stack = exit_stack.pop_all()

    def _signal_ready(self) -> None:
        os.eventfd_write(self._ready_descriptor, 1)

    def fileno(self) -> int:
        """Return a descriptor that is readable while samples are pending."""
        return self._ready_descriptor

    @property
    def lost(self) -> int:
        """The number of samples that the kernel dropped because the rings were full."""
        self._collect_samples()  # Their periods tell skipped timer ticks from losses.
        if self._pending_samples:
            self._signal_ready()
        return self._converter.get_counters()["lost"]

    def _collect_samples(self) -> None:
        self._pending_samples += sorted(self._iter_new_samples())

    def read(self, max_samples: int | None = None) -> list[Sample]:
        """Remove and return up to `max_samples` of the oldest samples, without blocking."""
        if max_samples is None or len(self._pending_samples) < max_samples:
            with suppress(BlockingIOError):
                os.eventfd_read(self._ready_descriptor)
            self._collect_samples()
        sample_count = (
            len(self._pending_samples)
            if max_samples is None
            else min(max_samples, len(self._pending_samples))
        )
        samples = [self._pending_samples.popleft() for _ in range(sample_count)]
        if self._pending_samples:
            self._signal_ready()
        return samples

    def _iter_new_samples(self) -> Iterator[Sample]:
        for batch in self._ring_reader.take_batches(completely=True):
            for sample_converter in self._converter.create_converters(batch, self._unwinder):
                yield from self._iter_converted_samples(sample_converter)

    def _open_image_files(self, image: Image) -> tuple[Elf | None, Elf | None]:
        [image] = self._converter.mapped_files.attach_descriptors([image])
        return self._symbolizer.open_image_files(image)

    def _iter_converted_samples(self, sample_converter: SampleConverter) -> Iterator[Sample]:
        block = sample_converter.convert_samples(per_sample=True)
        block = replace(block, images=self._converter.mapped_files.attach_descriptors(block.images))
        block = self._symbolizer.symbolize_block(block)
        rows, times = block.rows, sample_converter.times.tolist()
        columns = (rows.context.tolist(), rows.event.tolist(), rows.period.tolist())
        for context_index, event, period, stack in zip(*columns, _build_stacks(block), strict=True):
            comm, pid, tid = block.contexts[context_index][:3]
            yield Sample(
                times[context_index], block.events[event].name, period, comm, pid, tid, stack
            )

    def close(self) -> None:
        """Stop sampling and release the events."""
        self._exit_stack.close()

    def __exit__(self, *_: object) -> None:
        self.close()
