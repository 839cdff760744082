"""Importing profiles into a store, and opening them in place."""
