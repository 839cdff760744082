"""Deciding whether a file on this machine is the binary that a recording mapped."""

import os
from contextlib import suppress

from opstore.binary.candidates import log_acceptance, reject_candidate
from opstore.binary.elf import Elf, is_same_build_id
from opstore.binary.kernel import open_running_vdso
from opstore.model.host import MAX_CLOCK_SKEW_NS, RecordingHost
from opstore.model.image import Image
from opstore.symbolize.file_identity import (
    CLOCK_TOLERANCE_NS,
    MODIFIED,
    explain_identity_mismatch,
    explain_layout_mismatch,
    has_recorded_inode,
)
from opstore.symbolize.injected import is_injected_path
from opstore.symbolize.search_paths import (
    SymbolSearchPaths,
    explain_build_id_mismatch,
    select_by_build_id,
)
lazy from opstore.symbolize.recording_clock import estimate_mapping_time, is_from_earlier_boot

# Samples may be dated back from the file's time, so they seem later if the recording ended idle.
_UNSAMPLED_END_NS = 10 * 10**9
_REMEDY = (
    "copy the binary that ran into another directory, and pass that as --debug-dir "
    "(to `opstore symbolize`, for a session)"
)


def find_binary(image: Image, host: RecordingHost, search_paths: SymbolSearchPaths) -> Elf | str:
    """Return the binary that ran, which the caller closes, or an error message.

    A candidate that the recording identifies wins. Failing that, one that it does not contradict is
    accepted if it has the recorded build-id or the user specified it.
    """
    if image.kind == "vdso":
        return _find_vdso(image, host, search_paths)
    if image.name.startswith("["):
        return "it is not a file"
    if image.mapping.path:
        return _open_process_file(image)
    path, build_id = image.name.removesuffix(" (deleted)"), image.build_id
    user_paths = search_paths.list_rooted_paths(path)[:-1] + [
        os.path.join(directory, os.path.basename(path)) for directory in search_paths.debug_dirs
    ]
    fallback: Elf | None = None
    error = ""
    for elf in search_paths.iter_binaries(path, build_id, _get_mapped_offset(image)):
        is_user_path = elf.path in user_paths
        if build_id and (mismatch := explain_build_id_mismatch(elf, build_id)):
            error = error or (mismatch if is_user_path else MODIFIED)
            reject_candidate("binary", elf, mismatch)
            continue
        if build_id:
            mismatch = MODIFIED if _is_newer_than_mapping(elf, image, host) else ""
        else:
            mismatch = explain_identity_mismatch(elf, image, host)
        if not mismatch:
            if fallback:
                reject_candidate("binary", fallback, "a later candidate predates the mapping")
            log_acceptance(
                "binary", elf.path, f"its {'build-id' if build_id else 'file status'} matches"
            )
            return elf
        if build_id and (is_user_path or _is_build_id_sufficient(elf, image, host, search_paths)):
            mismatch = ""
        elif is_user_path:
            mismatch = _explain_contradiction(elf, image, host)
        if mismatch:
            error = error or mismatch
            reject_candidate("binary", elf, mismatch)
        elif fallback and not (build_id and elf.status.st_mtime_ns < fallback.status.st_mtime_ns):
            reject_candidate("binary", elf, "an earlier candidate matches as well")
        else:
            if fallback:
                reject_candidate("binary", fallback, "a later candidate with its build-id is older")
            fallback = elf
    if fallback:
        log_acceptance(
            "binary",
            fallback.path,
            "it is the oldest copy whose build-id matches"
            if build_id
            else "the user specified it, and the recording does not contradict it",
        )
        return fallback
    return f"{error or 'the binary was not found'}; {_REMEDY}"


def get_recorded_build_id(image: Image, host: RecordingHost) -> str:
    """Return the build-id that perf recorded for `image`, or "" if it is unreliable.

    Perf reads build-ids by path on exit, so a file replaced during the recording gets the wrong one.
    """
    build_id = host.build_ids.get(image.name, "")
    elf = Elf.open(image.name) if build_id and host.is_this_host() else None
    if not elf:
        return build_id
    with elf:
        if is_injected_path(elf.path):  # Perf wrote it after the recording.
            return build_id
        is_replaced = bool(image.mapping.inode) and not has_recorded_inode(elf, image)
        changed_at = elf.status.st_ctime_ns if is_replaced else elf.status.st_mtime_ns
        if not is_same_build_id(build_id, elf.build_id):
            # Perf read another file. That one may be a replacement too, if this one came in time.
            ended_at = host.get_last_sample_time()
            return "" if image.mapping.mapped_at < changed_at <= ended_at else build_id
        if is_replaced:
            is_after_mapping = changed_at > host.get_wall_time(0) - _UNSAMPLED_END_NS
        else:
            is_after_mapping = _is_newer_than_mapping(elf, image, host)
    # Nothing in the recording says when perf exited, but the input is no older than that.
    return "" if is_after_mapping and changed_at <= host.ended_at else build_id


def _get_mapped_offset(image: Image) -> int:
    return image.mapping.extent[0] if image.mapping.extent else 0


def _open_process_file(image: Image) -> Elf | str:
    """Open the file that the recorder took from the process itself."""
    if not (elf := Elf.open(image.mapping.path, _get_mapped_offset(image))):
        return "it is not an ELF file"
    identity = (elf.status.st_ino, elf.status.st_mtime_ns)
    if image.mapping.inode in (None, identity):
        log_acceptance("binary", elf.path, "the recorder opened it from the process")
        return elf
    reject_candidate(
        "binary", elf, f"its inode and mtime are {identity}, not {image.mapping.inode}"
    )
    return f"{MODIFIED}; {_REMEDY}"


def _explain_contradiction(elf: Elf, image: Image, host: RecordingHost) -> str:
    """Return why a file that the user specified is not the binary that ran, or ""."""
    with suppress(OSError):
        is_at_recorded_path = os.path.samestat(elf.status, os.stat(image.name))
        # OProfile records the mtime, but no host.
        is_rebuilt = image.mapping.mtime is not None or (
            host.is_this_host() and _is_newer_than_mapping(elf, image, host)
        )
        if is_at_recorded_path and is_rebuilt:
            return MODIFIED
    return explain_layout_mismatch(elf, image)


def _is_build_id_sufficient(
    elf: Elf, image: Image, host: RecordingHost, search_paths: SymbolSearchPaths
) -> bool:
    """Return whether a matching build-id is sufficient for a file that is newer than the mapping.

    A build-id can be forced, so it is not for a file rebuilt on this host at a default path. It is
    for a copy, and under `opstore symbolize`.
    """
    is_default_path = elf.path == image.name or elf.path.startswith(search_paths.buildid_dir)
    # Perf writes its cache and injected files after the last sample.
    is_perf_output = elf.path != image.name or is_injected_path(elf.path)
    ended_at = host.ended_at if is_perf_output else host.get_last_sample_time()
    is_rebuilt = host.is_this_host() and 0 < ended_at < elf.status.st_mtime_ns
    return len(elf.build_id) >= 16 and not (is_default_path and is_rebuilt)


def _is_newer_than_mapping(elf: Elf, image: Image, host: RecordingHost) -> bool:
    modified_at = elf.status.st_mtime_ns - CLOCK_TOLERANCE_NS
    if modified_at < image.mapping.mapped_at - MAX_CLOCK_SKEW_NS:
        return False
    if image.mapping.inode and not explain_identity_mismatch(elf, image, host):
        return False
    return modified_at > estimate_mapping_time(image, host).latest


def _is_from_this_boot(vdso: Image, host: RecordingHost) -> bool:
    is_native = not vdso.mapping.is_32_bit
    return is_native and host.is_this_kernel() and not is_from_earlier_boot(vdso, host)


def _find_vdso(image: Image, host: RecordingHost, search_paths: SymbolSearchPaths) -> Elf | str:
    build_id = image.build_id
    if running := open_running_vdso():
        if (
            is_same_build_id(build_id, running.build_id)
            if build_id
            else _is_from_this_boot(image, host)
        ):
            log_acceptance("binary", running.path, "the recorded vDSO is the running kernel's")
            return running
        reject_candidate("binary", running, "the recorded vDSO is not the running kernel's")
    if elf := select_by_build_id("binary", search_paths.iter_binaries("vdso", build_id), build_id):
        return elf
    if not build_id:
        return "it is from another kernel or boot, and the recording has no build-id to find it by"
    return "it is from another kernel; copy perf's build-id cache and pass --buildid-dir"
