"""Finding what is wrong with a stored dataset."""
