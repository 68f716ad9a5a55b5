"""Watches a running job, keeps a record of it, and explains that record."""
