"""Checking and tidying a folder of shards."""
