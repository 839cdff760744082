"""Warnings about lost, throttled and unsymbolized samples."""

lazy from collections.abc import Sequence

from opstore.units import format_count
lazy from opstore.store.session import Session

_DOMINANT_SHARE = 0.5
_RUNTIME_REMEDY = "run `opstore record --runtime-symbols -- COMMAND`"


def sum_counter(sessions: Sequence[Session], counter: str) -> int:
    """Return the sum of `counter` over `sessions`."""
    return sum(session.metadata.counters.get(counter, 0) for session in sessions)


def describe_unnamed_runtime(sessions: Sequence[Session], remedy: str = _RUNTIME_REMEDY) -> str:
    """Return a note that ends in `remedy` if an interpreter or unnamed JIT code dominates, or ""."""
    samples = sum(event.samples for session in sessions for event in session.metadata.events)
    share = min(sum_counter(sessions, "unnamed_runtime") / (samples or 1), 1)
    if share < _DOMINANT_SHARE:
        return ""
    return (
        f"{share:.0%} of samples are in an interpreter or unnamed JIT code. "
        f"To name Python, Node.js or Java functions, {remedy}"
    )


def list_session_warnings(sessions: Sequence[Session], with_names: bool) -> list[str]:
    """Return at most one warning on data quality; `with_names` includes unsymbolized samples."""
    samples = sum(event.samples for session in sessions for event in session.metadata.events)
    incomplete = [session for session in sessions if session.metadata.incomplete]
    warnings = [f"{s.name} is incomplete: {s.metadata.incomplete}" for s in incomplete[:1]]
    if lost := sum_counter(sessions, "lost"):
        share = lost / (samples + lost)
        subject = f"{format_count(lost, 'sample')} ({share:.1%}) {'was' if lost == 1 else 'were'}"
        warnings.append(f"{subject} lost: use a lower -F or a larger -m")
    if throttled := sum_counter(sessions, "throttled"):
        warnings.append(
            f"the kernel throttled sampling {format_count(throttled, 'time')}: use a lower -F"
        )
    if sum_counter(sessions, "unpaired_switches"):
        warnings.append(
            "context switches are only counted: for off-CPU time, run perf record with "
            "--switch-events and without -C"
        )
    if (unnamed := min(sum_counter(sessions, "unnamed"), samples)) * with_names > samples / 2000:
        warnings.append(f"{unnamed / samples:.1%} of samples have no name: `opstore info` says why")
    if with_names and (note := describe_unnamed_runtime(sessions)):
        warnings.append(note)
    return ["; ".join(warnings)] if warnings else []
