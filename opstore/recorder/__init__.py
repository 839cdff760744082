"""Sampling through perf_event_open: events, ring buffers, and diagnostics for kernel errors."""
