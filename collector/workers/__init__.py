"""Worker processes and Ray actors, for collecting, converting and verifying."""
