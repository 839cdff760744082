"""Saving each group's rows, and writing the tables of docs/performance.md from one run."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path

from tools.benchmark.results import COMPARISON_HEADER, Row, format_table
from tools.benchmark.timing import capture_output

PAGE_PATH = Path(__file__).resolve().parents[2] / "docs" / "performance.md"
_SECTION_PATTERN = re.compile(r"(<!-- benchmark: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def compute_run_key() -> str:
    """Return a digest of the installed code and of the boot: rows with one key may share a page."""
    digest = hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    for path in sorted(Path(str(files("opstore"))).rglob("*.*")):
        if path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def save_rows(directory: Path, group: str, rows: list[Row]) -> None:
    """Save the `rows` of `group` in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{group}.json").write_text(json.dumps(rows))


def load_rows(directory: Path, groups: Iterable[str]) -> dict[str, list[Row]]:
    """Return the saved rows of those `groups` that have them."""
    return {
        group: [Row(tuple(cells), flag) for cells, flag in json.loads(path.read_text())]
        for group in groups
        if (path := directory / f"{group}.json").exists()
    }


def describe_machine() -> str:
    """Return the hardware and the versions that the figures depend on."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    perf_version, go_version = (
        capture_output([program, "version"]).split()[2].removeprefix("go")
        for program in ("perf", "go")
    )
    return (
        f"{os.process_cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"{memory_gb:.0f} GiB, Python {platform.python_version()}, perf {perf_version}, "
        f"Go {go_version}."
    )


def fill_sections(page: str, tables: Mapping[str, list[Row]], machine: str) -> str:
    """Return `page` with every marked section replaced. A table without a section is an error."""
    perf_rows = [row for rows in tables.values() for row in rows if row.is_perf_faster]
    sections = {group: format_table(rows) for group, rows in tables.items()}
    sections["machine"] = machine
    sections["perf-is-faster"] = format_table(
        [Row(row.cells[:-1]) for row in (COMPARISON_HEADER, *perf_rows)]
    )
    if unmatched := sections.keys() ^ {match[2] for match in _SECTION_PATTERN.finditer(page)}:
        raise SystemExit(f"the page's sections and the groups differ in: {sorted(unmatched)}")
    return _SECTION_PATTERN.sub(
        lambda match: f"{match[1]}\n{sections[match[2]]}\n\n{match[3]}", page
    )
