"""The derived event `wall-clock`: the sum of `off-cpu` and one CPU clock."""

lazy from collections.abc import Collection, Sequence

from opstore.errors import NoMatchError, UsageError
from opstore.model.metadata import OFF_CPU_EVENT, WALL_CLOCK_EVENT
lazy from opstore.store.session import Session

_REMEDY = "Record with `opstore record --off-cpu -e cpu-clock`."
_CLOCKS = ("cpu-clock", "task-clock")


def select_wall_clock_events(
    sessions: Sequence[Session], other_events: Collection[str]
) -> frozenset[str]:
    """Return the recorded events that add up to `wall-clock` in `sessions`.

    Raise `NoMatchError` if a session lacks a part of the sum, and `UsageError` if a part is also
    in `other_events`, the rest of the selected events.
    """
    selections = [_select_session_events(session) for session in sessions]
    selected = frozenset[str]().union(*selections)
    for session, session_events in zip(sessions, selections, strict=True):
        if extra_events := selected.intersection(list_recorded_events(session)) - session_events:
            raise NoMatchError(
                f"wall-clock would count {session.name} twice: it has {min(extra_events)}, which "
                "other sessions use, as well as another clock. Select it separately."
            )
    if shared_events := selected.intersection(other_events) - {WALL_CLOCK_EVENT.name}:
        raise UsageError(
            f"event:wall-clock already includes {min(shared_events)}. "
            "Select one of them, or add `--by state` to split wall-clock."
        )
    return selected


def list_wall_clock_warnings(sessions: Sequence[Session], events: frozenset[str]) -> list[str]:
    """Return a warning for each way in which the sum of `events` omits recorded or spent time."""
    warnings = []
    for session in sessions:
        clocks = _filter_clocks(list_recorded_events(session))
        used_clocks = [name for name in clocks if name in events]
        if len(used_clocks) == 1 and (level := _parse_clock(used_clocks[0])[1]):
            warnings.append(
                f"wall-clock lacks the CPU time in {'the kernel' if level == 'u' else 'user space'}"
                f", which {used_clocks[0]} does not sample"
            )
        if used_clocks and (unused_clocks := [name for name in clocks if name not in events]):
            warnings.append(
                f"wall-clock takes CPU time from {' and '.join(used_clocks)}, "
                f"not from {', '.join(unused_clocks)}"
            )
    return list(dict.fromkeys(warnings))


def list_recorded_events(session: Session) -> list[str]:
    """Return the names of the events of `session`, with any part of `wall-clock` that has no samples.

    The header lists only sampled events, and an epoch may be spent wholly asleep or running.
    """
    names = [event.name for event in session.metadata.events]
    if OFF_CPU_EVENT.name not in names or not _filter_clocks(names):
        names += [event.name for segment in session.open_segments() for event in segment.events]
    return sorted(set(names))


def _filter_clocks(names: list[str]) -> list[str]:
    return [name for name in names if _parse_clock(name)[0] in _CLOCKS]


def _parse_clock(name: str) -> tuple[str, str]:
    """Return the event's name without terms or modifiers, and its privilege level: u, k or none."""
    base_name, *suffixes = name.partition("#")[0].replace(":", "/").split("/")
    return base_name, suffixes[-1] if suffixes and suffixes[-1] in ("u", "k") else ""


def _select_session_events(session: Session) -> set[str]:
    names = list_recorded_events(session)
    if WALL_CLOCK_EVENT.name in names:  # An export of the sum was imported.
        return {WALL_CLOCK_EVENT.name}
    if OFF_CPU_EVENT.name not in names:
        raise NoMatchError(
            f"wall-clock needs the event off-cpu, which {session.name} does not have. {_REMEDY}"
        )
    clock_by_level: dict[str, str] = {}
    for name in _filter_clocks(names):
        clock_by_level.setdefault(_parse_clock(name)[1], name)
    if not clock_by_level:
        raise NoMatchError(
            f"wall-clock needs cpu-clock or task-clock, and {session.name} has only "
            f"{', '.join(names)}. {_REMEDY}"
        )
    clocks = [clock_by_level[""]] if "" in clock_by_level else clock_by_level.values()
    return {OFF_CPU_EVENT.name, *clocks}
