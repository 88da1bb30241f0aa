"""Accelerators, clusters, and the supervisor of a launcher."""
