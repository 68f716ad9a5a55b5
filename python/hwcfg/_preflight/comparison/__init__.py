"""Finds the differences between nodes, using only their reports."""
