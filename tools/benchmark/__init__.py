"""Times opstore beside its peers. Run it with `python -m tools.benchmark`."""
