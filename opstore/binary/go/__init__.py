"""The function and line table that the Go runtime keeps in every binary, stripped or not."""
