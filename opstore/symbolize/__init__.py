"""Finding the files that ran, and resolving locations to symbols."""
