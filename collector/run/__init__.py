"""The collection loop, in this process, on local workers or on Ray."""
