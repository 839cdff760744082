"""Accepting or rejecting candidate files, with a DEBUG record that gives the reason.

Paths are logged with `%r`, because a profile may put control characters in them.
"""

from collections.abc import Callable, Iterable

from opstore.binary.debug_log import log_debug
from opstore.binary.elf import Elf
from opstore.errors import FormatError


def log_acceptance(role: str, path: str, reason: str) -> None:
    """Log why the file at `path` is used as a `role`, such as "debug file"."""
    log_debug(__name__, "accepted %s %r: %s", role, path, reason)


def log_rejection(role: str, path: str, reason: object) -> None:
    """Log why the file at `path` is not used as a `role`."""
    log_debug(__name__, "rejected %s %r: %s", role, path, reason)


def reject_candidate(role: str, candidate: Elf, reason: str) -> None:
    """Log the rejection of `candidate`, and close it."""
    log_rejection(role, candidate.path, reason)
    candidate.close()


def select_candidate(
    role: str, candidates: Iterable[Elf], explain_mismatch: Callable[[Elf], str], match_reason: str
) -> Elf | None:
    """Return the first candidate for which `explain_mismatch` returns "". Close those before it."""
    for candidate in candidates:
        try:
            mismatch = explain_mismatch(candidate)
        except FormatError as error:
            mismatch = str(error)
        if not mismatch:
            log_acceptance(role, candidate.path, match_reason)
            return candidate
        reject_candidate(role, candidate, mismatch)
    return None
