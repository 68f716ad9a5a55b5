"""Real jobs, with and without a planted fault, for `hwcfg run`. Run scripts/job_check.py."""
