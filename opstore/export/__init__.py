"""Profiles in the formats that other tools read."""
