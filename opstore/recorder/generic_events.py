"""The kernel's generic events, under every spelling that perf accepts."""

import re

from opstore.perf.event_names import CACHE, HARDWARE, SOFTWARE, list_generic_events

ALIASES = {
    "cpu-cycles": "cycles",
    "branch-instructions": "branches",
    "idle-cycles-frontend": "stalled-cycles-frontend",
    "idle-cycles-backend": "stalled-cycles-backend",
    "faults": "page-faults",
    "cs": "context-switches",
    "migrations": "cpu-migrations",
}
_CACHES = (
    *("L1-dcache|l1-d|l1d|L1-data", "L1-icache|l1-i|l1i|L1-instruction", "LLC|L2"),
    *("dTLB|d-tlb|Data-TLB", "iTLB|i-tlb|Instruction-TLB", "branch|bpu|btb|bpc", "node"),
)
_OPERATIONS = (
    *("loads|load|read", "stores|store|write"),
    "prefetches|prefetch|speculative-read|speculative-load",
)
_RESULTS = ("refs|Reference|ops|access", "misses|miss")
_LOAD, _STORE, _PREFETCH = range(3)
# Instructions and branches are never stored to.
_INVALID_CACHE_OPERATIONS = {(1, _STORE), (4, _STORE), (4, _PREFETCH), (5, _STORE), (5, _PREFETCH)}


def get_generic_encoding(name: str) -> tuple[int, int] | None:
    """Return the type and config of generic event `name`, or None if there is no such event."""
    encoding = list_generic_events().get(ALIASES.get(name, name))
    if encoding and encoding[0] in (HARDWARE, SOFTWARE):
        return encoding
    cache, remainder = _consume_component(_CACHES, f"-{name}")
    operation, remainder = _consume_component(_OPERATIONS, remainder)
    result, remainder = _consume_component(_RESULTS, remainder)
    if operation is None:
        operation, remainder = _consume_component(_OPERATIONS, remainder)
    if cache is None or remainder or (cache, operation) in _INVALID_CACHE_OPERATIONS:
        return None
    return CACHE, cache | (operation or _LOAD) << 8 | (result or 0) << 16


def _consume_component(alternatives: tuple[str, ...], text: str) -> tuple[int | None, str]:
    """Return the index of the alternative after the leading dash of `text`, and the remainder."""
    for index, spellings in enumerate(alternatives):
        if match := re.match(f"-(?:{spellings})(?=-|$)", text, re.IGNORECASE):
            return index, text[match.end() :]
    return None, text


def list_generic_names() -> list[str]:
    """Return the canonical name of each valid generic event."""
    return [name for name in list_generic_events() if get_generic_encoding(name)]
