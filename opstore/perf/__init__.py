"""The kernel's perf_event ABI: attributes, records and samples."""
