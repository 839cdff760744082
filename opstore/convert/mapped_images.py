"""The images that a recording maps, numbered as they appear."""

import numpy as np

from opstore.convert.image_names import KERNEL_MAP, get_module_name, is_anonymous, is_zip_path
from opstore.model.addresses import FileOffset
from opstore.model.frame import UNKNOWN
from opstore.model.host import RecordingHost
from opstore.model.image import ANON, ANON_IMAGE, KERNEL, VDSO, Image, ImageKind, Mapping
from opstore.perf.sideband import MmapRecord
from opstore.perf.sideband_table import OFFSET, START, TEMPLATE, SidebandTable
from opstore.profile.arrays import Addresses, GroupBy, Ints

_MAX_KERNEL_TEXT_SIZE = 1 << 28
_COMPAT_ADDRESS_LIMIT = 1 << 32


class MappedImages:
    """Assigns image ids. Image keys are provisional until the symbolizer replaces them."""

    def __init__(self, host: RecordingHost) -> None:
        self._host = host
        self.images: list[Image] = [Image(UNKNOWN, "unknown"), Image(ANON, "anon")]
        self._id_by_identity: dict[object, int] = {}
        self._image_by_template: dict[int, tuple[int, bool]] = {}
        self._zip_templates: set[int] = set()
        self._kernel_text: tuple[str, int] | None = None

    def add_image(self, image: Image) -> int:
        """Append `image` and return its id."""
        self.images.append(image)
        return len(self.images) - 1

    def register_user_mapping(self, record: MmapRecord, time: int) -> tuple[int, FileOffset]:
        """Return the image id of a user mapping, and the offset of its first byte."""
        image_id, has_offset = self._register_user_image(record, time)
        offset = record.start if image_id == ANON_IMAGE else record.offset * has_offset
        return image_id, FileOffset(offset)

    def register_user_mappings(self, table: SidebandTable) -> tuple[Ints, Addresses]:
        """Return `register_user_mapping` of each row of `table`, which has only `MAPPING` rows."""
        fields = table.fields.view(np.uint64)
        starts = fields[:, START]
        # The address tells the two vDSOs apart.
        keys = 2 * fields[:, TEMPLATE] + (starts < _COMPAT_ADDRESS_LIMIT)
        groups = GroupBy(keys)
        group_keys = keys[groups.first_rows].tolist()

        def register_row(row: int) -> tuple[int, bool]:
            time, _, pid, start, size, offset, _ = fields[row].tolist()
            record = MmapRecord._make((pid, start, size, offset, *table.payloads[row][4:]))
            return self._register_user_image(record, time)

        for row, key in sorted(zip(groups.first_rows.tolist(), group_keys, strict=True)):
            if key not in self._image_by_template:
                self._image_by_template[key] = register_row(row)
                if is_zip_path(table.payloads[row].path):
                    self._zip_templates.add(key)
        images = np.array([self._image_by_template[key] for key in group_keys], np.uint32)
        image_ids, has_offset = images.take(groups.get_group_ids(), axis=0).T
        if zip_keys := self._zip_templates.intersection(group_keys):
            rows = np.flatnonzero(np.isin(keys, list(zip_keys)))
            image_ids[rows] = [register_row(row)[0] for row in rows.tolist()]
        return image_ids, np.where(image_ids == ANON_IMAGE, starts, fields[:, OFFSET] * has_offset)

    def _register_user_image(self, record: MmapRecord, time: int) -> tuple[int, bool]:
        """Return the image id of a user mapping, and whether `record.offset` is a file offset."""
        path = record.path
        if not path or is_anonymous(path):
            return ANON_IMAGE, False
        if path == VDSO:
            is_compat = record.start < _COMPAT_ADDRESS_LIMIT
            image_id = self._id_by_identity.get((VDSO, is_compat))
            if image_id is None:
                image = self._create_image(VDSO, "vdso", "32" if is_compat else "", time)
                image = image.with_mapping(is_32_bit=is_compat)
                build_ids = self._host.build_ids
                header_build_id = build_ids.get("[vdso32]" if is_compat else VDSO, "")
                image = image._replace(build_id=record.build_id or header_build_id)
                image_id = self._id_by_identity[VDSO, is_compat] = self.add_image(image)
            return image_id, False
        # Each offset in a zip file may be another library.
        member = f" {record.offset}" if is_zip_path(path) else ""
        identity = (path, record.inode, record.build_id, member)
        if (image_id := self._id_by_identity.get(identity)) is None:
            key = f"{record.build_id}{record.inode or ''}{member}"
            image = self._create_image(path, "file", key, time)
            if record.inode:
                image = image.with_mapping(inode=record.inode)
            if record.inode and record.inode[0]:
                image = image.with_mapping(
                    clock_time=max(time, self._host.first_time),
                    extent=(record.offset, record.size),
                    predates_recording=not time,
                )
            if record.build_id:
                image = image._replace(build_id=record.build_id)
            image_id = self._id_by_identity[identity] = self.add_image(image)
        return image_id, not path.startswith("[")

    def register_kernel_mapping(self, record: MmapRecord, time: int) -> tuple[int, FileOffset]:
        """Return the image id of a kernel or module mapping, and its start offset.

        Kernel offsets are relative to the start of the kernel's text.
        """
        build_ids = self._host.build_ids
        if not record.path.startswith(KERNEL_MAP):
            name = get_module_name(record.path)
            if name.startswith("__entry_"):  # A second mapping of the kernel's entry code.
                name = KERNEL.strip("[]")
            image = self._create_image(f"[{name}]", "module", name, time)
            image = image._replace(build_id=record.build_id or build_ids.get(record.path, ""))
            if self._kernel_text:  # kallsyms is validated against the kernel, even for modules.
                text_symbol, text_size = self._kernel_text
                image = image.with_mapping(text_symbol=text_symbol, text_size=text_size)
            return self.add_image(image), FileOffset(0)
        image = self._create_image(KERNEL, "kernel", "", time)
        self._host.kernel_address = record.offset
        vmlinux_build_id = next(
            (build_id for path, build_id in build_ids.items() if "vmlinux" in path), ""
        )
        image = image._replace(
            build_id=record.build_id or build_ids.get(KERNEL_MAP, vmlinux_build_id)
        )
        image = image.with_mapping(text_symbol=record.path.removeprefix(KERNEL_MAP) or "_text")
        if record.start == record.offset and 0 < record.size < _MAX_KERNEL_TEXT_SIZE:
            image = image.with_mapping(text_size=record.size)
            self._kernel_text = image.mapping.text_symbol, record.size
        if not record.offset:
            # Any offset would be an absolute address. This bias turns them all into 0.
            image = image.with_source(
                error="the recording has no kernel address: see kernel.kptr_restrict"
            )
            image = image.with_mapping(text_symbol="")
            return self.add_image(image), FileOffset(record.start)
        return self.add_image(image), FileOffset(record.start - record.offset)

    def _create_image(self, name: str, kind: ImageKind, key: str, time: int) -> Image:
        return Image(name, kind, key, mapping=Mapping(self._host.get_wall_time(time)))
