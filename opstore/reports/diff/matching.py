"""Matching the images and functions of one build to those of another."""

lazy from collections.abc import Collection, Sequence

from opstore.model.frame import UNKNOWN, rank_symbol_name
from opstore.model.runtime_names import normalize_runtime_name, split_script_name
lazy from opstore.table import Columns

# A .part loses only its number: its function calls it, so their inclusive costs overlap.
_CLONE_SUFFIXES = ("llvm", "constprop", "isra", "lto_priv", "cold", "__uniq", "localalias", "part")
_MIN_SHARED_SYMBOL_RATIO = 0.5


def normalize_symbol(name: str) -> str:
    """Return `name` without the compiler's suffixes that vary between builds."""
    if len(name) > 19 and name[-19:-16] == "::h" and not name[-16:].strip("0123456789abcdef"):
        name = name[:-19]
    if "." not in name:
        return name
    is_cxx = name.endswith(")") and " (." in name
    stem, suffix = name[:-1].rsplit(" (", 1) if is_cxx else (name, "")
    components = (stem + suffix).split(".")
    is_part = False
    while len(components) > 1:
        is_numbered = components[-1].isdigit() and len(components) > 2
        if (kind := components[-1 - is_numbered]) not in _CLONE_SUFFIXES or not (
            is_numbered or kind in ("cold", "localalias")
        ):
            break
        is_part |= kind == "part"
        del components[-1 - is_numbered :]
    return ".".join(components) + ".part" * is_part


def _get_base_name(path: str) -> str:
    name = path.rpartition("/")[2].removesuffix(" (deleted)")
    return name.partition(".so.")[0].removesuffix(".so")


def match_images(before: Sequence[Columns], after: Sequence[Columns]) -> dict[str, str]:
    """Map each image path to a canonical path, shared by the images that match across sides."""
    sides: list[dict[str, set[str]]] = [{}, {}]
    for side, runs in zip(sides, (before, after), strict=True):
        for rows in runs:
            for image in set(rows["image"]):
                side.setdefault(image, set())
    old, new = sides
    canonical = {path: path for path in (*old, *new)}
    by_file_name = {_get_base_name(path): path for path in sorted(new.keys() - old.keys())}
    moved = sorted(old.keys() ^ new.keys())
    canonical |= {path: by_file_name.get(_get_base_name(path), path) for path in moved}
    matched = {canonical[path] for path in old}
    unmatched_old = [
        path for path in moved if path in old and canonical[path] == path and path[0] != "["
    ]
    unmatched_new = [
        path for path in moved if canonical[path] == path and path not in matched and path[0] != "["
    ]
    if unmatched_old and unmatched_new:
        # A renamed program is matched by its symbols.
        for side, runs in zip(sides, (before, after), strict=True):
            for rows in runs:
                for image, symbol in zip(rows["image"], rows["symbol"], strict=True):
                    if rank_symbol_name(symbol) == 2:
                        side[image].add(normalize_symbol(symbol))
        for path in unmatched_old:
            best = max(unmatched_new, key=lambda other: len(old[path] & new[other]))
            if (
                len(old[path] & new[best])
                >= _MIN_SHARED_SYMBOL_RATIO * min(len(old[path]), len(new[best]))
                > 0
            ):
                canonical[path] = best
    return canonical


def find_rebuilt_images(runs: Sequence[Columns], canonical_images: dict[str, str]) -> set[str]:
    """Return the images that are not the same build in every run."""
    builds: dict[str, set[str]] = {}
    for rows in runs:
        for image, build in set(zip(rows["image"], rows["build"], strict=True)):
            builds.setdefault(canonical_images[image], set()).add(build)
    return {image for image, image_builds in builds.items() if len(image_builds) > 1}


def get_comparable_symbols(rows: Columns, images: Sequence[str], rebuilt: set[str]) -> list[str]:
    """Return normalized symbols. Address-based names in `rebuilt` images become [unknown]."""
    return [
        (UNKNOWN if image in rebuilt and rank_symbol_name(name) == 1 else name)
        if name.startswith("sub_")
        else normalize_symbol(name)
        if "." in name or "::h" in name
        else name
        for name, image in zip(rows["symbol"], images, strict=True)
    ]


def match_script_functions(before: Sequence[Columns], after: Sequence[Columns]) -> dict[str, str]:
    """Map the names of Python and JavaScript functions that moved to one name for both sides.

    A name holds a path and may hold a line, which differ between checkouts and after edits. Names
    that are on one side only are grouped by function and file name. They are paired in order if
    both sides have as many, and otherwise summed.
    """
    names_by_side = [
        {name for rows in runs for name in set(rows["symbol"])} for runs in (before, after)
    ]
    # An older release stored the runtime's own spelling.
    readable = {name: normalize_runtime_name(name) for name in set[str]().union(*names_by_side)}
    old, new = ({readable[name] for name in names} for names in names_by_side)
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for name in sorted(old ^ new, key=lambda name: (len(name), name)):
        if parts := split_script_name(name):
            short_name = f"{parts[0]} ({parts[1].rpartition('/')[2]})"
            groups.setdefault(short_name, ([], []))[name in new].append(name)
    matches: dict[str, str] = {}
    for short_name, (old_names, new_names) in groups.items():
        if len(old_names) == len(new_names):
            matches |= zip(old_names, new_names, strict=True)
        elif old_names and new_names:
            matches |= dict.fromkeys(old_names + new_names, short_name)
    final_names = {name: matches.get(text, text) for name, text in readable.items()}
    return {name: final_name for name, final_name in final_names.items() if name != final_name}


def match_clock_events(events_by_run: Sequence[Collection[str]]) -> dict[str, str]:
    """Map `task-clock` to `cpu-clock` with the same modifiers, if each run has exactly one of them.

    Both count a thread's CPU time, and versions of perf differ in which they choose by default.
    """
    names = {name for events in events_by_run for name in events}
    pairs = {
        name: "cpu" + name.removeprefix("task") for name in names if name.startswith("task-clock")
    }
    return {
        task_clock: cpu_clock
        for task_clock, cpu_clock in pairs.items()
        if cpu_clock in names
        and all((task_clock in events) != (cpu_clock in events) for events in events_by_run)
    }
