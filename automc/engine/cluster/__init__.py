"""Runs trials on Ray Tune: the connection, placement, and getting the workload to the nodes."""
