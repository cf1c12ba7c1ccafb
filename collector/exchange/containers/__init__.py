"""Lazy columns out of npz, HDF5, Arrow, text and video files. Nothing here knows of episodes."""
