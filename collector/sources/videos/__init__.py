"""Folders of videos, each perhaps with a table of the same name."""
