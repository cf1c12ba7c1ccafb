"""Writing, opening, checking and tidying a folder of shards."""
