"""The perf.data reader."""

lazy from opstore.readers.base import Probe
lazy from opstore.readers.perfdata.header import BYTE_ORDERS
lazy from opstore.readers.perfdata.reader import PerfReader


def detect_reader(probe: Probe) -> PerfReader | None:
    """Return a reader if the input starts with the perf.data magic, in either byte order."""
    is_perf_data = probe.source.prefix[:8] in BYTE_ORDERS
    return PerfReader(probe.source, probe.options) if is_perf_data else None
