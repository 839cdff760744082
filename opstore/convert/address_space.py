"""Address spaces as logs of mappings, and the vectorized lookup of (space, address, time)."""

import struct
from collections.abc import Sequence

import numpy as np

from opstore.convert.versioned_map import AsOfIndex
from opstore.errors import FormatError
from opstore.model.addresses import FileOffset, RuntimeAddress
from opstore.model.image import UNKNOWN_IMAGE, Image
from opstore.profile.arrays import Addresses, GroupBy, Ints, Mask, append_value, expand_ranges
lazy from opstore.convert.jit_code import JitCode

MAX_OVERLAPS = 1 << 25
_ENTRY = struct.Struct("=QQQqq")
_ENTRY_FIELDS = np.dtype(
    [("start", "u8"), ("end", "u8"), ("bias", "u8"), ("time", "i8"), ("image", "i8")]
)
_MAX_ADDRESS = 2**64 - 1

MAPPING_SIZE = _ENTRY.size
MIN_PRUNED_LOG_SIZE = 128 * MAPPING_SIZE


def encode_mapping(
    time: int, start: RuntimeAddress, size: int, offset: FileOffset, image_id: int
) -> bytes:
    """Return the log entry for: from `time`, `size` bytes at `start` map `image_id` at `offset`."""
    end = min(start + size, _MAX_ADDRESS)
    return _ENTRY.pack(start, end, (offset - start) & _MAX_ADDRESS, time, image_id)


def encode_mappings(
    times: Ints, starts: Addresses, sizes: Addresses, offsets: Addresses, image_ids: Ints
) -> bytes:
    """Return the concatenated `encode_mapping` of each row."""
    entries = np.empty(len(times), _ENTRY_FIELDS)
    entries["start"], entries["end"] = starts, starts + np.minimum(sizes, ~starts)
    entries["bias"], entries["time"], entries["image"] = offsets - starts, times, image_ids
    return entries.tobytes()


class AddressSpace:
    """A process's mappings since its fork or exec. Newer ones override older ones."""

    __slots__ = (
        "ancestors",
        "anon",
        "before_exec",
        "jit",
        "log",
        "pid",
        "pruned_size",
        "start_time",
    )

    def __init__(self, pid: int, start_time: int = 0, log: bytes | bytearray = b"") -> None:
        self.pid = pid
        self.start_time = start_time
        self.ancestors: tuple[tuple[int, int], ...] = ()
        """The pid and start time of the nearest processes that it was forked from, with no exec."""
        self.log = bytearray(log)
        self.pruned_size = len(log)
        self.before_exec: AddressSpace | None = None
        self.anon: Image | None = None
        self.jit: JitCode | None = None

    def add_mapping(
        self, time: int, start: RuntimeAddress, size: int, offset: FileOffset, image_id: int
    ) -> None:
        """Record that from `time`, `size` bytes at `start` map `image_id` at `offset`."""
        self.log += encode_mapping(time, start, size, offset, image_id)

    def copy_mappings(self) -> np.ndarray:
        """Return the log as an array with the fields start, end, bias, time and image."""
        return np.frombuffer(self.log.copy(), _ENTRY_FIELDS)

    def keep_confirmed(self, reference: AddressSpace, lost_image_id: int) -> AddressSpace:
        """Return a copy in which each address that `reference` does not confirm maps `lost_image_id`."""
        mappings = self.copy_mappings()
        mappings["image"][~reference.are_confirmed(mappings)] = lost_image_id
        space = AddressSpace(self.pid, self.start_time)
        space.add_mapping(0, RuntimeAddress(0), _MAX_ADDRESS, FileOffset(0), lost_image_id)
        space.log += mappings.tobytes()
        space.anon, space.jit, space.ancestors = self.anon, self.jit, self.ancestors
        return space

    def are_confirmed(self, mappings: np.ndarray) -> Mask:
        """Return whether each of `mappings` overlaps one here with the same image and bias."""
        reference, candidates = self.copy_mappings(), mappings[:, None]
        is_match: Mask = (
            (candidates["image"] == reference["image"])
            & (candidates["bias"] == reference["bias"])
            & (candidates["start"] < reference["end"])
            & (candidates["end"] > reference["start"])
        )
        return np.asarray(is_match.any(axis=1))

    def discard_before(self, time: int) -> None:
        """Drop mappings that were fully overridden by `time`, once the log has doubled."""
        if len(self.log) > 2 * self.pruned_size + MIN_PRUNED_LOG_SIZE:
            index = MappingIndex([self])
            is_needed = index.mappings["time"] > time
            is_needed[index.find_active_mappings(time)] = True
            self.log = bytearray(index.mappings[:-1][is_needed[:-1]].tobytes())
            self.pruned_size = len(self.log)


class MappingIndex:
    """Resolves runtime addresses in `spaces` as of each sample's time.

    The start and end addresses of all mappings are sorted and replaced by their ranks, so that
    (space, address) fits in one integer key. The keys of a space's endpoints divide it into cells,
    and no mapping starts or ends inside a cell. Each cell has one entry for each mapping that
    covers it, in time order. A lookup is a binary search for the address's rank, another for its
    cell (or a table lookup, if there are fewer keys than addresses), and an as-of search among the
    cell's entries. The entry gives the image, and the bias that converts the address to a file
    offset.
    """

    def __init__(self, spaces: Sequence[AddressSpace]) -> None:
        logs = [space.log for space in spaces]
        # The last mapping is a sentinel for unmapped addresses.
        self.mappings = np.frombuffer(b"".join([*logs, bytes(_ENTRY.size)]), _ENTRY_FIELDS)
        mappings = self.mappings[:-1]
        space_ids = np.repeat(np.arange(len(logs)), [len(log) // _ENTRY.size for log in logs])
        endpoints = np.concatenate([mappings["start"], mappings["end"], np.zeros(1, np.uint64)])
        self._bounds, ranks = np.unique(endpoints, return_inverse=True)
        keys = append_value(np.tile(space_ids, 2) * len(self._bounds) + ranks[:-1], -1)
        self._cells, cells = np.unique(keys, return_inverse=True)
        first_cells, cell_counts = (
            cells[: len(mappings)],
            cells[len(mappings) : -1] - cells[: len(mappings)],
        )
        if cell_counts.sum() > MAX_OVERLAPS:
            raise FormatError(
                f"its mappings overlap {cell_counts.sum()} times, over the limit of {MAX_OVERLAPS}"
            )
        mapping_ids, cell_ids = (
            np.repeat(np.arange(len(mappings)), cell_counts),
            expand_ranges(first_cells, cell_counts),
        )
        order = GroupBy(
            cell_ids, np.unique(mappings["time"], return_inverse=True)[1][mapping_ids]
        ).order
        self._mapping_by_entry = append_value(mapping_ids[order], -1)
        self._as_of_index = AsOfIndex(
            cell_ids[order], mappings["time"][mapping_ids[order]], len(self._cells)
        )
        self._image_by_entry = self.mappings["image"].astype(np.int32)[self._mapping_by_entry]
        self._bias_by_entry = self.mappings["bias"][self._mapping_by_entry]
        self._key_count = len(spaces) * len(self._bounds)

    def find_active_mappings(self, time: int) -> Ints:
        """Return the index of each cell's mapping at `time`, or -1 if it has none."""
        cells = np.arange(len(self._cells))
        return self._mapping_by_entry[
            self._as_of_index.lookup_at_time(cells, np.full(len(cells), time))
        ]

    def resolve_addresses(
        self, space_ids: Ints, addresses: Addresses, times: Ints
    ) -> tuple[Ints, Ints]:
        """Return each address's image id and file offset (0 if it is unmapped)."""
        keys = np.searchsorted(self._bounds[1:], addresses, "right")
        keys += space_ids * np.int64(len(self._bounds))
        if self._key_count < len(keys):
            cell_by_key = np.searchsorted(self._cells[1:], np.arange(self._key_count), "right")
            cells = cell_by_key.take(keys)
        else:
            cells = np.searchsorted(self._cells[1:], keys, "right")
        entries = self._as_of_index.lookup_at_time(cells, times)
        image_ids, offsets = self._image_by_entry.take(entries), self._bias_by_entry.take(entries)
        offsets += addresses
        signed_offset = offsets.view(np.int64)
        signed_offset[(image_ids == UNKNOWN_IMAGE) | (signed_offset < 0)] = 0
        return image_ids, signed_offset
