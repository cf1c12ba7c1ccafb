"""Bags of ROS 1 and ROS 2, and other MCAP files. No ROS is needed."""
