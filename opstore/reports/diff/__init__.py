"""Comparing two groups of runs."""
