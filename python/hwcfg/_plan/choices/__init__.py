"""The settings that a plan chooses, and what would make a job fit. Records, with no words."""
