"""Conversion between our formats and those of other tools."""
