"""The stored form of blocks: compressed columns, grouped into parts and segments."""
