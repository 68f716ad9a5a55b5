"""Microbenchmarks ("probes") of memory speed, thread synchronization and GPU copies."""
