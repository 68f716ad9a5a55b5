"""Microbenchmarks ("probes") of memory speed, arithmetic, thread synchronization and GPU copies."""
