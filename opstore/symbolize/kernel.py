"""Choosing a kallsyms that is known to be of the kernel that ran."""

import os
from collections.abc import Iterator
from functools import cache, cached_property

from opstore.binary.candidates import log_acceptance, log_rejection
from opstore.binary.elf import is_same_build_id, open_regular
from opstore.binary.kernel import (
    Kallsyms,
    create_kallsyms_table,
    read_boot_id,
    read_running_build_id,
)
from opstore.binary.symbol_table import SymbolTable
from opstore.binary.table_cache import TableData, read_table_data, write_table_data
from opstore.errors import FormatError, OpstoreError
from opstore.model.host import RecordingHost
from opstore.model.image import Image
from opstore.symbolize.search_paths import SymbolSearchPaths
from opstore.user_cache import get_file_identity
lazy from opstore.symbolize.recording_clock import is_from_earlier_boot

RUNNING_KALLSYMS = "/proc/kallsyms"
_USER_SOURCE = "the --kallsyms file"
_MAX_TEXT_BYTES = 48 << 20
_HIDDEN_ADDRESSES_ERROR = (
    "kallsyms hides its addresses from this user; run `sudo opstore symbolize`, "
    "or `sudo sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1`"
)
_OTHER_KERNEL_ERROR = (
    "it is not the kernel that runs here; pass that kernel's /proc/kallsyms to "
    "`opstore symbolize --kallsyms`"
)
_EARLIER_BOOT_ERROR = (
    "it has no recorded build-id and is from an earlier boot, so it may be another build of this "
    "release; if it is not, run `opstore symbolize --kallsyms /proc/kallsyms`"
)


class KernelSymbolizer:
    """Selects the kallsyms that matches the kernel of `host`."""

    def __init__(self, host: RecordingHost, search_paths: SymbolSearchPaths) -> None:
        self._host = host
        self._search_paths = search_paths
        self._read_kallsyms = cache(Kallsyms.read)

    def find_table(self, image: Image) -> tuple[SymbolTable | None, str]:
        """Return a table and its source, or None and an error message."""
        has_running_release = not image.build_id and self._host.is_this_kernel()
        # Distributions keep the release string across builds.
        is_earlier_boot = has_running_release and is_from_earlier_boot(image, self._host)
        error_message = _EARLIER_BOOT_ERROR if is_earlier_boot else _OTHER_KERNEL_ERROR
        for source, path in self._iter_candidates(
            image, has_running_release and not is_earlier_boot
        ):
            is_user_file = source == _USER_SOURCE
            cache_key = None if is_user_file else _build_cache_key(image, path)
            if cache_key and (data := read_table_data(cache_key)):
                return _accept_table(image, path, data), source
            try:
                kallsyms = self._user_kallsyms if is_user_file else self._read_kallsyms(path)
            except FormatError as error:
                log_rejection("kallsyms", path, error)
                continue
            if kallsyms is None:
                log_rejection("kallsyms", path, "it is missing, unreadable or empty")
                continue
            if image.kind == "module":
                data = kallsyms.extract_module_data(image.name[1:-1])
            else:
                data = kallsyms.extract_kernel_data(image.mapping.text_symbol)
            if data and is_user_file and not _has_recorded_size(kallsyms, image):
                error_message = "the --kallsyms file is of another kernel"
            elif data:
                if cache_key and cache_key == _build_cache_key(image, path):
                    write_table_data(cache_key, data)
                return _accept_table(image, path, data), source
            else:
                error_message = (
                    "kallsyms does not list it"
                    if kallsyms.find_address("_stext")
                    else _HIDDEN_ADDRESSES_ERROR
                )
            log_rejection("kallsyms", path, error_message)
        return None, error_message

    def _iter_candidates(self, image: Image, is_this_boot: bool) -> Iterator[tuple[str, str]]:
        build_id, is_module = image.build_id, image.kind == "module"
        if self._search_paths.kallsyms:
            yield _USER_SOURCE, self._search_paths.kallsyms
        if build_id and not is_module:
            path = self._search_paths.get_perf_cache_path(build_id, "kallsyms")
            yield "kallsyms in perf's cache", path
        running_build_id = read_running_build_id(image.name[1:-1] if is_module else "")
        if is_same_build_id(build_id, running_build_id) if build_id else is_this_boot:
            yield RUNNING_KALLSYMS, RUNNING_KALLSYMS
        else:
            log_rejection(
                "kallsyms", RUNNING_KALLSYMS, f"the recorded {image.name!r} is not the running one"
            )

    @cached_property
    def _user_kallsyms(self) -> Kallsyms | None:
        if not (path := self._search_paths.kallsyms):
            return None
        try:
            with open(path, "rb") as file:
                return Kallsyms(file.read())
        except ValueError as error:
            raise OpstoreError(f"{path}: {error}") from error


def _accept_table(image: Image, path: str, data: TableData) -> SymbolTable:
    log_acceptance("kallsyms", path, f"it matches the recorded kernel and lists {image.name!r}")
    return create_kallsyms_table(data)


def _build_cache_key(image: Image, path: str) -> tuple[object, ...] | None:
    """Return the key of `image`'s table from the kallsyms at `path`, or None to bypass the cache.

    The running kernel's symbols are constant during a boot, and a module's during one load, which
    the inode of its sysfs directory identifies. BPF programs have no build-id there.
    """
    module = image.name[1:-1] if image.kind == "module" else ""
    text_symbol = image.mapping.text_symbol
    if text_symbol not in ("_text", "_stext"):
        return None  # Offsets from an absolute symbol would reveal addresses.
    if (descriptor := open_regular(path)) is None:
        return None
    with open(descriptor, "rb", buffering=0) as file:
        if path != RUNNING_KALLSYMS:
            identity = get_file_identity(os.fstat(descriptor))
            return identity and ("kallsyms", identity, module, text_symbol)
        first_lines = file.read(4096).splitlines()
    # The kernel prints every address as zeros for a user who may not see them.
    shows_addresses = any(line.partition(b" ")[0].strip(b"0") for line in first_lines)
    boot_id, build_id = read_boot_id(), read_running_build_id(module)
    if not (shows_addresses and boot_id and build_id):
        return None
    try:
        load_id = os.stat(f"/sys/module/{module}").st_ino if module else 0
    except OSError:
        return None
    return "kallsyms", boot_id, build_id, module, load_id, text_symbol


def _has_recorded_size(kallsyms: Kallsyms, image: Image) -> bool:
    """A kallsyms has no build-id, but perf's map of the kernel ends at one of its symbols."""
    size = image.mapping.text_size
    end = kallsyms.find_address(image.mapping.text_symbol) + size
    bounds = [kallsyms.find_address(name) for name in ("_etext", "_edata", "_end")]
    # Versions of perf that do not know the end stop at the first module, on a page boundary.
    ends_at_module = end % 4096 == 0 and (size > _MAX_TEXT_BYTES or not any(bounds))
    return not size or end in bounds or ends_at_module
