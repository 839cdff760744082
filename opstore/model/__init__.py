"""The immutable records that every layer shares."""
