"""The recorder of vector environments."""
