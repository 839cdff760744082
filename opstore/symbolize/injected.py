"""The ELF files of `perf inject --jit`: one for each function, written after the recording."""

lazy import re

from opstore.binary.elf import Elf
from opstore.model.image import INJECTED, Image

_PATH_PATTERN = r"/jitted-\d+-\d+\.so$"
# A runtime may round up the size of its unwind tables, which perf adds to the mapping.
_MAX_PADDING = 64


def is_injected_path(path: str) -> bool:
    """Return whether `path` has the name that perf gives these files."""
    return "/jitted-" in path and bool(re.search(_PATH_PATTERN, path))


def has_injected_extent(elf: Elf, offset: int, size: int) -> bool:
    """Return whether perf would map `size` bytes at `offset`: the code, and perhaps its unwind tables."""
    if not (text := elf.find_section(".text")) or text.offset != offset:
        return False
    tables = filter(None, map(elf.find_section, (".eh_frame", ".eh_frame_hdr")))
    end = max((table.offset + table.size for table in tables), default=0)
    return size == text.size or (end > 0 and 0 <= offset + size - end < _MAX_PADDING)


def share_injected_name(image: Image) -> Image:
    """Return `image` with the name and build under which reports add up all of these files.

    The source was read before the code was mapped, so that is the time to check it against.
    """
    built_at = min(image.source.built_at, image.mapping.mapped_at or image.source.built_at)
    image = image.with_mapping(recorded_path=image.file_path).with_source(built_at=built_at)
    return image._replace(name=INJECTED, build="injected")
