"""Source and assembly listings."""
