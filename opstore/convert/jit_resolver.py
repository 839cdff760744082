"""Resolving addresses in generated code by the jitdumps of their process and its ancestors.

A runtime buffers its dump, so a sample that is later than the dump's last record may be in code
that the file does not describe yet. Such a frame is *deferred*: its offset is its runtime address,
and its image has a time window and refers to the dumps. The symbolizer resolves it whenever it
runs. Windows grow with the age of the recording, so that long recordings have few of them.
"""

import os
from collections.abc import Callable

import numpy as np

from opstore.binary.jitdump import MAX_TIME
from opstore.convert.address_space import AddressSpace, MappingIndex, encode_mappings
from opstore.convert.jit_code import JitCode
from opstore.model.host import RecordingHost
from opstore.model.image import ANON, ANON_IMAGE, UNKNOWN_IMAGE, Image
from opstore.profile.arrays import Addresses, Ints, Mask

MIN_WINDOW_BITS, _MAX_WINDOW_BITS = 26, 34
_AGE_TO_WINDOW_BITS = 4
_SHARED_MEMORY_PREFIXES = ("/memfd:", "/dev/shm/")


class JitResolver:
    """Resolves one batch's addresses in the processes that have dumps. It may append to `images`."""

    def __init__(
        self,
        code_by_space: dict[int, JitCode],
        images: list[Image],
        host: RecordingHost,
        has_binary: Callable[[Image], bool],
    ) -> None:
        self._code_by_space, self._images = code_by_space, images
        self._host, self._has_binary = host, has_binary
        codes = {code for newest in code_by_space.values() for code in newest.list_dumps()}
        self._complete_times = {code: code.read_complete_time(host) for code in codes}

    def list_change_times(self, min_time: int) -> Ints:
        """Return the times from `min_time` at which a resolution may change, but window bounds."""
        times = [np.fromiter(self._complete_times.values(), np.int64)]
        offsets = {code.dump: code.reference.clock_offset for code in self._complete_times}
        for dump, offset in offsets.items():
            if dump.last_time + offset >= min_time:
                load_times = dump.loads["time"]
                times.append(load_times[load_times >= min_time - offset] + offset)
        return np.concatenate(times)

    def resolve_addresses(
        self,
        space_ids: Ints,
        addresses: Addresses,
        times: Ints,
        image_ids: Ints,
        offsets: Ints,
        may_defer: bool,
    ) -> None:
        """Overwrite the `image_ids` and `offsets` of the addresses that are in generated code."""
        rows = np.flatnonzero(np.isin(space_ids, list(self._code_by_space)))
        may_be_code, is_code_memory = self._classify_images(image_ids[rows])
        rows = rows[may_be_code[image_ids[rows]]]
        for space_id in np.unique(space_ids[rows]).tolist():
            code, space_rows = self._code_by_space[space_id], rows[space_ids[rows] == space_id]
            space_addresses, space_times = addresses[space_rows], times[space_rows]
            jit_ids, jit_offsets = _lookup_loads(code, space_addresses, space_times)
            is_loaded = jit_ids != UNKNOWN_IMAGE
            # Code is at a user address, so it fits in an offset.
            is_undescribed = ~is_loaded & is_code_memory[image_ids[space_rows]]
            is_undescribed &= space_addresses < MAX_TIME
            image_ids[space_rows[is_loaded]] = jit_ids[is_loaded]
            offsets[space_rows[is_loaded]] = jit_offsets[is_loaded]
            if may_defer:
                min_complete_time = min(map(self._complete_times.__getitem__, code.list_dumps()))
                deferred = space_rows[
                    is_loaded & (space_times >= self._complete_times[code])
                    | is_undescribed & (space_times >= min_complete_time)
                ]
                image_ids[deferred] = self._add_window_images(code, times[deferred])
                offsets[deferred] = addresses[deferred]

    def _classify_images(self, image_ids: Ints) -> tuple[Mask, Mask]:
        """Return, by image id, whether a load may override it, and whether it is only memory."""
        may_be_code, is_code_memory = np.zeros((2, len(self._images)), bool)
        may_be_code[: ANON_IMAGE + 1] = is_code_memory[ANON_IMAGE] = True
        for image_id in np.flatnonzero(np.bincount(image_ids)).tolist():
            image = self._images[image_id]
            if image.kind == "file" and not (
                image.build_id or ".so" in os.path.basename(image.name) or self._has_binary(image)
            ):
                may_be_code[image_id] = True
                is_code_memory[image_id] = image.name.startswith(
                    _SHARED_MEMORY_PREFIXES
                ) or image.name.endswith(" (deleted)")
        return may_be_code, is_code_memory

    def _add_window_images(self, code: JitCode, times: Ints) -> Ints:
        """Append an image for each window that contains some of `times`, and return their ids."""
        complete_time, dumps = self._complete_times[code], code.list_dumps()
        references = tuple(
            each.reference._replace(created=each.dump.created % MAX_TIME) for each in dumps
        )
        ages = (times >> MIN_WINDOW_BITS << MIN_WINDOW_BITS) - code.start_time
        bits = np.frexp(np.maximum(ages, 1))[1].astype(np.int64) - _AGE_TO_WINDOW_BITS
        bits = bits.clip(MIN_WINDOW_BITS, _MAX_WINDOW_BITS)
        starts = times >> bits << bits
        ends = starts + (1 << bits)
        starts = np.where(times >= complete_time, np.maximum(starts, complete_time), starts)
        keys = (starts - starts.min(initial=MAX_TIME)) * 64 + bits
        _, first_rows, window_ids = np.unique(keys, return_index=True, return_inverse=True)
        first_id = len(self._images)
        for start, end in zip(starts[first_rows].tolist(), ends[first_rows].tolist(), strict=True):
            mapping = self._images[code.image_id].mapping._replace(
                jitdumps=references,
                window=(start, end),
                pid=code.pid,
                mapped_at=self._host.get_wall_time(code.start_time),
            )
            key = f"{code.reference.key} {code.reference.end_time:x} {start:x} {end:x}"
            self._images.append(Image(ANON, "jit", key, mapping=mapping))
        return window_ids + first_id


def _lookup_loads(code: JitCode, addresses: Addresses, times: Ints) -> tuple[Ints, Ints]:
    """Return the image and dump offset of each address. Only sampled loads are indexed."""
    space, sorted_addresses = AddressSpace(code.pid), np.unique(addresses)
    for each in code.list_dumps():
        loads = each.dump.select_loads(sorted_addresses)
        loads["time"] = (loads["time"] + each.reference.clock_offset).clip(0)
        loads = loads[loads["time"] <= each.reference.end_time]
        space.log += encode_mappings(
            loads["time"],
            loads["start"],
            loads["size"].view(np.uint64),
            loads["offset"].view(np.uint64),
            np.full(len(loads), each.image_id),
        )
    space_ids = np.zeros(len(addresses), np.int64)
    return MappingIndex([space]).resolve_addresses(space_ids, addresses, times)
