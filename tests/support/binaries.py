"""Compiling, splitting and inspecting binaries, and recordings with samples at given addresses."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.commands import count_by_symbol, read_rows
from tests.support.perfdata import Recording
from tests.support.programs import SOURCES, capture_output

SPINNERS = ("hot", "warm", "cool")
RENAMED = tuple(f"-D{name}=new_{name}" for name in SPINNERS)
"""Flags that build spin.c with other names."""
_LOAD_BIAS = 0x1000_0000


def filter_spin_functions(counts: dict[str, int]) -> dict[str, int]:
    """Return the counts of the functions in `SPINNERS`, with 0 for a missing one."""
    return {name: counts.get(name, 0) for name in SPINNERS}


def count_binary_symbols(binary: Path, *arguments: object) -> dict[str, int]:
    """Return the sample count by symbol within `binary`."""
    return count_by_symbol(f"image:{binary}", *arguments)


def get_image_info(image: object, *arguments: object) -> dict:
    """Return the first row for `image` in `opstore info --images`."""
    table = read_rows("opstore", "info", "--images", *arguments)
    return next(row for row in table if row["image"] == str(image))


def compile_source(text: str, binary: Path, *flags: object, compiler: str = "gcc") -> Path:
    """Compile the C source `text` into `binary`, with a build id, and return its path."""
    source = binary.with_suffix(".c")
    source.write_text(text)
    capture_output(
        compiler, "-O1", "-Wl,--build-id", source, "-o", binary, *flags, cwd=binary.parent
    )
    return binary


def read_spin_source() -> str:
    """Return the text of spin.c."""
    return (SOURCES / "spin.c").read_text()


def read_build_id(binary: Path) -> str:
    """Return the hex build id of `binary`, or "" if it has none."""
    match = re.search(r"Build ID: (\w+)", capture_output("readelf", "-n", binary))
    return match[1] if match else ""


def list_functions(binary: Path) -> list[tuple[str, int, int]]:
    """Return each function's name, value and size, as readelf has them."""
    lines = map(str.split, capture_output("readelf", "-sW", binary).splitlines())
    defined = (
        fields
        for fields in lines
        if len(fields) > 7 and fields[3] == "FUNC" and "UND" not in fields
    )
    return sorted({(fields[-1], int(fields[1], 16), int(fields[2], 0)) for fields in defined})


def find_address(binary: Path, function: str) -> int:
    """Return the link-time address of `function`."""
    return next(address for name, address, _ in list_functions(binary) if name == function)


@contextmanager
def preserve_build_time(binary: Path) -> Iterator[None]:
    """Restore the mtime of `binary` on exit: import rejects a file modified after it ran."""
    original_stat = binary.stat()
    yield
    os.utime(binary, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def run_objcopy(binary: Path, *command: object) -> None:
    """Run `command`, which modifies `binary`, and preserve the mtime."""
    with preserve_build_time(binary):
        capture_output(*command)


def split_debug_file(binary: Path, debug: Path, *options: str) -> Path:
    """Move the debug information of `binary` to `debug`, and return `debug`."""
    debug.parent.mkdir(parents=True, exist_ok=True)
    capture_output("objcopy", "--only-keep-debug", *options, binary, debug)
    run_objcopy(binary, "strip", binary)
    return debug


def copy_to(source: Path, target: Path) -> Path:
    """Copy `source` to `target`, creating parent directories, and return the new path."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, target))


def get_build_id_path(directory: Path, binary: Path, suffix: str = ".debug") -> Path:
    """Return the `.build-id` path of `binary` under `directory`."""
    build_id = read_build_id(binary)
    return directory / ".build-id" / build_id[:2] / (build_id[2:] + suffix)


def join_root(root: Path, path: Path) -> Path:
    """Return the absolute `path` relocated under `root`."""
    return root / path.relative_to("/")


def backdate_file(path: Path, seconds: int) -> None:
    """Set the mtime and atime of `path` to `seconds` before its current mtime."""
    mtime_ns = path.stat().st_mtime_ns - seconds * 10**9
    os.utime(path, ns=(mtime_ns, mtime_ns))


def write_recording_at(binary: Path, counts: dict[int, int]) -> Path:
    """Write a recording with that many samples at each link-time address."""
    recording = Recording()
    recording.add_exec(10, "app")
    recording.build_ids[str(binary)] = bytes.fromhex(read_build_id(binary)).ljust(20, b"\0")
    for fields in map(str.split, capture_output("readelf", "-lW", binary).splitlines()):
        if fields[:1] == ["LOAD"] and "E" in "".join(fields[6:-1]):
            offset, address, _, size = (int(field, 16) for field in fields[1:5])
            recording.add_mmap(10, _LOAD_BIAS + address, size, binary, offset)
    for address, count in counts.items():
        recording.add_sample(10, _LOAD_BIAS + address, count=count)
    return recording.write()


def lookup_names(binary: Path, addresses: object, *arguments: object) -> dict[int, str]:
    """Return the symbol that opannotate reports for each of `addresses`."""
    table = read_rows(
        "opannotate", write_recording_at(binary, dict.fromkeys(addresses, 1)), "-d", *arguments
    )
    return {int(row["address"], 16): row["symbol"] for row in table}
