"""What one execution of a query finds besides rows."""


class Diagnostics:
    """The warnings, missing files and pattern matches of one execution."""

    __slots__ = ("frame_names", "has_runtime_frames", "lacks_files", "matched_patterns", "warnings")

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.lacks_files = False
        """Whether a binary or debug file was missing or unreadable, so rows must not be cached."""
        self.has_runtime_frames = False
        """Whether --hide-native has found a frame to keep."""
        self.matched_patterns: set[str] = set()
        self.frame_names: set[str] = set()
        """The candidates to suggest for a stack filter pattern that matches nothing."""
