"""The machine that a plan is for, whether it is detected, captured or described."""
