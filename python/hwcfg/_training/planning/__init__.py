"""Training settings that fit a model and a machine. Pure policy: no torch and no network."""

from hwcfg._training.planning.estimate import MemoryEstimate, estimate_memory
from hwcfg._training.planning.planner import plan
from hwcfg._training.planning.result import Plan

__all__ = ["MemoryEstimate", "Plan", "estimate_memory", "plan"]
