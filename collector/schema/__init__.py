"""Columns, spaces, episode records, the manifest and its versions. No I/O."""
