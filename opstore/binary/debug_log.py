"""DEBUG records that cost no import of `logging`."""

import sys
from functools import cache
lazy import logging


@cache
def _get_logger(name: str) -> logging.Logger:
    return logging.getLogger(name)


def is_debug_enabled() -> bool:
    """Return whether opstore's DEBUG records are enabled, as under --verbose."""
    return "logging" in sys.modules and _get_logger("opstore").isEnabledFor(logging.DEBUG)


def log_debug(logger_name: str, message: str, *arguments: object) -> None:
    """Log a DEBUG record. Until something imports `logging`, no handler exists to receive it."""
    if "logging" in sys.modules:
        _get_logger(logger_name).debug(message, *arguments)
