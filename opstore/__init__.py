"""Stores CPU profiles as counts, and reports on them at once. docs/api.md describes these names."""

lazy from opstore.api.counts import add
lazy from opstore.api.recording import record
lazy from opstore.api.reports import Profile, open
lazy from opstore.api.sampler import Location, Sample, Sampler
lazy from opstore.errors import OpstoreError
lazy from opstore.table import Table
lazy from opstore.version import __version__ as __version__

__all__ = [
    "Location",
    "OpstoreError",
    "Profile",
    "Sample",
    "Sampler",
    "Table",
    "add",
    "open",
    "record",
]
