"""A rank's share of the CPUs. Every count of threads or workers starts from here."""

import os

from hwcfg import _facts
from hwcfg._facts import launcher


def cpu_share(local_ranks: int | None = None) -> int:
    """How many CPUs this rank may keep busy. `local_ranks` replaces the launcher's count."""
    place, usable = launcher.place(), _facts.cpu().usable or 1
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "").strip()
    if place.launcher == "slurm" and per_task.isdecimal():
        # srun may have bound this task to its own CPUs already, which must not be divided again.
        return max(min(int(per_task), usable), 1)
    return max(usable // (local_ranks or place.local_world_size), 1)
