"""Pure functions from a snapshot to findings. registry.py lists them."""
