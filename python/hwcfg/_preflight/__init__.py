"""What `hwcfg check` and `hwcfg compare` find, on one node and between nodes.

A rank takes a snapshot (snapshot.py), and the pure functions of checks/ turn it into findings,
which catalogue.py puts into words. The ranks meet through exchange.py in the order that protocol.py
gives, and job.py makes one result of their entries.
"""
