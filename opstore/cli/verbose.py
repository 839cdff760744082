"""What --verbose prints: the debug records of opstore's loggers, on stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from opstore.table import escape_control_characters


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Paths in these messages come from the profile.
        return f"opstore: debug: {escape_control_characters(record.getMessage())}"


@contextmanager
def log_verbosely() -> Iterator[None]:
    """Print every record of the `opstore` logger on stderr until the block ends."""
    logger, handler = logging.getLogger("opstore"), logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    previous_level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
