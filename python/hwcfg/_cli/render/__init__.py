"""Formats results for the terminal and draws plots. Only these modules use Rich and matplotlib."""
