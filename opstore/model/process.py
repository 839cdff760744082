"""What /proc says about a process that generates code."""

from opstore.model.record import Record


class ProcessInfo(Record):
    """The evidence for finding a process's perf map, and for telling it from another's."""

    started_at: int
    """Wall-clock time of the fork in ns, rounded down to a clock tick. It is 0 if unknown."""
    uid: int | None
    """The owner of the files that the process creates."""
    namespace_pid: int
    """The pid that the process itself sees."""
    temp_directory: str = "/tmp"
    """A path in this process to the other's /tmp."""

    @property
    def perf_map_path(self) -> str:
        return f"{self.temp_directory}/perf-{self.namespace_pid}.map"
