"""Says whether an engine can generate text with a model on a machine, and how to load it.

request.py validates the caller's keywords, and devices.py lists the memory that may be used. Each
engine's module turns the two into an Outcome, on the GPUs that attempts.py chooses. remedies.py
tries changes to one that does not fit, and planner.py makes the InferencePlan.
"""
