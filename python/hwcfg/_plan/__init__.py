"""Training settings that fit a model and a machine. Only a trace needs torch.

sources.py gets a Model from formulas/ or tracing/. memory/ turns that and the Settings into a peak.
choices/ searches for settings whose peak fits what hardware/ found, and wording/ explains them.
hugging_face.py, trainer_ranks.py, host_ram.py and versions.py hold what is known of the libraries
that will run the plan.
"""

from hwcfg._cost.estimate import estimate_memory
from hwcfg._cost.step import MemoryEstimate
from hwcfg._plan.planner import plan
from hwcfg._plan.result import Plan

__all__ = ["MemoryEstimate", "Plan", "estimate_memory", "plan"]
