"""The content of a recorder's journal: a `Checkpoint`, then a `RecordFrame` for each second."""

import sys
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from typing import Any

from opstore.encoding.catalog import WORD, decode_images, decode_time_axis, encode_image
from opstore.encoding.schema import validate_json
from opstore.errors import FormatError
from opstore.model.image import Image
from opstore.model.metadata import Event
from opstore.model.time_axis import TimeAxis
from opstore.perf.abi import Attr
from opstore.perf.attr_table import EventAttrTable
from opstore.perf.sideband import MmapRecord

type FileVersions = Mapping[tuple[str, int, int], int]
"""The mtime of each mapped file, by path, inode and generation."""
type CommittedImages = Mapping[tuple[str, str], Image]
"""Images as they were symbolized and stored, by the name and provisional key that they had before."""
type KernelSymbol = tuple[str, str, int, int, str]
"""An image's kind and name, and a symbol's offset, size and name."""

_FORMAT = f"1 {sys.byteorder}"
_TIME = range(1 << 63)
_CHECKPOINT_SCHEMA = {
    "session_id": str,
    "sample_count": int,
    # The name, the unit, the fields of perf_event_attr, and the sample ids.
    "events": [(str, str, (int,) * len(fields(Attr)), [WORD])],
    "no_idle": bool,
    "time_axis?": dict,
    "file_versions": [(str, WORD, WORD, int)],
    "image_keys": [(str, str)],
    "images": list,
    "tasks": dict,
}
_RECORD_FRAME_SCHEMA = {
    "clock_time": _TIME,
    "wall_time": _TIME,
    "kernel_symbols": [(str, str, range(1 << 63), range(1 << 63), str)],
}


def apply_file_version(mapping: MmapRecord, file_versions: FileVersions) -> MmapRecord:
    """Return `mapping` with its inode generation replaced by the file's mtime, if that is known."""
    if not mapping.inode or (version := file_versions.get((mapping.path, *mapping.inode))) is None:
        return mapping
    return mapping._replace(inode=(mapping.inode[0], version))


@dataclass
class Checkpoint:
    """The recorder's state at a commit: what the conversion of later records needs."""

    session_id: str
    sample_count: int
    """The recorder's committed samples. If the session has more, it includes the journal's."""
    events: list[Event]
    attr_table: EventAttrTable
    no_idle: bool
    time_axis: TimeAxis | None
    file_versions: FileVersions
    images: CommittedImages
    tasks: dict[str, Any]
    mappings: bytes
    """With `tasks`, the result of `encode_tasks`."""

    def encode_frame(self) -> tuple[dict[str, Any], bytes]:
        """Return the JSON value and the payload of the journal's first frame."""
        ids: list[list[int]] = [[] for _ in self.events]
        for sample_id, event_index in self.attr_table.by_id.items():
            ids[event_index].append(sample_id)
        events = zip(self.events, map(astuple, self.attr_table.attrs), ids, strict=True)
        value = {
            "format": _FORMAT,
            "session_id": self.session_id,
            "sample_count": self.sample_count,
            "events": [(*event, attr, event_ids) for event, attr, event_ids in events],
            "no_idle": self.no_idle,
            "file_versions": [(*key, mtime) for key, mtime in self.file_versions.items()],
            "image_keys": list(self.images),
            "images": list(map(encode_image, self.images.values())),
            "tasks": self.tasks,
        }
        if self.time_axis:
            value["time_axis"] = self.time_axis._asdict()
        return value, self.mappings

    @classmethod
    def decode_frame(cls, value: Any, payload: bytes) -> Checkpoint:
        """Return the checkpoint in a frame. Raises `FormatError`."""
        if validate_json(value, {"format": str}, "checkpoint")["format"] != _FORMAT:
            raise FormatError(
                f"its version and byte order are {value['format']!r}, not {_FORMAT!r}. "
                "Run `opstore freeze` where it was recorded."
            )
        validate_json(value, _CHECKPOINT_SCHEMA, "checkpoint")
        attr_table = EventAttrTable()
        for _, _, attr, ids in value["events"]:
            attr_table.add_attr(Attr(*attr), ids)
        image_keys = ((name, key) for name, key in value["image_keys"])
        return cls(
            value["session_id"],
            value["sample_count"],
            [Event(name, unit) for name, unit, _, _ in value["events"]],
            attr_table,
            value["no_idle"],
            decode_time_axis(value["time_axis"]) if "time_axis" in value else None,
            {
                (path, inode, generation): mtime
                for path, inode, generation, mtime in value["file_versions"]
            },
            dict(zip(image_keys, decode_images(value["images"]), strict=False)),
            value["tasks"],
            payload,
        )


@dataclass
class RecordFrame:
    """Raw records from the rings."""

    records: bytes
    clock_time: int
    wall_time: int
    """With `clock_time`, when the frame was written, in ns."""
    kernel_symbols: list[KernelSymbol]
    """Those that `records` is the first to need. A reader may have no access to kallsyms."""

    def encode_frame(self) -> tuple[dict[str, Any], bytes]:
        """Return the JSON value and the payload of the frame."""
        return {name: getattr(self, name) for name in _RECORD_FRAME_SCHEMA}, self.records

    @classmethod
    def decode_frame(cls, value: Any, payload: bytes) -> RecordFrame:
        """Return the records in a frame. Raises `FormatError`."""
        validate_json(value, _RECORD_FRAME_SCHEMA, "frame")
        return cls(payload, **{name: value[name] for name in _RECORD_FRAME_SCHEMA})
