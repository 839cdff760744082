"""The self-contained browser page."""
