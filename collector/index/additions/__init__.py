"""What is added to stored episodes, in files beside the shards: layers, tags and the card."""
