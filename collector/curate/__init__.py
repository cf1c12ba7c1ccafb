"""Adding to a stored dataset, and tidying it."""
