"""The three containers, behind one protocol (see `base`)."""
