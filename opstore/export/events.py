"""Selection of the events to export."""

from opstore.errors import NoMatchError, OpstoreError
from opstore.model.metadata import DURATION_EVENTS, OFF_CPU_EVENT, WALL_CLOCK_EVENT, EventTotal
lazy from opstore.query.execution import QueryExecution


def require_samples(samples: object) -> None:
    """Raise `NoMatchError` if `samples`, a count or a collection, is zero or empty."""
    if not samples:
        raise NoMatchError("no samples match the selection")


def list_sampled_events(execution: QueryExecution) -> list[EventTotal]:
    """Return the selected events that have samples; raise `NoMatchError` if none has."""
    events = [
        event
        for event in execution.profile.sum_event_totals().values()
        if event.samples or event.period
    ]
    require_samples(events)
    return events


def get_single_event(execution: QueryExecution, format_name: str) -> EventTotal:
    """Return the only sampled event; raise `OpstoreError` if there are several."""
    event, *others = events = list_sampled_events(execution)
    if others:
        names = [candidate.name for candidate in events]
        names += [WALL_CLOCK_EVENT.name] * (OFF_CPU_EVENT.name in names)
        selectors = ", ".join(f"event:{name}" for name in names)
        raise OpstoreError(f"a {format_name} file holds one event. Add one of {selectors}")
    return event


def get_single_count_event(execution: QueryExecution, format_name: str) -> EventTotal:
    """Return the only sampled event, with a warning if samples of unequal periods are counted."""
    event = get_single_event(execution, format_name)
    if (
        event.name not in DURATION_EVENTS
        and event.sum_squared_periods * event.samples > 1.1 * event.period**2
    ):
        execution.diagnostics.warnings.append(
            f"{format_name} counts samples, whose periods vary here: shares may differ from the reports'"
        )
    return event
