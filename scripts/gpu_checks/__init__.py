"""The checks of scripts/gpu_check.sh.

A row is one check, and a part is a group of rows. Each part is a module here, whose `checks()`
returns its rows by name.
"""
