"""Turning rows into published shards."""
