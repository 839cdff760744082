"""Selecting samples from sessions, as aggregated rows or as blocks."""
