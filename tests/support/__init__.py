"""Builders of inputs with known contents, and ways to run the commands on them."""
