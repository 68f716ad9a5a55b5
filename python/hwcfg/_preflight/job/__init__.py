"""Combines the snapshots of all ranks into one result for the job."""
