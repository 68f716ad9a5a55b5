"""Brings what earlier releases stored up to today's shape, so no other code knows of it."""
