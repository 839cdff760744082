"""Builds recordings from stacks written as `main;parse;read`, outermost first."""

from pathlib import Path

from tests.support.commands import run_checked
from tests.support.elf import Binary
from tests.support.perfdata import CALLCHAIN, PERIOD, Event, Recording

START = 0x7000_0000


def build_stack_recording(
    counts: dict[str, int], path: str = "", period: int = 1000, event: str = "cpu-clock"
) -> Recording:
    """Return a recording of `counts`, with callchains if any stack has a `;`.

    Each set of function names has a different build-id.
    """
    function_names = list(dict.fromkeys(name for stack in counts for name in stack.split(";")))
    binary_path = Path(path or f"build{len(list(Path().glob('build*')))}/app").absolute()
    binary_path.parent.mkdir(exist_ok=True)
    binary = Binary(binary_path, function_names).write()
    has_stacks = any(";" in stack for stack in counts)
    recording = Recording([Event(event, fields=PERIOD | CALLCHAIN * has_stacks)])
    recording.add_exec(10, "app")
    recording.map_binary(10, binary, START)
    for stack, count in counts.items():
        leaf, *callers = (
            START + binary.get_function_offset(name) + 4 for name in stack.split(";")[::-1]
        )
        recording.add_sample(10, leaf, count=count, callers=callers, period=period)
    return recording


def add_session(name: str, counts: dict[str, int] | Recording, **options: object) -> None:
    """Import a recording, or stack counts, as the session `name`."""
    recording = (
        counts if isinstance(counts, Recording) else build_stack_recording(counts, **options)
    )
    run_checked("opstore", "import", recording.write(f"{name}.data"), "--name", name)
