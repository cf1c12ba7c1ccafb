"""Wrappers that record environments, over one episode buffer."""
