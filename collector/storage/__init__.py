"""Files and object stores, atomic publishing, codecs, the block reader and its cache."""
