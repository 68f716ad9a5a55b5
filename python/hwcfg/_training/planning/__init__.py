"""Training settings that fit a model and a machine. Only a trace needs torch."""

from hwcfg._training.planning.estimate import estimate_memory
from hwcfg._training.planning.planner import plan
from hwcfg._training.planning.result import Plan
from hwcfg._training.planning.step import MemoryEstimate

__all__ = ["MemoryEstimate", "Plan", "estimate_memory", "plan"]
