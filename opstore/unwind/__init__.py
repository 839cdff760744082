"""Unwinding sampled stack memory by DWARF call frame information."""
