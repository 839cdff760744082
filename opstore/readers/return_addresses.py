"""Checking recorded return addresses against a binary, for formats that have no build-ids."""

import os
import re
from collections.abc import Sequence

from opstore.binary.elf import open_regular

_WINDOW_BYTES = 8
_MAX_CHECKED_ADDRESSES = 256
# An unwinder can report a few addresses that follow no call, such as a signal trampoline.
_MAX_MISMATCH_SHARE = 0.1
_X86_CALL = rb"\xe8.{4}|\xff(?:[\x10-\x17\xd0-\xd7]|[\x14\x50-\x57].|\x54..|[\x15\x90-\x97].{4}|[\x14\x94].{5})"
_AARCH64_CALL = rb"[\x94-\x97]|\x3f[\xd6\xd7]"
_CALL_BY_MACHINE = {b"\x03\0": _X86_CALL, b"\x3e\0": _X86_CALL, b"\xb7\0": _AARCH64_CALL}
"""By little-endian `e_machine`, the pattern of the last bytes of a call instruction."""
_MACHINE_OFFSET = 18


def contradicts_return_offsets(path: str, file_offsets: Sequence[int]) -> bool:
    """Return whether many of `file_offsets` follow no call instruction in the ELF file `path`."""
    if (descriptor := open_regular(path)) is None:
        return False
    try:
        if not (call := _CALL_BY_MACHINE.get(os.pread(descriptor, 2, _MACHINE_OFFSET))):
            return False
        pattern, size = re.compile(rb"(?:%s)\Z" % call, re.DOTALL), os.fstat(descriptor).st_size
        offsets = file_offsets[:: len(file_offsets) // _MAX_CHECKED_ADDRESSES + 1]
        mismatch_count = sum(
            not _WINDOW_BYTES <= offset <= size
            or not pattern.search(os.pread(descriptor, _WINDOW_BYTES, offset - _WINDOW_BYTES))
            for offset in offsets
        )
    finally:
        os.close(descriptor)
    return mismatch_count > _MAX_MISMATCH_SHARE * len(offsets)
