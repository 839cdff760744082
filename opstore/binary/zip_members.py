"""Finding the member of a zip file that a process mapped in place, as from an APK or a jar."""

import os
import struct
import zipfile

from opstore.model.record import Record

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the sizes of the name and the extra field.


class ZipMember(Record):
    """An uncompressed member. `offset` is that of its data in the zip file."""

    name: str
    offset: int
    size: int


def find_stored_member(descriptor: int, offset: int) -> ZipMember | None:
    """Return the uncompressed member that has the byte at `offset`. None if there is none, or no zip."""
    try:
        with open(descriptor, "rb", closefd=False) as file, zipfile.ZipFile(file) as archive:
            entries = [entry for entry in archive.infolist() if 0 <= entry.header_offset <= offset]
    except zipfile.BadZipFile, NotImplementedError:
        return None
    entry = max(entries, key=lambda entry: entry.header_offset, default=None)
    if not entry or entry.compress_type != zipfile.ZIP_STORED:
        return None
    # Alignment pads the extra field of the local header only, so the directory cannot give its size.
    header = os.pread(descriptor, _LOCAL_HEADER.size, entry.header_offset)
    start = entry.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
    is_inside = start <= offset < start + entry.file_size
    return ZipMember(entry.filename, start, entry.file_size) if is_inside else None
