"""Which episodes a dataset has, and where their rows lie: listing, refresh and additions."""
