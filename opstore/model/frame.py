"""Source-level frames and symbol names."""

UNKNOWN = "[unknown]"
type Frame = tuple[str, str, int]
"""Function, source file, line."""


def rank_symbol_name(name: str) -> int:
    """Rank the names that one location may be given: real, made from its address, or none."""
    if name == UNKNOWN:
        return 0
    return 1 if name.startswith("sub_") and not name[4:].strip("0123456789abcdef") else 2
