"""The selected samples by build, for the profiles that compilers read."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from opstore.errors import OpstoreError
from opstore.export.events import get_single_event, require_samples
from opstore.model.image import Image
from opstore.model.metadata import DURATION_EVENTS
from opstore.profile.block import Block
from opstore.query.scan import scan_blocks
lazy from opstore.query.debuginfo import ImageDebugInfo
lazy from opstore.query.execution import QueryExecution
lazy from opstore.store.session import Session


@dataclass
class Build[Key]:
    """One build of a binary, with a session that has it, and its summed periods by key."""

    session: Session
    image: Image
    periods: Counter[Key] = field(default_factory=Counter)


def iter_builds[Key](
    execution: QueryExecution,
    format_name: str,
    sum_periods: Callable[[Block, int], Iterable[tuple[Key, int]]],
) -> Iterator[tuple[ImageDebugInfo, dict[Key, float]]]:
    """Yield each build with its weights by key, in samples of the selection's mean period.

    `sum_periods(block, image_id)` gives the keys and periods of one image in one block.
    Raise `OpstoreError` unless the selection has one event, which measures running code.
    """
    event = get_single_event(execution, format_name)
    if event.name in DURATION_EVENTS:
        raise OpstoreError(
            f"{format_name} needs an event of running code, such as cpu-clock, not {event.name}"
        )
    builds: dict[tuple[str, str], Build[Key]] = {}
    row_count = 0
    for session, block in scan_blocks(execution):
        row_count += len(block.rows)
        for image_id, image in enumerate(block.images if len(block.rows) else ()):
            if image.kind == "file" and image.segments and not image.records:
                build = builds.setdefault((image.name, image.key), Build(session, image))
                for key, period in sum_periods(block, image_id):
                    build.periods[key] += period
    require_samples(row_count)
    mean_period = max(event.period, 1) / max(event.samples, 1)
    for build in builds.values():
        if weights := {
            key: period / mean_period for key, period in build.periods.items() if period
        }:
            yield execution.get_debug_info(build.session, build.image), weights


def warn_of_omitted_build(execution: QueryExecution, image: Image, reason: str) -> None:
    """Record that the samples of `image` are not in the exported profile."""
    execution.diagnostics.warnings.append(f"the profile omits {image.name}: {reason}")
