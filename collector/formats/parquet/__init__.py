"""Writing Parquet shards."""
