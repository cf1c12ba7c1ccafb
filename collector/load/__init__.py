"""Sampling windows of rows, and reading them as batches."""
