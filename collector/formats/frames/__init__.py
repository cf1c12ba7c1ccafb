"""Columns whose rows are encoded frames: JPEG, PNG, video, and filtered depth."""
