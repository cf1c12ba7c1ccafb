"""Which windows the episodes of an index offer, and reading and transforming a batch of them."""
