"""Which sessions may be summed."""

lazy from collections.abc import Iterable, Sequence

from opstore.errors import OpstoreError
lazy from opstore.model.input_ids import find_overlapping_inputs
lazy from opstore.store.session import Session


def get_session_value(session: Session, key: str) -> str:
    """Return the value of the --by `key` for all of `session`: its name or a session label."""
    return session.name if key == "session" else session.metadata.labels.get(key, "")


def group_sessions(
    sessions: Iterable[Session], merge: bool, by: Sequence[str] = ()
) -> Iterable[list[Session]]:
    """Return one group per session, or with `merge`, groups whose first session represents all.

    The sessions of a group have the same blobs, kernel, kind of calls, sample label keys and
    values of the keys in `by`.
    """
    if not merge:
        return ([session] for session in sessions)
    groups: dict[object, list[Session]] = {}
    for session in sessions:
        meta = session.metadata
        values = [get_session_value(session, key) for key in by]
        key = (session.find_blob, meta.kernel, meta.calls, frozenset(meta.sample_labels), *values)
        groups.setdefault(key, []).append(session)
    return groups.values()


def drop_overlapping_sessions(sessions: Sequence[Session]) -> tuple[Sequence[Session], list[str]]:
    """Return sessions that hold each sample once, and a warning that names the dropped ones.

    A merged session overlaps its inputs, and a copy its original. Disjoint sessions are selected
    greedily, first preferring those with few inputs and then those with many. If neither pass
    covers every sample, raise `OpstoreError`.
    """
    if len(sessions) < 2:
        return sessions, []
    inputs = [session.metadata.inputs for session in sessions]
    input_ids = set().union(*inputs)
    if overlap := find_overlapping_inputs(input_ids):
        owners = [next(s.name for s in sessions if key in s.metadata.inputs) for key in overlap]
        raise OpstoreError(
            f"{' and '.join(owners)} hold overlapping time ranges of one recording. "
            "Select fewer of them, or add --allow-duplicates."
        )
    if len(input_ids) == sum(map(len, inputs)):
        return sessions, []
    max_samples: dict[str, int] = {}
    for counts in inputs:
        for key, samples in counts.items():
            max_samples[key] = max(samples, max_samples.get(key, 0))
    for sign in (1, -1):
        covered: dict[str, int] = {}
        selected = set()
        for index in sorted(
            range(len(inputs)), key=lambda n: (sign * len(inputs[n]), -sum(inputs[n].values()))
        ):
            if covered.keys().isdisjoint(inputs[index]):
                covered |= inputs[index]
                selected.add(index)
        if covered == max_samples:
            dropped = ", ".join(s.name for n, s in enumerate(sessions) if n not in selected)
            warning = f"left out {dropped}: the other sessions hold the same samples"
            return [sessions[index] for index in sorted(selected)], [warning]
    merged = ", ".join(session.name for session in sessions if len(session.metadata.inputs) > 1)
    raise OpstoreError(f"some samples are in more than one of {merged}. Select fewer of them.")
