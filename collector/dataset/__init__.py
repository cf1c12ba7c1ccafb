"""Dataset and its views, with their statistics, splits and summaries."""
