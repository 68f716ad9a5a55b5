"""Chooses training settings that fit a model and a machine.

A plan flows one way. request.py validates the caller's keywords, and hardware/ describes the
machine. choices/ searches for a workload whose memory fits, and gives each choice with its reason.
wording/ lays the result out, and hugging_face.py turns it into arguments for other libraries.
"""

from hwcfg._plan.planner import plan
from hwcfg._plan.result import Plan

__all__ = ["Plan", "plan"]
