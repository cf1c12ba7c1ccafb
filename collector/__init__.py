"""Record, store and replay episodes for world models."""
