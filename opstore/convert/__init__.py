"""Converting samples and sideband records into blocks."""
