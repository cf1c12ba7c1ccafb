"""Recording sensors that each have their own rate and thread."""
