"""From the ranks' snapshots to the job's one result."""
