"""Sensors that each have their own rate, as rows. The recorder and the bag importer share it."""
