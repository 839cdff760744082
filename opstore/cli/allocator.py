"""Tuning the C allocator for commands that use threads."""

lazy import ctypes

_M_ARENA_MAX = -8


def tune_allocator() -> None:
    """Have glibc share one heap among threads. With one each, imports take half as much again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
