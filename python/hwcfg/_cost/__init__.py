"""What a workload costs in memory.

Each part of a training step (the passes, the weights, the optimizer, DDP, FSDP, NF4) gives labelled
terms, as terms.py defines them. step.py collects them, and both the peak and its breakdown are sums
of those terms.
"""
