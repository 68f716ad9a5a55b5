"""Probes of the memory, the threads and the GPU copies."""
