"""Reads PMUs with their terms and aliases from sysfs, and tracepoints from tracefs."""

import os
from dataclasses import dataclass
from pathlib import Path

from opstore.errors import OpstoreError, UsageError
from opstore.perf.abi import Attr
from opstore.perf.syscall import get_sysfs_root, parse_cpu_list

CONFIG_FIELDS = ("config", "config1", "config2", "config3")
_ALIAS_METADATA_SUFFIXES = (".scale", ".unit", ".per-pkg", ".snapshot")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError, ValueError:
        return ""


def _list_directory(directory: Path) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


@dataclass
class Pmu:
    """A performance monitoring unit, as its sysfs `directory` describes it."""

    name: str
    type: int
    directory: Path

    @property
    def is_core(self) -> bool:
        """Whether this PMU counts CPU core events."""
        return self.name in ("cpu", "cpum_cf") or os.path.exists(self.directory / "cpus")

    def list_cpus(self) -> list[int] | None:
        """Return the CPUs on which it counts, or None for all."""
        for name in ("cpus", "cpumask"):
            if os.path.exists(self.directory / name):
                text = _read_text(self.directory / name)
                return parse_cpu_list(text) if text else []
        return None

    def list_terms(self) -> list[str]:
        """Return the names of the format terms, sorted."""
        return _list_directory(self.directory / "format")

    def list_aliases(self) -> list[str]:
        """Return the names of the event aliases, sorted."""
        names = _list_directory(self.directory / "events")
        return [name for name in names if not name.endswith(_ALIAS_METADATA_SUFFIXES)]

    def read_alias(self, alias: str) -> str:
        """Return the terms that define `alias` (case-insensitive), or "" if it does not exist."""
        matching_names = (name for name in self.list_aliases() if name.lower() == alias.lower())
        return next((_read_text(self.directory / "events" / name) for name in matching_names), "")

    def set_term(self, attr: Attr, term: str, value: int) -> None:
        """Write `value` to the bits of `attr` that the format of `term` lists, as in
        config:0-7,32-35.
        """
        path = self.directory / "format" / term
        field, _, ranges = _read_text(path).partition(":")
        try:
            bits = parse_cpu_list(ranges)
        except ValueError:
            bits = []
        if field not in CONFIG_FIELDS or not bits or bits[-1] > 63:
            raise OpstoreError(f"{path} is not a format that opstore knows. Give config=VALUE")
        if value >> len(bits):
            max_value = (1 << len(bits)) - 1
            raise UsageError(f"{term} is at most {max_value:#x} on {self.name}; not {value:#x}")
        field_bits = sum((value >> index & 1) << bit for index, bit in enumerate(bits))
        setattr(attr, field, getattr(attr, field) | field_bits)


def list_pmus() -> dict[str, Pmu]:
    """Return this machine's PMUs by name."""
    devices = Path(get_sysfs_root(), "bus/event_source/devices")
    types = {name: _read_text(devices / name / "type") for name in _list_directory(devices)}
    return {
        name: Pmu(name, int(type_text), devices / name)
        for name, type_text in types.items()
        if type_text.isdecimal()
    }


def list_hybrid_pmus() -> list[Pmu]:
    """Return a PMU for each kind of core that is online, if the CPU has more than one kind."""
    core_pmus = [pmu for pmu in list_pmus().values() if pmu.is_core]
    online_pmus = [pmu for pmu in core_pmus if pmu.list_cpus()] if len(core_pmus) > 1 else []
    return sorted(online_pmus, key=lambda pmu: pmu.list_cpus() or [])


def find_tracing_events() -> Path | None:
    """Return tracefs's directory of events, if it is mounted and this user may read it."""
    candidates = (
        Path(get_sysfs_root(), "kernel", path, "events") for path in ("tracing", "debug/tracing")
    )
    return next((path for path in candidates if os.access(path, os.R_OK | os.X_OK)), None)


def list_tracepoints() -> list[str]:
    """Return every tracepoint as SYSTEM:EVENT, sorted, or none if tracefs is unreadable."""
    if not (events_directory := find_tracing_events()):
        return []
    return sorted(f"{path.parts[-3]}:{path.parts[-2]}" for path in events_directory.glob("*/*/id"))


def read_tracepoint_id(name: str) -> int | None:
    """Return the id of tracepoint `name`, given as SYSTEM:EVENT, or None if it is unknown."""
    system, _, event = name.partition(":")
    if not (events_directory := find_tracing_events()) or not system or not event or "/" in name:
        return None
    text = _read_text(events_directory / system / event / "id")
    return int(text) if text.isdecimal() else None
