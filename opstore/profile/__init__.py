"""Blocks of aggregated samples in memory: building, merging, transforming and summarising them."""
