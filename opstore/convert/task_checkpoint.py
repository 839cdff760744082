"""The state of `Tasks` as JSON and bytes, from which the conversion of later records can resume.

It omits JIT state, so it serves only samples that have no frame in anonymous memory.
"""

from typing import Any

import numpy as np

from opstore.convert.address_space import MAPPING_SIZE, AddressSpace
from opstore.convert.tasks import Tasks
from opstore.convert.versioned_map import VersionedMap
from opstore.encoding.catalog import decode_images, encode_image
from opstore.encoding.schema import check_row_count, check_value_range, validate_json
from opstore.model.image import ANON_IMAGE, UNKNOWN_IMAGE

_ID, _TIME, _COUNT = range(1 << 32), range(-1, 1 << 63), range(1 << 31)
_SCHEMA = {
    "images": list,
    "cgroups": [(range(1 << 64), str)],
    "comms": [(_ID, _TIME, str)],
    # The pid, the time of the version, and the start time.
    "spaces": [(_ID, _TIME, _TIME)],
    "mapping_counts": [_COUNT],
}


def _list_logs(tasks: Tasks) -> list[bytearray]:
    """Return the kernel's log, and then each space's log and the one from before its exec."""
    logs = [tasks.kernel.log]
    for _, _, space in tasks.spaces.list_versions():
        logs += [space.log, space.before_exec.log if space.before_exec else bytearray()]
    return logs


def concatenate_mappings(tasks: Tasks) -> np.ndarray:
    """Return the mappings of the kernel and of all address spaces, as in `copy_mappings`."""
    return AddressSpace(0, 0, b"".join(_list_logs(tasks))).copy_mappings()


def encode_tasks(tasks: Tasks) -> tuple[dict[str, Any], bytes]:
    """Return the state of `tasks`, and its mappings in native byte order."""
    mappings = concatenate_mappings(tasks)
    image_ids = np.union1d(mappings["image"], [UNKNOWN_IMAGE, ANON_IMAGE])
    mappings["image"] = image_ids.searchsorted(mappings["image"])
    images = tasks.mapped_images.images
    state = {
        "images": [encode_image(images[index]) for index in image_ids[ANON_IMAGE + 1 :].tolist()],
        "cgroups": list(tasks.cgroups.items()),
        "comms": tasks.comms.list_versions(),
        "spaces": [
            (pid, time, space.start_time) for pid, time, space in tasks.spaces.list_versions()
        ],
        "mapping_counts": [len(log) // MAPPING_SIZE for log in _list_logs(tasks)],
    }
    return state, mappings.tobytes()


def restore_tasks(tasks: Tasks, state: Any, mappings: bytes) -> None:
    """Load a result of `encode_tasks` into the new `tasks`. Raises `FormatError`."""
    validate_json(state, _SCHEMA, "tasks")
    images, counts = tasks.mapped_images.images, state["mapping_counts"]
    images += decode_images(state["images"])
    check_row_count("mapping_counts", len(counts), 1 + 2 * len(state["spaces"]))
    check_row_count("mappings", len(mappings) / MAPPING_SIZE, sum(counts))
    image_ids = AddressSpace(0, 0, mappings).copy_mappings()["image"]
    check_value_range("image", image_ids.min(initial=0), image_ids.max(initial=0), len(images))
    ends = (np.cumsum(counts) * MAPPING_SIZE).tolist()
    kernel_log, *logs = map(mappings.__getitem__, map(slice, [0, *ends[:-1]], ends, strict=True))
    tasks.kernel.log += kernel_log
    tasks.cgroups |= dict(state["cgroups"])
    spaces = []
    for (pid, time, start_time), log, pre_exec_log in zip(
        state["spaces"], logs[::2], logs[1::2], strict=True
    ):
        space = AddressSpace(pid, start_time, log)
        space.before_exec = AddressSpace(pid, 0, pre_exec_log) if pre_exec_log else None
        spaces.append((pid, time, space))
    _restore_versions(tasks.spaces, spaces)
    _restore_versions(tasks.comms, state["comms"])


def _restore_versions[Value](
    versioned_map: VersionedMap[Value], versions: list[tuple[int, int, Value]]
) -> None:
    if versions:
        keys, times, values = zip(*versions, strict=True)
        versioned_map.set_values(np.array(keys), np.array(times), np.fromiter(values, object))
