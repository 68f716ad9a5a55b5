"""Builds the machine report as JSON-safe data, and records captures for replay."""
