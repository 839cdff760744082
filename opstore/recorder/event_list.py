"""Lists the named events of this machine."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from opstore.errors import NoMatchError, OpstoreError
from opstore.perf.event_names import CACHE, HARDWARE, SOFTWARE, list_generic_events
from opstore.recorder import libpfm, sysfs
from opstore.recorder.events import parse_events, probe_event
from opstore.recorder.generic_events import ALIASES, list_generic_names
from opstore.table import Table

_KINDS = {HARDWARE: "hardware", SOFTWARE: "software", CACHE: "cache"}


def list_events(pattern: str = "*") -> Table:
    """Return the events whose name (case-insensitive) or kind matches `pattern`.

    A pattern without wildcards matches any substring of a name.
    """
    known_events = list(_iter_known_events())
    glob = pattern.lower() if set(pattern) & set("*?[") else f"*{pattern.lower()}*"
    alias_targets = {name for alias, name in ALIASES.items() if fnmatchcase(alias, glob)}
    rows = [
        (name, kind, _probe_availability(name, kind), description)
        for name, kind, description in known_events
        if fnmatchcase(name.lower(), glob) or kind == pattern or name in alias_targets
    ]
    if not rows:
        raise NoMatchError.from_candidates("event", pattern, (name for name, _, _ in known_events))
    table = Table.from_rows(("name", "kind", "available", "description"), rows)
    if any(row[2] == "no" for row in rows):
        table.notes.append("some of these cannot be sampled here: see `opstore doctor`")
    return table


def _iter_known_events() -> Iterator[tuple[str, str, str]]:
    encodings, aliases = list_generic_events(), {name: alias for alias, name in ALIASES.items()}
    for name in list_generic_names():
        yield name, _KINDS[encodings[name][0]], f"also {aliases[name]}" if name in aliases else ""
    for pmu in sysfs.list_pmus().values():
        yield from (
            (f"{pmu.name}/{name}/", "pmu", pmu.read_alias(name)) for name in pmu.list_aliases()
        )
    yield from (
        (name, "libpfm", description) for name, description in dict(libpfm.iter_events()).items()
    )
    yield from ((name, "tracepoint", "") for name in sysfs.list_tracepoints())


def _probe_availability(name: str, kind: str) -> str:
    if kind == "tracepoint":  # Closing one waits for every CPU, and there are thousands.
        return "untried"
    try:
        specs = parse_events(name)
    except OpstoreError:  # It needs a further term or unit mask.
        return "untried"
    return (
        "no" if all(probe_event(spec) and probe_event(spec, flags=0) for spec in specs) else "yes"
    )
