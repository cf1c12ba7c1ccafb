"""Lazy columns of npz, HDF5, Arrow and image files, read by their own libraries."""
