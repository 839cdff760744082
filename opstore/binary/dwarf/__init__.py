"""Just enough DWARF for profiles: line tables and inlined scopes of the sampled units."""
